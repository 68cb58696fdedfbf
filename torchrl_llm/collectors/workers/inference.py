"""The one thread of a worker that runs the model.

A worker plays many groups at once, whose threads queue their rows here. This thread batches all waiting rows
together, and loads new weights only between two steps of decoding, so no forward pass sees half an update. A
slow tool or reward never stalls it.
"""

import functools
import random
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ...data.rows import rows_of, stack_rows
from ...modules.policies.driver import Driver
from ...modules.policies.requests import Request
from ..samplers import (
    CallSampler,
    RequestSampler,
    Rows,
    Sampler,
    session_of,
    takes_requests,
    variant_requests,
)
from .messages import Computing, Load, Loaded, UseThreads
from .weights import load_weights

# How long an idle thread waits for more groups, so that those sent together share a prefill.
_LINGER_SECONDS = 0.01
# How often a long generation tells the learner that it is still advancing.
_PROGRESS_SECONDS = 60.0


class InferenceThread:
    """Serves a worker's sampling requests. `run` is the thread's body, and the rest is for other threads.

    Args:
        send: takes a message for the learner.
        crash: takes the error of an order that has failed, before anything later is done.
    """

    def __init__(
        self, policy: Any, send: Callable[[object], None], crash: Callable[[BaseException], None]
    ) -> None:
        self._policy, self._send, self._crash = policy, send, crash
        self._stack = ExitStack()
        self._session = self._stack.enter_context(session_of(policy))
        self._takes_requests = takes_requests(policy)
        # A policy that is called drives its own session, from within a call that this driver makes.
        self._driver = self._session._driver if self._session and self._takes_requests else Driver()
        self._new_group, self._version, self._has_crashed = threading.Event(), 0, False
        self._seed = getattr(policy, "_seed", None)
        if self._seed is None:
            self._seed = random.SystemRandom().getrandbits(62)

    def post(self, order: Load | UseThreads) -> None:
        """Queue new weights or a thread count, which take effect before any rows that are queued later."""
        self._driver.post(functools.partial(self._handle, order))

    def sampler(self, seed: int | None, attempt: int) -> Sampler:
        """For one group. Each row's seed follows from its episode and turn, and not from when it arrives."""
        if self._session is None or not self._takes_requests:
            return CallSampler(self._call, self._session, self._driver)
        prefix = f"{self._seed if seed is None else seed}/{attempt}"

        def requests(rows: Rows) -> list[Request]:
            if not rows[0]["turn"]:
                self._new_group.set()
            seeds = [f"{prefix}/{int(row['episode_id'])}/{int(row['turn'])}" for row in rows]
            return self._policy._requests(rows, seeds)

        return RequestSampler(self._session, requests, is_shared=True)

    def variant_sampler(self, settings: list[dict[str, Any]], seeds: list[str]) -> Sampler:
        """For rows that each have the settings of a `variant` of the policy, as evaluation's do."""
        if self._session is None or not self._takes_requests:
            raise TypeError("only a TransformersPolicy or a VLLMPolicy can be called with other settings")
        requests = functools.partial(variant_requests, self._policy, settings=settings, seeds=seeds)
        return RequestSampler(self._session, requests, is_shared=True)

    @torch.no_grad()
    def run(self) -> None:
        """Returns only after an order has failed, since the weights may then be half loaded."""
        while not self._has_crashed:
            self._driver.run_until(lambda: self._driver.is_busy or self._has_crashed)
            while self._new_group.is_set():
                self._new_group.clear()
                time.sleep(_LINGER_SECONDS)
            reported = -1
            while self._can_sample():
                # The learner takes any message for progress, and a back end may be stuck without blocking.
                if self._driver.tokens != reported:
                    self._send(Computing(True))
                    reported = self._driver.tokens
                self._run_for(_PROGRESS_SECONDS)
            self._new_group.clear()
            self._send(Computing(False))

    def _can_sample(self) -> bool:
        return self._driver.is_busy and not self._has_crashed

    def _run_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self._driver.run_until(lambda: not self._can_sample() or time.monotonic() > end)

    def _call(self, rows: Rows) -> Rows:
        self._send(Computing(True))
        rows = rows_of(self._policy(stack_rows(rows)))
        for row in rows:
            row.set("policy_version", torch.tensor(self._version))
        self._send(Computing(False))
        return rows

    def _handle(self, order: Load | UseThreads) -> None:
        try:
            if isinstance(order, UseThreads):
                torch.set_num_threads(order.count)
            else:
                load_weights(self._policy, order)
                self._version = order.version
                self._send(Loaded(order.number))
        except BaseException as error:
            self._has_crashed = True
            self._crash(error)
