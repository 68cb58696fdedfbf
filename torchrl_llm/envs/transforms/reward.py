"""`Reward`: scores an episode's last response with the user's functions.

It also writes their unweighted values under `("next", "reward_parts")`, so that they can be logged apart.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, NonTensor
from torchrl.envs import Compose, EnvBase, StepCounter

from ...data.entries import tensor_of
from ...data.rows import read, rows_of, write_object
from ...rewards.answers import parse
from ...rewards.arguments import Episode, Sample, TrainerState
from ...rewards.functions import add_logged, nothing_logged
from ...rewards.runner import RewardRunner, Score, make_sample
from ...utils.functions import Function
from ..threads import between_steps
from .base import RETURNED, LLMTransform, add_reward_part, by_place, transforms_of
from .by_task import chains_of
from .kl_reward import KLReward
from .templates import ThinkingTemplate


class Reward(LLMTransform):
    """Scores each episode's last response, and adds the weighted sum of the scores to that turn's reward.

    A function, sync or async, asks for what it needs by parameter name: `response`, `answer`, `prompt`,
    `messages`, `finish_reason`, `tokens`, `episode_tokens`, `reasoning`, `final_answer`, `well_formed`,
    `info`, or any other column of the prompt. It returns a number, or None if it doesn't apply. Functions
    that were written for TRL or for verl are called as those call them.

    Under `"next"`, it writes:

    - `reward`: `[1, 1]`. It is NaN (the sample is unscored) if no function applies, or if one raises or runs
      out of time.
    - `("reward_parts", name)`: `[1, 1]`, each function's value before weighting.
    - `correct`: `[1]`, a boolean, if that function is given.
    - `logged`: a dict of the `metrics` and the `columns` that functions logged, if any of them can.

    Args:
        reward: a function or a `"file.py:function"`, or several of them in a list or in a dict by name.
        correct: a function that says whether the answer is right. It does not enter the reward.
        weights: each function's weight, by name. The default is 1.
        length_penalty: `(start, end)` adds DAPO's soft penalty, as the part `length_penalty`. It is 0 for an
            episode of up to `start` sampled tokens, and falls linearly to -1 at `end`.
        timeout: seconds allowed for one call. With a timeout, sync functions run in other processes.
        workers: the number of those processes. By default one, and more as needed: up to the free cores for
            calls that compute long, and up to 8 for threads that slow calls hold up. Async functions run
            concurrently in this process.
        completions: how a function written for TRL gets them: as `text`, as `messages` or, with `auto`, in
            the form of the prompt. Text then also answers to `completion[0]["content"]`.
        max_steps, steps_per_epoch: the run's length and pace, for functions that ask for `trainer_state`.

    Example:
        >>> from torchrl.envs import TransformedEnv
        >>> from torchrl_llm import LLMEnv, Reward
        >>> def right(response, answer):
        ...     return answer in response
        >>> def brief(response):
        ...     return len(response) < 5
        >>> base = LLMEnv([{"prompt": "6 * 7?", "answer": "42"}], tokenizer, group_size=3)
        >>> env = TransformedEnv(base, Reward([right, brief], weights={"brief": 0.5}))
        >>> batch = env.reset()
        >>> for row, text in zip(batch.unbind(0), ["42", "It is 42.", "48"]):
        ...     row["text", "response"] = text
        >>> env.step(batch)["next", "reward"].flatten().tolist()
        [1.5, 1.0, 0.5]
    """

    def __init__(
        self,
        reward: Function | Sequence[Function] | Mapping[str, Function],
        *,
        correct: Function | None = None,
        weights: Mapping[str, float] | None = None,
        length_penalty: Sequence[int] | None = None,
        timeout: float | None = None,
        workers: int | None = None,
        completions: str = "auto",
        max_steps: int | None = None,
        steps_per_epoch: float | None = None,
    ) -> None:
        super().__init__()
        self._runner = RewardRunner(
            reward,
            correct=correct,
            weights=weights,
            length_penalty=length_penalty,
            timeout=timeout,
            workers=workers,
            completions=completions,
            max_steps=max_steps,
            steps_per_epoch=steps_per_epoch,
        )
        # Both by batch index: the context of each turn so far, and the samples that wait for the
        # rest of their group. None can wait outside `scoring_whole_groups`.
        self._contexts: dict[int, list[tuple[int, ...]]] = {}
        self._held: dict[int, tuple[int, Sample]] | None = None

    @property
    def failures(self) -> int:
        """How many samples were left unscored by an exception or a timeout."""
        return self._runner.failures

    def transform_reward_spec(self, spec: Composite) -> Composite:
        for name in self._runner.part_names:
            add_reward_part(spec, name)
        if self._runner.has_verdict:
            spec["correct"] = Categorical(2, (*spec.shape, 1), dtype=torch.bool)
        if not self._runner.is_plain:
            spec["logged"] = NonTensor(spec.shape, example_data=nothing_logged())
        return spec

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        rows, results = (by_place(tensordict, rows_of(one)) for one in (tensordict, next_tensordict))
        templates = transforms_of(self.container, ThinkingTemplate)
        answer_format = templates[-1].answer_format if templates else None
        ending = {
            place: (int(read(row, "group_id")), self._sample(row, result, answer_format))
            for place, row, result in self._ending_turns(tensordict, next_tensordict)
        }
        if not self._runner.is_plain:
            for place, row in rows.items():
                earlier = self._contexts.get(place, [])[: int(row.get("turn"))]
                self._contexts[place] = [*earlier, read(row, "context")]
            for place, (_, sample) in ending.items():
                sample["_state"] = self._trainer_state(rows[place])
                sample["_episode"] = self._episode(sample, self._contexts[place], results[place])
                sample["_group_size"], tagged = self._env.group_size, self._conventions.with_tags
                sample["_messages"] = [
                    one | {"content": tagged(one["content"])} if _is_said(one) else one
                    for one in sample["messages"]
                ]
        for result in results.values():
            self._write_zeros(result)
        if self._held is None:
            self._pay(ending, results)
        else:
            self._held |= ending
        return next_tensordict

    def _write_zeros(self, result: TensorDictBase) -> None:
        result.set("reward", read(result, "reward").clone())
        for name in self._runner.part_names:
            result.set(("reward_parts", name), torch.zeros(1, 1))
        if self._runner.has_verdict:
            result.set("correct", tensor_of([False]))
        if not self._runner.is_plain and read(result, "logged", None) is None:
            write_object(result, "logged", nothing_logged())

    def _pay(self, ended: Mapping[int, tuple[int, Sample]], results: Mapping[int, TensorDictBase]) -> None:
        """Score the samples, and write in place, so that copies of a row that waited get its score too."""
        groups = [group for group, _ in ended.values()]
        if (
            self._runner.takes_lists
            and min(Counter(groups).values(), default=math.inf) < self._env.group_size
        ):
            warnings.warn(
                "a reward that takes lists got part of a group, whose episodes end at different turns. It "
                "waits for the rest only under this package's collectors, and if no transform but KLReward "
                "or StepCounter follows it",
                stacklevel=1,
            )
        scores = self._runner.score([sample for _, sample in ended.values()], groups, between_steps.get())
        _warn_of_rounding(scores, groups)
        for place, score in zip(ended, scores, strict=True):
            result = results[place]
            reward, parts = score.reward, score.parts
            if isinstance(read(result, RETURNED, None), float):
                parts = self._runner.penalties(ended[place][1])
                reward = sum(parts.values())
            read(result, "reward").add_(reward)
            for name, part in parts.items():
                read(result, ("reward_parts", name)).fill_(part)
            if self._runner.has_verdict:
                result.get("correct").fill_(score.correct)
            if not self._runner.is_plain:
                add_logged(read(result, "logged"), score.logged)

    def _trainer_state(self, row: TensorDictBase) -> TrainerState:
        step, last, pace = (
            int(read(row, "policy_version", 0)),
            self._runner.max_steps,
            self._runner.steps_per_epoch,
        )
        return TrainerState(step, last, pace and step / pace, math.ceil(last / pace) if pace else 0)

    def _episode(
        self, sample: Sample, contexts: list[tuple[int, ...]], result: TensorDictBase
    ) -> Episode | None:
        """The turns that led to the last one. None if its response is all there is."""
        # An agent's other branches are not in the last context.
        starts = sorted({len(one) for one in contexts if contexts[-1][: len(one)] == one})
        if len(starts) == 1:
            return None
        context, messages = read(result, "context"), sample["messages"]
        first, turns = len(messages) - 1, 1
        for index in reversed(range(first)):
            if messages[index]["role"] not in ("assistant", "tool") or turns == len(starts):
                break
            if messages[index]["role"] == "assistant":
                first, turns = index, turns + 1
        last = {"role": "assistant", "content": sample["response"]}
        if not isinstance(text := read(result, RETURNED, None), str):
            text = self._encoder.decode(context[starts[0] :], skip_special_tokens=True)
        return Episode([*messages[first:-1], last], list(context[starts[-turns] :]), text, len(starts))

    def _sample(self, row: TensorDictBase, result: TensorDictBase, answer_format: str | None) -> Sample:
        context, response = read(row, "context"), self._response_text(row, result)
        return make_sample(
            response,
            parse(response, answer_format, opened=False),
            answer=read(row, "answer"),
            prompt=read(row, "prompt"),
            messages=read(result, "messages"),
            finish_reason=read(row, "finish_reason", None),
            tokens=list(read(result, "context")[len(context) :]),
            episode_tokens=int(read(result, "episode_tokens")),
            info=read(row, "info"),
        )

    def close(self) -> None:
        """Stop the processes that run the functions."""
        self._runner.close()


def _is_said(message: Mapping[str, object]) -> bool:
    return message["role"] == "assistant" and isinstance(message.get("content"), str)


def rewards_that_wait(env: EnvBase) -> list[Reward]:
    """The rewards that take lists and can wait for a group's end, as no later transform reads them."""
    waiting: list[Reward] = []
    for chain in chains_of(env):
        for transform in reversed(chain):
            if isinstance(transform, Reward):
                waiting = [transform] * transform._runner.takes_lists + waiting
            elif not isinstance(transform, KLReward | StepCounter | Compose):
                break
    return waiting


@contextmanager
def scoring_whole_groups(env: EnvBase) -> Iterator[Callable[[Mapping[int, TensorDictBase]], None]]:
    """Have rewards that take lists wait for the last episode of each group.

    Call the function that this yields with the last rows of groups that have ended, by their places in the
    batch. It writes their scores.
    """
    waiting = rewards_that_wait(env)

    def pay_ended_groups(rows: Mapping[int, TensorDictBase]) -> None:
        for reward in waiting:
            held = reward._held or {}
            ended = {place: held.pop(place) for place in rows if place in held}
            reward._pay(ended, {place: rows[place].get("next") for place in ended})

    try:
        for reward in waiting:
            reward._held = {}
        yield pay_ended_groups
    finally:
        for reward in waiting:
            reward._held = None


def _warn_of_rounding(scores: Sequence[Score], groups: Sequence[int]) -> None:
    """Warn if a row's precision loses much of what sets a group's rewards apart."""
    rewards: dict[int, list[float]] = {}
    for score, group in zip(scores, groups, strict=True):
        rewards.setdefault(group, []).extend([] if math.isnan(score.reward) else [score.reward])
    for own in filter(None, rewards.values()):
        # Smaller differences than the lower bound give next to no advantage in any precision.
        if 1e-6 < max(own) - min(own) < 16 * torch.finfo().eps * max(map(abs, own)):
            warnings.warn(
                f"a group's rewards are so large beside their differences that {torch.get_default_dtype()} "
                "rounds them together: subtract a constant from them",
                stacklevel=1,
            )
            return
