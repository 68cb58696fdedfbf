"""The transform that scores an episode's final response."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import Transform

from .._checks import check_count, check_number
from .._functions import FileFunction
from ..data._rows import RESPONSE, is_stepped, read, rows_of
from ._scorer_processes import ScorerProcesses
from ._scorers import Outcome, Sample, Scorer, Scorers

Function = Callable[..., Any] | str

# Failures in a row stop the run once they cover this many samples, and more than a few bad prompts.
_FAILED_SAMPLES = 16
_FAILED_GROUPS_AT_START = 2
_FAILED_GROUPS_LATER = 16


class Reward(Transform):
    """Adds the weighted sum of some functions to the reward of each turn that ends an episode.

    A function asks for what it needs by name: `response`, `answer`, `prompt`, `messages`, `finish_reason`,
    `tokens`, `info`, or any other column of the prompt. It returns a number, or None if it doesn't apply.
    A sample is unscored (its reward is NaN) if none applies, or if one raises or runs out of time.

    Args:
        reward: a function, a `"file.py:function"`, or several, as a list or by name. Each one's value is
            written to `("next", "reward_parts", name)`.
        correct: a function for the verdict `("next", "correct")`, which does not enter the reward.
        weights: by name. The default is 1.
        length_penalty: `(start, end)` adds DAPO's soft penalty, as the part `length_penalty`: 0 for a
            response of up to `start` tokens, falling evenly to -1 at `end`.
        timeout: seconds for one sample. With it, the functions run in other processes.
        workers: how many of those processes there are.

    Attributes:
        failures: how many samples were left unscored by an exception or a timeout.
    """

    def __init__(
        self,
        reward: Function | Sequence[Function] | Mapping[str, Function],
        *,
        correct: Function | None = None,
        weights: Mapping[str, float] | None = None,
        length_penalty: Sequence[int] | None = None,
        timeout: float | None = None,
        workers: int = 1,
    ) -> None:
        super().__init__()
        parts = _named_scorers(reward)
        self._names = [part.name for part in parts]
        self._scorers = Scorers(parts, None if correct is None else Scorer("correct", _resolve(correct)))
        weights = weights or {}
        if unknown := set(weights) - set(self._names):
            raise ValueError(f"weights names {sorted(unknown)}, but the rewards are {self._names}")
        self._weights = [float(weights.get(name, 1.0)) for name in self._names]
        if length_penalty is not None:
            if len(length_penalty) != 2 or not 0 <= length_penalty[0] < length_penalty[1]:
                raise ValueError(
                    f"length_penalty must be (start, end), with start < end, not {length_penalty}"
                )
            self._names.append("length_penalty")
        if len(set(self._names)) < len(self._names):
            raise ValueError(f"rewards need different names, not {self._names}: give them in a dict")
        self._length_penalty = length_penalty

        check_count("workers", workers)
        self._processes = None
        if timeout is not None:
            check_number("timeout", timeout, above=0)
            self._processes = ScorerProcesses(self._scorers, timeout, workers)
        elif workers > 1:
            raise ValueError("workers needs a timeout: without one, the functions run in this process")
        self.failures = 0
        self._failing_groups: list[int] = []
        self._has_scored = False

    def transform_reward_spec(self, spec: Composite) -> Composite:
        for name in self._names:
            add_reward_part(spec, name)
        if self._scorers.verdict is not None:
            spec["correct"] = Categorical(2, (*spec.shape, 1), dtype=torch.bool)
        return spec

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        ended = []
        for row, result in zip(rows_of(tensordict), rows_of(next_tensordict), strict=True):
            if is_stepped(row) and result.get("done").item():
                ended.append((result, self._sample(row, result)))
            else:
                self._write(result, 0.0, [0.0] * len(self._names), False)
        samples = [sample for _, sample in ended]
        outcomes = self._processes.score(samples) if self._processes else (self._scorers(s) for s in samples)
        with closing(outcomes):
            for (result, sample), outcome in zip(ended, outcomes, strict=True):
                self._track_failures(outcome, int(result.get("group_id")))
                self._write(result, *self._total(outcome, sample), outcome.correct)
        return next_tensordict

    def _sample(self, row: TensorDictBase, result: TensorDictBase) -> Sample:
        messages, info = read(result, "messages"), read(row, "info")
        tokens = read(row, RESPONSE, None)
        if tokens is None:
            tokens = torch.tensor(read(result, "context")[len(read(row, "context")) :])
        sample = {
            "response": messages[-1]["content"],
            "answer": read(row, "answer"),
            "prompt": read(row, "prompt"),
            "messages": messages,
            "finish_reason": read(row, "finish_reason", None),
            "tokens": tokens.tolist(),
            "info": info,
        }
        sample |= {name: value for name, value in info.items() if name not in sample}
        for scorer in self._scorers:
            scorer.check(sample)
        return sample

    def _total(self, outcome: Outcome, sample: Sample) -> tuple[float, list[float]]:
        if all(math.isnan(part) for part in outcome.parts):
            return math.nan, [math.nan] * len(self._names)
        parts = list(outcome.parts)
        total = sum(weight * part for weight, part in zip(self._weights, parts, strict=True) if part == part)
        if self._length_penalty is not None:
            start, end = self._length_penalty
            parts.append(max(-1.0, min(0.0, (start - len(sample["tokens"])) / (end - start))))
            total += parts[-1]
        return total, parts

    def _write(self, result: TensorDictBase, total: float, parts: list[float], correct: bool) -> None:
        result.set("reward", result.get("reward") + total)
        for name, part in zip(self._names, parts, strict=True):
            result.set(("reward_parts", name), torch.tensor([[part]]))
        if self._scorers.verdict is not None:
            result.set("correct", torch.tensor([correct]))

    def _track_failures(self, outcome: Outcome, group: int) -> None:
        if outcome.failure is None:
            self._has_scored, self._failing_groups = True, []
            return
        if not self.failures:
            warnings.warn(f"a sample is left unscored, since {outcome.failure}", stacklevel=2)
        self.failures += 1
        self._failing_groups.append(group)
        groups = _FAILED_GROUPS_LATER if self._has_scored else _FAILED_GROUPS_AT_START
        if len(self._failing_groups) >= _FAILED_SAMPLES and len(set(self._failing_groups)) >= groups:
            raise RuntimeError(
                f"scoring failed on {len(self._failing_groups)} samples in a row; the last: {outcome.failure}"
            )

    def close(self) -> None:
        if self._processes is not None:
            self._processes.close()


def add_reward_part(spec: Composite, name: str) -> None:
    if spec.get(("reward_parts", name), None) is not None:
        raise ValueError(f"two transforms write the reward part {name!r}: give one of them another name")
    if "reward_parts" not in spec.keys():  # noqa: SIM118 (a spec's `in` tests values)
        spec["reward_parts"] = Composite(shape=spec.shape)
    spec["reward_parts", name] = Unbounded((*spec.shape, 1, 1))


def _resolve(function: Function) -> Callable[..., Any]:
    return FileFunction(function) if isinstance(function, str) else function


def _named_scorers(reward: Function | Sequence[Function] | Mapping[str, Function]) -> tuple[Scorer, ...]:
    if isinstance(reward, Mapping):
        named = [(name, _resolve(function)) for name, function in reward.items()]
    else:
        several = isinstance(reward, Sequence) and not isinstance(reward, str)
        functions = [_resolve(function) for function in (reward if several else [reward])]  # type: ignore[arg-type,union-attr]
        named = [(getattr(f, "__name__", type(f).__name__).strip("<>"), f) for f in functions]
    if not named:
        raise ValueError("Reward needs at least one function")
    return tuple(Scorer(name, function) for name, function in named)
