"""Sends the groups that the staleness scheduler allows to the least busy workers, and takes their results.

A group whose worker is lost is sent again. One that fails twice is passed over.
"""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from tensordict import TensorDictBase

from ..data.images.messages import images_of
from ..data.images.refs import ImageRef
from ..data.rows import read
from ..data.serialization import pack_rows, unpack_rows
from ..envs.llm_env import LLMEnv
from .staleness import StalenessScheduler
from .workers.hosts import Host
from .workers.messages import Answer, Done, Failed, Load, Play, TooLong
from .workers.pool import Pool

T = TypeVar("T")

_TRIES = 2
_PATIENCE_SECONDS = 600
# Workers that are alive but report no progress are given this long, or this many timeouts if that is more.
_STALL_SECONDS, _STALL_TIMEOUTS = 3600, 30


class Dispatcher:
    """Connects a `StalenessScheduler` to a `Pool`. Its methods are called with `pool.changed` held.

    Attributes:
        is_open: the workers have been sent the weights to begin with.
        is_writing: a batch has left the scheduler, and is being written to a buffer in the background.
    """

    def __init__(
        self,
        env: LLMEnv,
        host: Host,
        workers: int,
        max_staleness: int,
        max_restarts: int,
        max_groups: int | None,
        timeout: float,
    ) -> None:
        batch_groups = env.batch_size[0] // env.group_size
        window = batch_groups * (max_staleness + 1)
        self.scheduler = StalenessScheduler(env._schedule, env.group_size, batch_groups, max_staleness)
        self.pool = Pool(host, workers, max_restarts, self._take_result, self._take_back, self.dispatch)
        self.is_open, self.is_writing, self.failed_groups = False, False, 0
        self.seed: int | None = None
        self._env, self._max_groups = env, max_groups or min(256, -(-window // workers))
        # Failures come back sooner than results, so many in a row can precede a good one.
        self._failed_in_a_row, self._most_failed_in_a_row = 0, max(16, 4 * window)
        self._stall_limit = max(_STALL_SECONDS, _STALL_TIMEOUTS * timeout)
        self._numbers = itertools.count()
        self._questions: dict[int, Answer] = {}
        self._unasked: list[Answer] = []
        self._answers: dict[int, Done | Failed] = {}

    def publish(self, version: int, parcel: Any) -> None:
        self.pool.load(Load(next(self._numbers), version, parcel))
        self.scheduler.published, self.is_open = version, True

    def dispatch(self) -> None:
        while self.is_open and self.pool.ready and self.pool.error is None:
            member = min(self.pool.ready, key=lambda one: len(one.orders))
            if self._unasked:
                self.pool.give(member, self._unasked.pop())
            elif len(member.orders) < self._max_groups and self.scheduler.has_room():
                number = next(self._numbers)
                request = self.scheduler.issue(number)
                self.pool.give(member, Play(number, request, self.seed, self._images_for(request.prompt_id)))
            else:
                return

    def _images_for(self, prompt_id: int) -> tuple[ImageRef, ...]:
        try:
            return tuple(image._held() for image in images_of(self._env.prompts[prompt_id]))
        except (OSError, ValueError):  # The worker will fail on it too, and that is counted and reported.
            return ()

    def wait_for(self, result: Callable[[], T | None]) -> T:
        """Wait until `result` gives something. Raise if the workers fail, or stall for too long."""
        quiet = 0.0
        while True:
            self.pool.catch_up()
            self.check()
            value = result()
            self.dispatch()
            if value is not None:
                return value
            if self.pool.changed.wait(_PATIENCE_SECONDS) or (awaited := self._awaited()) is None:
                quiet = 0.0
            elif (quiet := quiet + _PATIENCE_SECONDS) < self._stall_limit:
                self.pool.warnings.append(f"still waiting after {quiet / 60:.0f} minutes for {awaited}")
            else:
                self.pool.stop(
                    f"gave up after {quiet:g} s without progress (see workers.timeout), waiting for {awaited}"
                )

    def _awaited(self) -> str | None:
        """What is under way, if anything."""
        if not self.pool.ready:
            return "a worker to start"
        if self._questions:
            return "the workers' responses to the held-out prompts"
        if prompts := self.scheduler.prompts_in_flight():
            return f"the groups of the prompts {prompts!r:.80}, in the workers' policy or env"
        return "a write to the replay buffer" if self.is_writing else None

    def check(self) -> None:
        while self.pool.warnings:
            warnings.warn(self.pool.warnings.pop(0), stacklevel=2)
        if self.pool.error is not None:
            raise RuntimeError(self.pool.error)

    def ask(self, rows: list[TensorDictBase], settings: dict[str, Any]) -> list[TensorDictBase]:
        """The rows with the responses that the first call of a `variant` with these settings gives."""
        seeds = [f"{settings['seed']}/{number}" for number in range(1, len(rows) + 1)]
        return self.answer(rows, [settings] * len(rows), seeds)

    def answer(
        self, rows: list[TensorDictBase], settings: list[dict[str, Any]], seeds: list[str]
    ) -> list[TensorDictBase]:
        """The rows with responses, each by its own settings and seed. The workers share the groups."""
        groups = [int(read(row, "group_id", -1 - place)) for place, row in enumerate(rows)]
        starts = [place for place, group in enumerate(groups) if not place or group != groups[place - 1]]
        shares = min(len(starts), max(1, len(self.pool.members)))
        cuts = [*(starts[index * len(starts) // shares] for index in range(shares)), len(rows)]
        numbers = [next(self._numbers) for _ in range(shares)]
        for number, share in zip(numbers, itertools.starmap(slice, itertools.pairwise(cuts)), strict=True):
            self._questions[number] = Answer(number, pack_rows(rows[share]), settings[share], seeds[share])
            self._unasked.append(self._questions[number])
        self.wait_for(lambda: all(number in self._answers for number in numbers) or None)
        answered = []
        for answer in [self._answers.pop(number) for number in numbers]:
            if isinstance(answer, Failed):
                raise RuntimeError(f"a worker's policy failed: {answer.cause}")
            answered += unpack_rows(answer.rows)
        return answered

    def _take_back(self, number: int) -> None:
        if number in self._questions:
            self._unasked.append(self._questions[number])
        elif number in self.scheduler:
            self.scheduler.send_again(self.scheduler.withdraw(number))

    def _take_result(self, result: Done | Failed | TooLong) -> None:
        if self._questions.pop(result.number, None) and not isinstance(result, TooLong):
            self._answers[result.number] = result
        elif result.number not in self.scheduler:
            return  # Begun before another state was loaded.
        elif isinstance(result, Done):
            self.scheduler.fill(result.number, unpack_rows(result.rows), result.usage)
            self._failed_in_a_row = 0
        elif isinstance(result, Failed):
            self._note_failure(result)
        else:
            self._env.skipped_prompts.add(prompt_id := self.scheduler.withdraw(result.number).prompt_id)
            self._env._schedule.discard(prompt_id)
            if len(self._env.skipped_prompts) == len(self._env.prompts):
                self.pool.stop(f"every prompt is longer than max_prompt_tokens={self._env.max_prompt_tokens}")

    def _note_failure(self, failure: Failed) -> None:
        request = self.scheduler.withdraw(failure.number)
        if request.failures + 1 < _TRIES:
            self.scheduler.send_again(replace(request, failures=request.failures + 1))
            return
        self.failed_groups += 1
        self._failed_in_a_row += 1
        if self.failed_groups.bit_count() == 1:
            self.pool.warnings.append(
                f"prompt {request.prompt_id} failed {_TRIES} times and is passed over "
                f"({self.failed_groups} so far): {failure.cause.splitlines()[0]}"
            )
        if self._failed_in_a_row >= self._most_failed_in_a_row:
            self.pool.stop(f"{self._failed_in_a_row} prompts in a row failed; the last: {failure.cause}")
