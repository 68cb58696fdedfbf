"""The one thread of a worker that runs the model.

A worker plays many groups at once, each in its own thread. Those threads queue their contexts here, and wait.
This thread batches all waiting rows together, and loads new weights only between two steps of decoding, so no
forward pass sees half an update. A slow tool or reward in one group never stalls the others.
"""

import queue
import random
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase

from ...data.rows import rows_of, stack_rows
from ...modules.policies.base import BasePolicy
from .messages import Computing, Load, Loaded, UseThreads
from .weights import load_weights

# How often a long generation tells the learner that it is still advancing.
_PROGRESS_SECONDS = 60.0


class InferenceThread:
    """Serves a worker's sampling requests. `run` is the thread's body, and the rest is for other threads."""

    def __init__(self, policy: Any, send: Callable[[object], None]) -> None:
        self._policy, self._send = policy, send
        self._opened = policy.session() if _can_stream(policy) else nullcontext()
        self._session = self._opened.__enter__()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._version = 0
        self._seed = getattr(policy, "_seed", None)
        if self._seed is None:
            self._seed = random.SystemRandom().getrandbits(62)

    def _post(self, work: Callable[[], None]) -> None:
        self._inbox.put(work)
        if self._session is not None:
            self._session.wake()

    def post(self, order: Load | UseThreads) -> None:
        """Queue new weights or a thread count, which take effect before any rows that are queued later."""
        self._post(lambda: self._handle(order))

    def sample(self, batch: TensorDictBase, seed: int | None, attempt: int) -> TensorDictBase:
        """Act as the policy for a group's thread: wait until these rows have responses.

        Each row's seed follows from its episode and turn, and not from the order of arrival.
        """
        if self._session is None:
            result: Future = Future()
            self._post(lambda: result.set_result(self._call(batch)))
            return result.result()
        prefix, rows = f"{self._seed if seed is None else seed}/{attempt}", rows_of(batch)
        seeds = [f"{prefix}/{int(row['episode_id'])}/{int(row['turn'])}" for row in rows]
        return self._sampled(rows, self._policy._requests(rows, seeds))

    def answer(self, batch: TensorDictBase, settings: dict[str, Any]) -> TensorDictBase:
        """Sample with a `variant` of the policy that has these settings, as evaluation does."""
        if self._session is None:
            raise TypeError("only a TransformersPolicy or a VLLMPolicy can be called with other settings")
        return self._sampled(rows := rows_of(batch), self._policy.variant(**settings)._requests(rows))

    def _sampled(self, rows: list[TensorDictBase], requests: list[Any]) -> TensorDictBase:
        added: Future = Future()
        self._post(lambda: added.set_result(self._add(rows, requests)))
        return stack_rows([future.result() for future in added.result()])

    def _add(self, rows: list[TensorDictBase], requests: list[Any]) -> list[Future]:
        futures = self._session.add(rows, requests, with_versions=True)
        self._open += futures
        return futures

    @torch.no_grad()
    def run(self) -> None:
        self._open: list[Future] = []
        while True:
            self._inbox.get()()
            if self._open:
                reported = float("-inf")
                while self._open:
                    if time.monotonic() - reported > _PROGRESS_SECONDS:
                        self._send(Computing(True))
                        reported = time.monotonic()
                    self._session.run_until(lambda: not self._inbox.empty() or self._open[0].done())
                    while not self._inbox.empty():
                        self._inbox.get()()
                    if self._open[0].done() and (error := self._open[0].exception()):
                        raise error
                    self._open = [future for future in self._open if not future.done()]
                self._send(Computing(False))

    def _call(self, batch: TensorDictBase) -> TensorDictBase:
        self._send(Computing(True))
        batch = self._policy(batch)
        for row in rows_of(batch):
            row.set("policy_version", torch.tensor(self._version))
        self._send(Computing(False))
        return batch

    def _handle(self, order: Load | UseThreads) -> None:
        if isinstance(order, UseThreads):
            torch.set_num_threads(order.count)
            return
        load_weights(self._policy, order)
        self._version = order.version
        self._send(Loaded(order.number))


def _can_stream(policy: object) -> bool:
    """Whether this is one of our policies. A subclass that overrides `forward` must be called through it."""
    return isinstance(policy, BasePolicy) and type(policy).forward is BasePolicy.forward
