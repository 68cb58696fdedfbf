"""Runs users' functions, sync or async, beside the caller, and stops waiting for those that are late.

A plain function gets a daemon thread, and all coroutines share one event loop in another.

A stock `ThreadPoolExecutor` will not do, because Python waits for its threads at exit, so a function that
never returns would keep the program from ending. `asyncio.run` will not do either: it fails where a loop
is already running, as in a notebook, and it closes the loop that a function's client is tied to.
"""

import asyncio
import ctypes
import functools
import inspect
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

from .functions import unwrapped

_AT_ONCE = 64
_RESPONSIVE_SECONDS = 1.0
# A thread other than the main one can be interrupted only between two waits.
WAIT_SECONDS = 0.25


def is_async(function: Any) -> bool:
    function = unwrapped(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def running_loop(name: str | None = None) -> asyncio.AbstractEventLoop:
    """A new event loop, which runs in a daemon thread of this name."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for the life of a process, since clients that a function keeps are tied to their loop."""
    loop = running_loop()
    loop.set_default_executor(_ThreadForEachCall())
    return loop


def _leave_a_blocked_loop() -> None:
    """Replace the shared loop if a coroutine blocks it, which would make every later one late too."""
    responded = threading.Event()
    _loop(os.getpid()).call_soon_threadsafe(responded.set)
    if not responded.wait(_RESPONSIVE_SECONDS):
        _loop.cache_clear()


async def _guarded(call: Callable[[], Any]) -> Any:
    try:
        return await call()
    except SystemExit as error:  # It would stop the loop.
        raise RuntimeError(f"it called exit({error.code!r})") from None


def shared_loop() -> asyncio.AbstractEventLoop:
    """The loop for users' async functions. If one of them blocks it, a new loop takes its place."""
    _leave_a_blocked_loop()
    return _loop(os.getpid())


def start_coroutine(call: Callable[[], Any], loop: asyncio.AbstractEventLoop | None = None) -> Future:
    """Begin an async function on this loop, or else on the shared one."""
    return asyncio.run_coroutine_threadsafe(_guarded(call), loop or shared_loop())


def _start(call: functools.partial) -> Future:
    return start_coroutine(call, _loop(os.getpid())) if is_async(call.func) else _start_thread(call)


def _start_thread(call: Callable[[], Any]) -> Future:
    future: Future = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    # A daemon, and not a pool's thread: one that never returns must not keep the program from ending.
    threading.Thread(target=run, daemon=True).start()
    return future


class _ThreadForEachCall(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. Agents wait for each other in their calls, so a bounded pool would stall.

    asyncio takes no other kind of executor as a loop's default.
    """

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        return _start_thread(functools.partial(function, *args, **kwargs))


def raise_in_thread(thread: int, kind: type[BaseException]) -> None:
    """Raise an exception in the thread with this id, at its next line of Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def timeout_error(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"no result within the timeout of {timeout:g} s")


def error_by(future: Future, deadline: float) -> BaseException | None:
    """Wait for the future's exception, or None. Raise a TimeoutError at this `time.monotonic`."""
    while (left := deadline - time.monotonic()) > WAIT_SECONDS:
        with suppress(TimeoutError):
            return future.exception(WAIT_SECONDS)
    return future.exception(max(0, left))


def run_together(
    calls: Iterable[functools.partial], timeout: float | None
) -> Generator[tuple[Any, BaseException | None], None, None]:
    """Each call's result or exception, in order. A late coroutine is cancelled, and a late thread left."""
    calls = iter(calls)
    while futures := {_start(call): call for call in islice(calls, _AT_ONCE)}:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            for future, call in futures.items():
                try:
                    error = error_by(future, deadline)
                except TimeoutError:
                    error = timeout_error(timeout)
                    if is_async(call.func):
                        _leave_a_blocked_loop()
                except CancelledError:
                    error = RuntimeError("it was cancelled")
                yield (future.result() if error is None else None), error
        finally:
            for future in futures:
                future.cancel()
