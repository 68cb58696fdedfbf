"""Copies of an env that each play one group at a time, so that no group waits for another."""

import copy
import queue
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torchrl.envs import EnvBase, Transform, TransformedEnv

from ..envs._transform import transforms_of
from ..envs.kl_reward import KLReward
from ..envs.reward import Reward
from ._base import layers_of
from ._messages import Ticket


class PromptTooLong(Exception):
    pass


class _OneTicket:
    """Stands in for the env's schedule."""

    def __init__(self, ticket: Ticket) -> None:
        self._prompts, self._last_id = [ticket.prompt_id], ticket.group_id - 1

    def next_prompt(self) -> int:
        if not self._prompts:
            raise PromptTooLong
        return self._prompts.pop()

    def next_id(self) -> int:
        self._last_id += 1
        return self._last_id


class Lanes:
    def __init__(self, env: EnvBase) -> None:
        self._env = env
        self._free: queue.SimpleQueue[EnvBase] = queue.SimpleQueue()
        self._all: list[EnvBase] = []
        judges = [reward._judge for reward in transforms_of(env, Reward)]
        for judge in judges:
            judge.serve_threads()
        base = layers_of(env)[-1]
        references = [one._reference for one in transforms_of(env, KLReward)]
        called = [value for one in transforms_of(env, Transform) for value in _callables(one)]
        self._shared = [base.prompts, base.tokenizer, base.skipped_prompts, *judges, *references, *called]

    @contextmanager
    def lane(self, ticket: Ticket) -> Iterator[EnvBase]:
        """An env whose next reset starts this group."""
        try:
            lane = self._free.get_nowait()
        except queue.Empty:
            self._all.append(lane := self._copy())
        layers_of(lane)[-1]._schedule, layers_of(lane)[-1]._group = _OneTicket(ticket), None
        try:
            yield lane
        finally:
            self._free.put(lane)

    def _copy(self) -> EnvBase:
        memo: dict[int, Any] = {id(value): value for value in self._shared}
        *wrappers, base = layers_of(self._env)
        lane = copy.deepcopy(base, memo)
        lane._resize(base.group_size)
        for wrapper in reversed(wrappers):
            lane = TransformedEnv(lane, copy.deepcopy(wrapper.transform.clone(), memo))
        return lane

    def close(self) -> None:
        for env in (*self._all, self._env):
            env.close(raise_if_closed=False)


def _callables(transform: Transform) -> Iterator[object]:
    """Its functions, models and tokenizers. What is behind them may be large, or count on being one."""
    for value in vars(transform).values():
        for one in value.values() if isinstance(value, dict) else [value]:
            if callable(one) and not isinstance(one, Transform | EnvBase | nn.ModuleList | weakref.ref):
                yield one
