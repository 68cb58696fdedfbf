"""`task=trl:file.py:Class`: a class that was written for the `environment_factory` of TRL's `GRPOTrainer`."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...rewards.arguments import Episode
from ...rewards.functions import RewardFunction
from ...utils.functions import FileFunction, Function, named_functions
from .. import custom
from ..task import Task
from .common import blank_prompts, find_function, result_of, take_splits

_PLACEHOLDER = "placeholder_row"


def make_task(name: str, options: Mapping[str, Any]) -> Task:
    return trl_task(name, **options)


def trl_task(
    environment: Function, /, *, rewards: Function | Sequence[Function] = (), **options: Any
) -> Task:
    """A task from an environment class for TRL, unchanged. Each episode gets a new object of it.

    Its `reset` gets the prompt's columns, its other public methods are the model's tools, and its
    `get_reward` is called when the episode ends. Without that method or `rewards`, the last response is
    compared with the prompt's `answer`.

    Args:
        environment: the class, `"file.py:Class"` or `"package.module:Class"`.
        rewards: TRL's reward functions that ask for `environments`. Each call has a list of one episode.
        options: the arguments of the class, and `train_size` and `eval_size`: how many empty prompts there
            are to train on and to hold out, for a class whose `reset` sets the problem.

    Example:
        >>> from torchrl_llm import trl_task
        >>> class Lamp:
        ...     def reset(self, **columns):
        ...         self.is_on = False
        ...         return "Turn the lamp on."
        ...     def switch(self) -> None:
        ...         self.is_on = not self.is_on
        ...     def get_reward(self):
        ...         return float(self.is_on)
        >>> list(trl_task(Lamp).tools)
        ['switch']
    """
    factory, splits = find_function("a TRL environment", environment), take_splits(options)
    kind = factory.__wrapped__ if isinstance(factory, FileFunction) else factory
    methods = dict(inspect.getmembers(kind, inspect.isfunction))
    if not isinstance(kind, type) or "reset" not in methods:
        raise ValueError(f"a TRL environment must be a class with the method reset, not {kind!r:.60}")
    try:
        inspect.signature(kind).bind(**options)
    except TypeError as error:
        raise ValueError(f"{kind.__name__} cannot take these task_options: {error}") from None
    tools = {
        name: FileFunction(environment, name) if isinstance(environment, str) and kind is not factory else one
        for name, one in methods.items()
        if not name.startswith("_") and name not in ("reset", "get_reward")
    }
    listed: Sequence[Any] = rewards if isinstance(rewards, list | tuple) else [rewards]
    found = [find_function("task_options.rewards", one) for one in listed]
    scorers = named_functions(found, "reward") if found else {}
    return replace(
        Task() if scorers or "get_reward" in methods else custom.TASK,
        sources={split: functools.partial(blank_prompts, _PLACEHOLDER, splits[split]) for split in splits},
        tools=tools,
        interaction=functools.partial(Rollout, functools.partial(factory, **options), scorers),
    )


class Rollout:
    """One episode. `Tools` calls the environment's methods, and a response without a call ends it."""

    separator = ""  # TRL puts nothing between a prompt and what `reset` returns.

    def __init__(self, factory: Callable[[], Any], rewards: Mapping[str, Callable[..., Any]]) -> None:
        self.tool_owner, self._rewards = factory(), rewards

    def reset(self, prompt: dict[str, Any]) -> Any:
        prompt.pop(_PLACEHOLDER, None)
        self._row = prompt
        opening = self.tool_owner.reset(**prompt)
        if isinstance(opening, list) and all(part["type"] == "text" for part in opening):
            return "".join(part["text"] for part in opening)
        return opening

    def step(self, response: str, turns: list[dict[str, Any]]) -> tuple[None, float]:
        values = [self._score(name, response, turns) for name in self._rewards]
        if hasattr(self.tool_owner, "get_reward"):
            own = result_of(self.tool_owner.get_reward)
            values.append(math.nan if own is None else float(own))
        # As in TRL, None means that a reward does not apply.
        applied = [value for value in values if not math.isnan(value)]
        return None, math.nan if values and not applied else sum(applied)

    def _score(self, name: str, response: str, turns: list[dict[str, Any]]) -> float:
        function = RewardFunction(name, self._rewards[name], "messages")
        columns = {key: value for key, value in self._row.items() if key not in ("prompt", "answer")}
        sample = {"prompt": self._row["prompt"], "answer": self._row.get("answer"), "response": response}
        sample["info"] = columns | {"environments": self.tool_owner}
        sample["_episode"] = Episode(turns, None, response)
        outcome = result_of(function.score_async if function.signature.is_async else function.score, [sample])
        own = outcome if isinstance(outcome, str) else outcome[0]
        if isinstance(own, str):
            raise RuntimeError(f"the reward {own}")
        return own[0]
