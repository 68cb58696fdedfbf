"""Lets many threads use one back end, and keeps all other work on the model between its steps.

Only one thread at a time drives the back end. It is whichever is waiting in `run_until`, so a plain call of a
policy runs the model in the caller's own thread. Other threads queue their work, which is done in order.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from .requests import Backend, Request, Usage

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Job:
    """Requests that share a future. `finish` gives its result once all have ended, and any error fails it."""

    requests: Sequence[Request]
    finish: Callable[[], Any]
    future: Future = field(default_factory=Future, init=False)
    ended: int = field(default=0, init=False)


class Driver:
    """A queue of work, and the requests in flight. A back end is made when the first of those arrives.

    Args:
        version: of the weights.
        after: the model's previous driver, which may still be closing in another thread.

    Attributes:
        usage: the work done for the requests that have ended.
        has_turns: whether later requests may continue earlier ones, so that finished rows are worth keeping.
    """

    def __init__(self, version: int = 0, after: "Driver | None" = None) -> None:
        self._version, self.usage, self._ended_tokens = version, Usage(), 0
        self.has_turns = False
        self._backend: Backend | None = None
        self._in_flight: dict[Request, Job] = {}
        self._queue: deque[tuple[Future, Callable[[], Any]]] = deque()
        self._wake, self._changed = threading.Event(), threading.Condition()
        self._thread: threading.Thread | None = None
        self._background: threading.Thread | None = None
        self._is_closing = False
        self._closed: Future = Future()
        if after is not None and not after._closed.done():
            self.post(after._await_close)

    @property
    def is_busy(self) -> bool:
        """Whether any request is in flight."""
        return bool(self._in_flight)

    @property
    def tokens(self) -> int:
        """How many have been sampled. Read it only between steps."""
        return self._ended_tokens + sum(len(request.tokens) for request in self._in_flight)

    def post(self, function: Callable[[], T]) -> "Future[T]":
        """Queue a call. It is made between two steps, after all that was queued before."""
        with self._changed:
            if self._is_closing:
                raise RuntimeError("the session has been closed")
            return self._enqueue(Future(), function)

    def _enqueue(self, future: Future, function: Callable[[], Any]) -> Future:
        self._queue.append((future, function))
        self._wake.set()
        return future

    def call(self, function: Callable[[], T]) -> T:
        return function() if self._is_driving() else self.wait([self.post(function)])[0]

    def add(
        self, jobs: Sequence[Job], make_backend: Callable[[int, threading.Event], Backend]
    ) -> list[Future]:
        """Queue jobs, none of them empty, and return their futures."""
        requests = {request: job for job in jobs for request in job.requests}

        def begin() -> None:
            self._in_flight |= requests
            for request in requests:
                request.may_go_on = self.has_turns
            for job in jobs:
                job.future.add_done_callback(functools.partial(self._drop_if_cancelled, job.requests))
            if requests and not self._is_closing:
                self._backend = self._backend or make_backend(self._version, self._wake)
                self._backend.add(list(requests))

        self.post(functools.partial(self._guarded, begin))
        return [job.future for job in jobs]

    def update(self, load: Callable[[], None], version: int) -> None:
        def between_steps() -> None:
            if self._backend is None:
                load()
            else:
                with self._backend.updating(version):
                    load()
            self._version = version

        self.call(between_steps)

    def wait(self, futures: Sequence[Future]) -> list[Any]:
        try:
            for future in futures:
                if not future.done():
                    future.add_done_callback(self._recheck)
                    self.run_until(future.done)
                future.result()
            return [future.result() for future in futures]
        except BaseException:
            for future in futures:
                future.cancel()
            raise

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Drive the back end, or wait while another thread does."""
        if self._is_driving():
            if is_done():
                return
            raise RuntimeError(
                "a policy cannot be waited for between two of its own steps, as in its session's `call`, a "
                "future's callback or, with lockstep=False, a reward function"
            )
        try:
            with self._changed:
                self._changed.wait_for(lambda: is_done() or self._thread is None)
                if is_done():
                    return
                self._thread = threading.current_thread()
            self._drive(is_done)
        finally:
            with self._changed:
                if self._is_driving():
                    self._thread = None
                    self._changed.notify_all()

    def _drive(self, is_done: Callable[[], bool]) -> None:
        while True:
            self._wake.clear()
            self._do_queued()
            if is_done():
                return
            if self._closed.done():
                raise RuntimeError("the session has been closed")
            if self._in_flight:
                self._guarded(self._advance)
            else:
                self._wake.wait()

    def run_in_background(self) -> None:
        """From now on, a thread of its own drives whenever no other does."""
        with self._changed:
            if self._background is None:
                self._background = threading.Thread(
                    target=self.run_until, args=[self._closed.done], daemon=True
                )
                self._background.start()

    def _is_driving(self) -> bool:
        return self._thread is threading.current_thread()

    def _recheck(self, _: Future) -> None:
        """Have the threads in `run_until` look at their conditions again."""
        if not self._is_driving():
            self._wake.set()
        with self._changed:
            self._changed.notify_all()

    def _do_queued(self) -> None:
        while self._queue:
            _settle(*self._queue.popleft())

    def _guarded(self, work: Callable[[], None]) -> None:
        """After a failure the back end's state is unknown, so its requests fail, and a new one is made."""
        try:
            with torch.inference_mode(False), torch.no_grad():  # The cache outlasts the caller's mode.
                work()
        except BaseException as error:
            self._drop_all(error)
            if _is_signal(error):
                raise

    def _advance(self) -> None:
        assert self._backend is not None
        ended = {request: self._in_flight.pop(request) for request in self._backend.advance()}
        failed: dict[Job, BaseException] = {}
        for request, job in ended.items():
            self.usage += request.usage
            self._ended_tokens += len(request.tokens)
            if request.error is not None:
                failed.setdefault(job, request.error)
                continue
            job.ended += 1
            if job.ended == len(job.requests):
                # Queued, so that an interruption of one leaves the others to the next thread that drives.
                self._queue.append((job.future, job.finish))
        self._queue += [(job.future, _raising(error)) for job, error in failed.items()]
        for request in self._take_out([request for job in failed for request in job.requests]):
            self._backend.cancel(request)

    def _take_out(self, requests: Sequence[Request]) -> list[Request]:
        """Forget these requests, and return those that were still in flight."""
        return [request for request in requests if self._in_flight.pop(request, None)]

    def _drop_if_cancelled(self, requests: Sequence[Request], future: Future) -> None:
        def drop() -> None:
            if self._backend is not None and (unfinished := self._take_out(requests)):
                future.set_running_or_notify_cancel()
                for request in unfinished:
                    self._backend.cancel(request)

        if future.cancelled():
            self._enqueue(Future(), functools.partial(self._guarded, drop))

    def _drop_all(self, error: BaseException | None) -> None:
        backend, futures = self._backend, dict.fromkeys(job.future for job in self._in_flight.values())
        self._backend, self._in_flight = None, {}
        try:
            if backend is not None:
                backend.close()
        except Exception:
            if error is None:  # Otherwise the first error is the one to report.
                raise
        finally:
            for future in futures:
                if error is None:
                    future.cancel()
                if future.set_running_or_notify_cancel():
                    future.set_exception(error)

    def _await_close(self) -> None:
        if not self._is_driving():
            self.run_until(self._closed.done)

    def close(self) -> None:
        """Do the queued calls, cancel the requests, and free the back end."""
        with self._changed:
            self._is_closing = True
            self._enqueue(self._closed, functools.partial(self._drop_all, None))
        self._closed.add_done_callback(self._recheck)
        if self._is_driving():
            self._do_queued()
        else:
            self.run_until(self._closed.done)
            if self._background is not None:
                self._background.join()
        self._closed.result()


def _settle(future: Future, function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            result = function()
        except BaseException as error:
            future.set_exception(error)
            if _is_signal(error):
                raise
        else:
            future.set_result(result)


def _raising(error: BaseException) -> Callable[[], None]:
    def fail() -> None:
        raise error

    return fail


def _is_signal(error: BaseException) -> bool:
    """Whether it may come from Ctrl-C or SIGTERM, and so concerns the thread that happens to drive."""
    return not isinstance(error, Exception) and threading.current_thread() is threading.main_thread()
