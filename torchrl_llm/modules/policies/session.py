"""Takes rows from any thread, has a back end sample them, and writes each response into its row.

A policy and its variants share one `Driver` for as long as any of them has a session open.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase

from ...data.entries import tensor_of
from ...data.rows import (
    KEPT_COUNTS,
    KEPT_TOKENS,
    LOG_PROBS,
    PROMPT,
    PROXIMAL_LOG_PROBS,
    REF_LOG_PROBS,
    RESCORED,
    RESPONSE,
    TEACHER_LOG_PROBS,
    TEXT,
    TOKEN_VERSIONS,
    write_object,
)
from .driver import Driver, Job
from .requests import Request, Usage

if TYPE_CHECKING:
    from .base import BasePolicy

T = TypeVar("T")

# What a loss has worked out for an earlier response.
_SCORES = [key[0] for key in (REF_LOG_PROBS, TEACHER_LOG_PROBS, PROXIMAL_LOG_PROBS, RESCORED)]


class Session:
    """A policy's sampler, for as long as `with policy.session()` lasts.

    Rows that are submitted at different times share a batch, and a row that continues an earlier one reuses
    its keys and values. Responses that are not done when the session closes are cancelled.

    `policy.session()` makes one. A submitted row has the token ids `("tokens", "prompt")` or `context`.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_llm import TransformersPolicy
        >>> policy = TransformersPolicy(model, tokenizer, max_new_tokens=5, ignore_eos=True, seed=0)
        >>> row = TensorDict(tokens={"prompt": torch.tensor(tokenizer.encode("Once upon"))})
        >>> with policy.session() as session:
        ...     future = session.submit(row, seed=1, max_new_tokens=3)
        ...     future.result()["policy_versions", "response"].tolist()
        [0, 0, 0]
    """

    _policy: "BasePolicy"
    _driver: Driver

    @property
    def usage(self) -> Usage:
        """The work done for the requests that have ended."""
        return self._driver.usage

    def submit(
        self, row: TensorDictBase, *, seed: int | str | None = None, max_new_tokens: int | None = None
    ) -> "Future[TensorDictBase]":
        """Have a response sampled in the background, and return a future of the row, changed in place.

        The row gets the policy's keys, and `("policy_versions", "response")` with each token's version.
        Cancelling the future frees its place.

        Args:
            row: one row, without batch dimensions.
            seed: with the policy's own, it decides the response. By default the policy's next one is taken,
                which depends on the order of the calls.
            max_new_tokens: by default, the policy's.
        """
        if row.ndim:
            raise ValueError(f"submit takes one row, not a batch of the shape {list(row.shape)}")
        policy = self._policy._with_limit(max_new_tokens)
        seeds = self._policy._next_seeds(1) if seed is None else [self._policy._seed_for(f"request/{seed}")]
        (future,) = self._add([row], policy._requests([row], seeds), with_versions=True)
        self._driver.run_in_background()
        return future

    def _add(
        self, rows: Sequence[TensorDictBase], requests: Sequence[Request], with_versions: bool = False
    ) -> list[Future]:
        """Queue these rows' requests, to reach the back end together. Some thread must `wait`."""
        jobs = [
            Job([request], functools.partial(_write, row, request, with_versions))
            for row, request in zip(rows, requests, strict=True)
        ]
        return self._driver.add(jobs, self._policy._backend)

    def _add_as_one(
        self, rows: Sequence[TensorDictBase], requests: Sequence[Request], with_versions: bool = False
    ) -> list[Future]:
        """The same, with one future for all the rows, if there are any.

        A future is a dozen objects, and the garbage collector's passes over them slow a large batch.
        """

        def write() -> list[TensorDictBase]:
            return [_write(row, request, with_versions) for row, request in zip(rows, requests, strict=True)]

        return self._driver.add([Job(requests, write)] if rows else [], self._policy._backend)

    def wait(self, futures: Sequence[Future]) -> list[Any]:
        """The futures' results. If one fails, or the wait is interrupted, the others are cancelled."""
        return self._driver.wait(futures)

    def call(self, function: Callable[[], T]) -> T:
        """Call a function while the model is not running, between two steps, and return its result."""
        return self._driver.call(function)

    def _update(self, load: Callable[[], None], version: int) -> None:
        """Have `load` replace the weights by those of `version`. Requests in flight go on with them."""
        self._driver.update(load, version)


def _write(row: TensorDictBase, request: Request, with_versions: bool) -> TensorDictBase:
    distribution = request.distribution
    # A row may have been answered before, with other settings.
    if all(key in row for key in ("top_k", "top_p", "finish_reason")):
        row.exclude("top_k", "top_p", KEPT_TOKENS[0], inplace=True)
    if LOG_PROBS[0] in row and (scores := [key for key in _SCORES if key in row]):
        row.exclude(*scores, inplace=True)
    shown = request.tokens[:-1] if request.finish_reason == "stop_token" else request.tokens
    row.set(PROMPT, tensor_of(request.prompt))
    row.set(RESPONSE, tensor_of(request.tokens))
    row.set(LOG_PROBS, tensor_of(request.log_probs))
    row.set("temperature", tensor_of(float(distribution.temperature)))
    row.set("policy_version", tensor_of(request.versions[0]))
    write_object(row, TEXT, request.stop.text(shown))
    write_object(row, "finish_reason", request.finish_reason)
    if with_versions:
        row.set(TOKEN_VERSIONS, torch.tensor(request.versions, dtype=torch.int32))
    elif TOKEN_VERSIONS[0] in row:  # Those of an earlier response.
        row.exclude(TOKEN_VERSIONS[0], inplace=True)
    if distribution.truncates:
        row.set("top_k", tensor_of(distribution.top_k or 0))
        row.set("top_p", tensor_of(float(distribution.top_p)))
    if distribution.records:
        row.set(KEPT_TOKENS, torch.from_numpy(np.concatenate(request.kept)))
        row.set(KEPT_COUNTS, torch.tensor([len(kept) for kept in request.kept], dtype=torch.int32))
    return row


class OpenSession:
    """The driver that a policy and its variants share, while anyone uses it. A copy has none open.

    Attributes:
        version: the original policy's.
    """

    def __init__(self, version: int = 0) -> None:
        self.version, self.lock = version, threading.RLock()
        self._driver: Driver | None = None
        self._users = 0

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return OpenSession, (self.version,)

    @contextmanager
    def use(self, policy: "BasePolicy") -> Iterator[Session]:
        with self.lock:
            if self._driver is None or not self._users:
                self._driver = Driver(policy._for_rows(policy.version), after=self._driver)
            driver, self._users = self._driver, self._users + 1
        session = Session()
        session._policy, session._driver = policy, driver
        try:
            yield session
        finally:
            with self.lock:
                self._users -= 1
                is_last = not self._users
            if is_last:
                driver.close()

    @contextmanager
    def set_aside(self, policy: "BasePolicy") -> Iterator[None]:
        """Within this context, calls get a new session and cache, unless others use the open one too."""
        with self.lock:
            driver, version = self._driver if self._users == 1 else None, policy.version
            if driver is not None:
                self._driver, self._users = None, 0
        try:
            yield
        finally:
            if driver is not None:
                self._driver, self._users = driver, 1
                if policy.version != version:
                    driver.update(lambda: None, policy._for_rows(policy.version))
