"""Calls a user's reward functions on one sample. This module loads without torch."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Sample = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """Each function's value (NaN where it gave none) and the verdict, or why scoring failed."""

    parts: tuple[float, ...] = ()
    correct: bool = False
    failure: str | None = None


class Scorer:
    """A function that asks for what it needs by its parameters' names."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"the reward {name!r} must be a function, not {type(function).__name__}")
        self.name, self._function = name, function
        parameters = inspect.signature(function).parameters.values()
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._names = [parameter.name for parameter in named]
        self._required = [parameter.name for parameter in named if parameter.default is parameter.empty]

    def check(self, sample: Sample) -> None:
        for name in self._required:
            if name not in sample:
                raise ValueError(
                    f"the reward {self.name!r} has the parameter {name!r}, but can only be given "
                    + ", ".join(sample)
                )

    def __call__(self, sample: Sample) -> float:
        if not self._takes_all:
            sample = {name: sample[name] for name in self._names if name in sample}
        value = self._function(**sample)
        if value is None:
            return math.nan
        if isinstance(value, str | bytes | Mapping) or math.isinf(number := float(value)):
            raise ValueError(f"it returned {value!r}, not a finite number or None")
        return number


@dataclass(frozen=True)
class Scorers:
    parts: tuple[Scorer, ...]
    verdict: Scorer | None

    def __iter__(self) -> Iterator[Scorer]:
        yield from self.parts
        if self.verdict is not None:
            yield self.verdict

    def __call__(self, sample: Sample) -> Outcome:
        values = []
        for scorer in self:
            try:
                values.append(scorer(sample))
            except Exception as error:
                return Outcome(failure=f"{scorer.name!r} raised {type(error).__name__}: {error}")
        return Outcome(tuple(values[: len(self.parts)]), self.verdict is not None and values[-1] > 0)
