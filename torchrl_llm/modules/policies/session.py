"""Takes rows from any thread, has a back end sample them, and writes each response into its row.

Only one thread at a time drives the back end. It is whichever is waiting in `run_until`, so a plain call of a
policy runs the model in the caller's own thread. Other threads queue their work, which is done between steps.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase

from ...data.rows import (
    KEPT_COUNTS,
    KEPT_TOKENS,
    LOG_PROBS,
    PROMPT,
    RESPONSE,
    TEXT,
    TOKEN_VERSIONS,
    write_object,
)
from .requests import Backend, Request, Usage

if TYPE_CHECKING:
    from .base import BasePolicy

T = TypeVar("T")


class Session:
    """A policy's sampler, for as long as `with policy.session()` lasts.

    Rows that are submitted at different times share a batch, and a row that continues an earlier one reuses
    its keys and values. Responses that are not done when the session closes are cancelled.

    Attributes:
        usage: the work done for the requests that have ended.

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

    def __init__(self, policy: "BasePolicy") -> None:
        self._policy, self._version, self.usage = policy, policy.version, Usage()
        self._backend: Backend | None = None
        self._in_flight: dict[Request, tuple[TensorDictBase, Future, bool]] = {}
        self._queue: deque[tuple[Callable[[], Any], Future]] = deque()
        self._wake, self._changed = threading.Event(), threading.Condition()
        self._driver: threading.Thread | None = None
        self._background: threading.Thread | None = None
        self._is_closed = False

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
        (future,) = self.add([row], policy._requests([row], seeds), with_versions=True)
        with self._changed:
            if self._background is None:
                self._background = threading.Thread(target=self._serve, daemon=True)
                self._background.start()
        return future

    def _serve(self) -> None:
        self.run_until(lambda: self._is_closed)

    def add(
        self, rows: Sequence[TensorDictBase], requests: Sequence[Request], with_versions: bool = False
    ) -> list[Future]:
        """Queue these rows' requests, to reach the back end together. Some thread must be in `run_until`."""
        futures: list[Future] = [Future() for _ in rows]

        def begin() -> None:
            for request, row, future in zip(requests, rows, futures, strict=True):
                self._in_flight[request] = row, future, with_versions
                future.add_done_callback(functools.partial(self._note_end, request))
            if requests:
                self._backend = self._backend or self._policy._backend(self._version, self._wake)
                self._backend.add(requests)

        self._post(functools.partial(self._guarded, begin))
        return futures

    def call(self, function: Callable[[], T]) -> T:
        """Call a function while the model is not running, between two steps, and return its result."""
        if self._is_driver():
            return function()
        return self.wait([self._post(function)])[0]

    def update(self, load: Callable[[], None], version: int) -> None:
        """Have `load` replace the weights by those of `version`. Requests in flight go on with them."""

        def between_steps() -> None:
            if self._backend is None:
                load()
            else:
                with self._backend.updating(version):
                    load()
            self._version = version

        self.call(between_steps)

    def wait(self, futures: Sequence[Future]) -> list[Any]:
        """The futures' results. If one fails, or the wait is interrupted, the others are cancelled."""
        try:
            results = []
            for future in futures:
                self.run_until(future.done)
                results.append(future.result())
            return results
        except BaseException:
            for future in futures:
                future.cancel()
            raise

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Drive the back end, or wait while another thread does. `wake` has `is_done` asked again."""
        with self._changed:
            self._changed.wait_for(lambda: is_done() or self._driver is None or self._is_driver())
            if is_done():
                return
            if self._is_driver():
                raise RuntimeError(
                    "a session cannot be waited for within its own `call` or a future's callback"
                )
            self._driver = threading.current_thread()
        try:
            while True:
                self._wake.clear()
                self._do_queued()
                if is_done():
                    return
                if self._in_flight:
                    self._guarded(self._advance)
                else:
                    self._wake.wait()
        finally:
            with self._changed:
                self._driver = None
                self._changed.notify_all()

    def _is_driver(self) -> bool:
        return self._driver is threading.current_thread()

    def wake(self) -> None:
        """Have the threads in `run_until` look at their conditions again."""
        self._wake.set()
        with self._changed:
            self._changed.notify_all()

    def _post(self, function: Callable[[], Any]) -> Future:
        with self._changed:
            if self._is_closed:
                raise RuntimeError("the session has been closed")
            self._queue.append((function, future := Future()))
        self._wake.set()
        return future

    def _do_queued(self) -> None:
        while self._queue:
            function, future = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)
                    if not isinstance(error, Exception):
                        raise
                finally:
                    self.wake()

    def _guarded(self, work: Callable[[], None]) -> None:
        """After a failure the back end's state is unknown, so its requests fail, and a new one is made."""
        try:
            with torch.no_grad():
                work()
        except BaseException as error:
            self._drop_all(error)
            if not isinstance(error, Exception):
                raise

    def _advance(self) -> None:
        assert self._backend is not None
        for request in self._backend.advance():
            row, future, with_versions = self._in_flight[request]
            self.usage += request.usage
            if request.error is None and not future.cancelled():
                _write(row, request, with_versions)
            del self._in_flight[request]
            if future.set_running_or_notify_cancel():
                future.set_result(row) if request.error is None else future.set_exception(request.error)

    def _note_end(self, request: Request, future: Future) -> None:
        def drop() -> None:
            if self._backend is not None and self._in_flight.pop(request, None):
                self._backend.cancel(request)
                future.set_running_or_notify_cancel()

        if future.cancelled():
            self._queue.append((functools.partial(self._guarded, drop), Future()))
        self.wake()

    def _drop_all(self, error: BaseException | None) -> None:
        backend, futures = self._backend, [future for _, future, _ in self._in_flight.values()]
        self._backend, self._in_flight = None, {}
        try:
            if backend is not None:
                backend.close()
        finally:
            for future in futures:
                if error is None:
                    future.cancel()
                if future.set_running_or_notify_cancel():
                    future.set_exception(error)

    def _close(self) -> None:
        with self._changed:
            self._is_closed = True
            self.wake()
        if self._background is not None:
            self._background.join()
        self._do_queued()
        self._drop_all(None)


def _write(row: TensorDictBase, request: Request, with_versions: bool) -> None:
    distribution = request.distribution
    shown = request.tokens[:-1] if request.finish_reason == "stop_token" else request.tokens
    row.set(PROMPT, torch.tensor(request.context))
    row.set(RESPONSE, torch.tensor(request.tokens))
    row.set(LOG_PROBS, torch.tensor(request.log_probs))
    row.set("temperature", torch.tensor(float(distribution.temperature)))
    row.set("policy_version", torch.tensor(request.versions[0]))
    write_object(row, TEXT, request.stop.text(shown))
    write_object(row, "finish_reason", request.finish_reason)
    if with_versions:
        row.set(TOKEN_VERSIONS, torch.tensor(request.versions, dtype=torch.int32))
    # A row may have been answered before, with other settings.
    for key in {"top_k", "top_p", KEPT_TOKENS[0]}.intersection(row.keys()):
        row.del_(key)
    if distribution.truncates:
        row.set("top_k", torch.tensor(distribution.top_k or 0))
        row.set("top_p", torch.tensor(float(distribution.top_p)))
    if distribution.records:
        row.set(KEPT_TOKENS, torch.from_numpy(np.concatenate(request.kept)))
        row.set(KEPT_COUNTS, torch.tensor([len(kept) for kept in request.kept], dtype=torch.int32))


class OpenSession:
    """The session that a policy and its variants share, while anyone uses it. A copy has none open."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._session: Session | None = None
        self._users = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OpenSession, ()

    @contextmanager
    def use(self, policy: "BasePolicy") -> Iterator[Session]:
        with self.lock:
            session = self._session = self._session or Session(policy)
            self._users += 1
        try:
            yield session
        finally:
            with self.lock:
                self._users -= 1
                if is_last := not self._users:
                    self._session = None
            if is_last:
                session._close()
