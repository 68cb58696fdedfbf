"""Runs users' functions, sync or async, beside the caller."""

import asyncio
import functools
import inspect
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from itertools import islice
from typing import Any

_AT_ONCE = 64


def is_async(function: Any) -> bool:
    function = inspect.unwrap(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for the life of a process, since clients that a function keeps are tied to their loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _guarded(call: Callable[[], Any]) -> Any:
    try:
        return await call()
    except SystemExit as error:  # It would stop the loop.
        raise RuntimeError(f"it called exit({error.code!r})") from None


def _start(call: functools.partial) -> Future:
    if is_async(call.func):
        return asyncio.run_coroutine_threadsafe(_guarded(call), _loop(os.getpid()))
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


def run_together(
    calls: Iterable[functools.partial], timeout: float | None
) -> Generator[tuple[Any, BaseException | None], None, None]:
    """Each call's result or exception, in order. A late coroutine is cancelled, and a late thread left."""
    calls = iter(calls)
    while futures := [_start(call) for call in islice(calls, _AT_ONCE)]:
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            for future in futures:
                try:
                    error = future.exception(
                        None if deadline is None else max(0, deadline - time.monotonic())
                    )
                except TimeoutError:
                    error = TimeoutError(f"no result within the timeout of {timeout:g} s")
                yield (future.result() if error is None else None), error
        finally:
            for future in futures:
                future.cancel()
