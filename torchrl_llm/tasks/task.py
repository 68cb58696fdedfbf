"""A task is a set of prompts, the way to word them, and the functions that score their responses."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..data.prompts.load import load_prompts
from ..utils.functions import named_functions

Prompts = list[dict[str, Any]]


def follows_format(well_formed: bool, finish_reason: str | None) -> bool:
    """Whether a response gives one answer in the format that was asked for, and ends by itself.

    The tasks pay for this only beside a right answer. Among wrong answers it would be the only difference,
    which normalising makes a full-sized advantage, and the surest way to earn it is to skip the working.
    """
    return well_formed and finish_reason != "length"


def texts_to_grade(response: str | None, final_answer: str | None) -> list[str]:
    """What must be right for a format bonus. The verdict may rest on another mark than the one asked for."""
    if response is None:
        return []
    return [response] if final_answer is None else [response, f"<answer>{final_answer}</answer>"]


def require_answer(prompt: Mapping[str, Any]) -> None:
    if prompt.get("answer") is None or not str(prompt["answer"]).strip():
        raise ValueError("it has no answer: name the column with data.answer_column, or give your own reward")


def accept_any(prompt: Mapping[str, Any]) -> None:
    """The check of a task that can score every prompt."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """Prompts, with their wording and their rewards. A config takes one of your own as `task=file.py:NAME`.

    Attributes:
        sources: for `"train"` and `"eval"`, what `load_prompts` takes, or a function that returns it. Without
            `"eval"`, some training prompts are held out.
        rewards: functions by name, as `Reward` takes them. One function or a list is made into such a dict.
        correct: the verdict behind the accuracy. It asks for its arguments as a reward does.
        check: raises a ValueError for a prompt that this task cannot score.
        weights: of the rewards, by name. The default is 1.
        details: further verdicts by name, for `torchrl-llm score`. It takes what a reward function takes.
        system: the system prompt, if any.
        thinking: the answer format that a `ThinkingTemplate` is to ask for, if any.
        grade_references: before a run, give each prompt's `answer` to `correct` as a response, and warn of
            those that it finds wrong. Turn this off if an `answer` is not what a response should say.
        interaction: what `Interaction` takes, if an environment answers the model. Its rewards are added.
        tools: the functions that the model may call, by name. One function or a list is made into a dict.

    Example:
        >>> from torchrl_llm import Task
        >>> def backwards(response, word):
        ...     return response.strip() == word[::-1]
        >>> prompts = [{"prompt": f"Write {word} backwards.", "word": word} for word in ("cat", "dog")]
        >>> task = Task(sources={"train": prompts}, rewards=backwards, correct=backwards)
        >>> task.prompts()[0]["word"], list(task.rewards)
        ('cat', ['backwards'])
    """

    sources: Mapping[str, Any] = field(default_factory=dict)
    rewards: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    correct: Callable[..., bool] | None = None
    check: Callable[[Mapping[str, Any]], object] = accept_any
    weights: Mapping[str, float] = field(default_factory=dict)
    details: Callable[..., Mapping[str, Any]] | None = None
    system: str | None = None
    thinking: str | None = None
    grade_references: bool = True
    interaction: Callable[[], Any] | None = None
    tools: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.sources, Mapping):
            raise TypeError("a task's sources must be a dict, as in {'train': prompts, 'eval': others}")
        object.__setattr__(self, "rewards", named_functions(self.rewards, "reward") if self.rewards else {})
        object.__setattr__(self, "tools", named_functions(self.tools, "tool") if self.tools else {})
        for name in ("correct", "check", "details", "interaction"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"a task's {name} must be a function, not {value!r:.60}")
        if unknown := set(self.weights) - set(self.rewards):
            raise ValueError(
                f"a task's weights name {sorted(unknown)}, but its rewards are {list(self.rewards)}"
            )

    def prompts(self, split: str = "train", source: Any = None, **options: Any) -> Prompts:
        """The task's own prompts for a split or, given a `source`, those. Options go to `load_prompts`."""
        if source is None:
            if split not in self.sources:
                raise ValueError(f"this task has no {split!r} prompts of its own: set data.train")
            source = self.sources[split]
        prompts = load_prompts(source() if callable(source) else source, **options)
        if problem := self._first_problem(prompts):
            raise ValueError(f"{source if isinstance(source, str | os.PathLike) else split}, {problem}")
        return prompts

    def _first_problem(self, prompts: Prompts) -> str | None:
        """A message about the first prompt that this task cannot score, or None."""
        for number, prompt in enumerate(prompts, 1):
            try:
                self.check(prompt)
            except ValueError as error:
                return f"prompt {number}: {error}"
        return None
