"""Defers Ctrl-C and SIGTERM until the run is in a state that can be saved.

An exception between an optimiser step and the bookkeeping after it would leave weights that belong to no
step. So the loop holds signals during such work, and they are raised when it releases them: Ctrl-C as
`KeyboardInterrupt`, and SIGTERM as `SystemExit`. A terminal that closes, with SIGHUP, counts as SIGTERM.
"""

import os
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interruptions:
    """A context manager that handles those signals. Outside the main thread, it installs no handlers.

    A signal is raised at once, unless it arrives between `hold` and `release`. A second Ctrl-C is always
    raised at once.

    Attributes:
        is_aborted: there was a second Ctrl-C, so the run is to exit without saving.

    Example:
        >>> import signal
        >>> from torchrl_llm.trainers.interrupts import Interruptions
        >>> try:
        ...     with Interruptions() as interruptions, interruptions.held():
        ...         signal.raise_signal(signal.SIGINT)
        ...         print("the step finishes")
        ... except KeyboardInterrupt:
        ...     print("and then the run stops")
        the step finishes
        and then the run stops
    """

    def __init__(self) -> None:
        self.is_aborted = self._is_held = False
        self._received: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Interruptions":
        if threading.current_thread() is threading.main_thread():
            # A hang-up stays ignored under nohup, and a script may have a use of its own for one.
            is_taken = signal.getsignal(signal.SIGHUP) != signal.SIG_DFL
            numbers = [number for number in SIGNALS if not (is_taken and number == signal.SIGHUP)]
            self._handlers = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: object) -> None:
        if self._received == number == signal.SIGINT:
            self.is_aborted = True
            raise KeyboardInterrupt
        if number == signal.SIGHUP:
            _drop_output()
            number = signal.SIGTERM
        self._received = number
        if not self._is_held:
            self.release()

    def hold(self) -> None:
        """Defer signals until `release`."""
        self._is_held = True

    def release(self) -> None:
        """Stop deferring signals, and raise the exception for one that has arrived."""
        self._is_held = False
        # Raised at every release, since a bare `except` in a user's code may have swallowed it before.
        if self._received is not None:
            raise KeyboardInterrupt if self._received == signal.SIGINT else SystemExit(128 + self._received)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Defer signals for a block. If the block raises, they stay held, so that cleanup can finish."""
        was_held, self._is_held = self._is_held, True
        yield
        if not was_held:
            self.release()


def _drop_output() -> None:
    """A write to a closed terminal, or to a pipe whose reader went with it, would stop the saving."""
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.dup2(nowhere.fileno(), descriptor)
