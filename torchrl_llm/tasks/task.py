"""What a task consists of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..data.prompts import load_prompts

Prompts = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Task:
    """Prompts, their wording, and their scorers, in the forms that `PromptTemplate` and `Reward` take.

    Attributes:
        sources: for `"train"` and `"eval"`, what `load_prompts` takes, or a function that returns it.
        check: raises a ValueError for a prompt that this task cannot score.
        details: further verdicts by name, for `torchrl-llm score`. It takes what a reward function takes.
    """

    sources: Mapping[str, Any]
    rewards: Mapping[str, Callable[..., Any]]
    correct: Callable[..., bool]
    check: Callable[[Mapping[str, Any]], object]
    weights: Mapping[str, float] = field(default_factory=dict)
    details: Callable[..., Mapping[str, Any]] | None = None
    system: str | None = None
    template: str = "{prompt}"

    def prompts(self, split: str = "train", source: Any = None) -> Prompts:
        """The task's own prompts for a split or, given a `source`, those. Each is checked."""
        if source is None:
            if split not in self.sources:
                raise ValueError(f"split must be one of {', '.join(self.sources)}, not {split!r}")
            source = self.sources[split]
        prompts = load_prompts(source() if callable(source) else source)
        for number, prompt in enumerate(prompts, 1):
            try:
                self.check(prompt)
            except ValueError as error:
                origin = source if isinstance(source, str) else split
                raise ValueError(f"{origin}, prompt {number}: {error}") from None
        return prompts
