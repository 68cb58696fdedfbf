"""Where workers run, and how weights reach them.

A `Host` starts workers and publishes weights for them, and a `Link` is the connection to one worker.
`Processes` is the host for one machine. It stores each version of the weights once, in memory that it shares
with the workers. The host for Ray is in `actors`.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Protocol

from ...modules.model.weights import StreamedWeights
from ...utils.processes import child_environment, end_group, kill_group, scratch_folder, start_group
from ..transfer.parcel import Parcel
from ..transfer.shared import SharedParcel, SharedWeights
from .messages import Setup, Stop
from .pulse import watch

OF_PROCESSES = ("threads", "gpus", "weights_dir")
"""The collector's options that only local processes have."""

_GRACE_SECONDS = 5


class WorkerLost(Exception):
    """Raised when a worker has died, or can no longer be reached."""


class Link(Protocol):
    """The learner's connection to one worker."""

    is_closed: bool

    def send(self, order: object) -> None:
        """Send a message without waiting for a reply. One to a lost worker is dropped."""

    def receive(self) -> Any:
        """Wait for the worker's next message, or raise `WorkerLost` if it has died or gone silent."""

    def abandon(self, cause: str) -> None:
        """Kill the worker at once. `receive` then raises with this cause, unless it had ended before."""

    def close(self) -> None: ...


class Host(Protocol):
    """Starts workers, and makes weights available to them."""

    @property
    def address(self) -> str:
        """Where the workers can reach the learner."""

    def launch(self, index: int) -> Link: ...

    def publish(self, weights: StreamedWeights) -> Parcel:
        """Store the weights, once for all workers."""

    def discard(self, parcel: Any) -> None:
        """Release a parcel that no worker will read again."""

    def close(self) -> None: ...


class Processes:
    """The `Host` for local processes. With a `parent`, weights go through a file in a folder there."""

    address = "127.0.0.1"

    def __init__(
        self, setup: Setup, gpus: Sequence[str], threads: int, parent: str | Path | None, timeout: float
    ) -> None:
        self._gpus, self._threads, self._timeout = gpus, threads, timeout
        self._folder, self._remove = scratch_folder(self, parent)
        self._weights = SharedWeights(self._folder, in_memory=parent is None)
        with (self._folder / "setup").open("wb") as file:
            pickle.dump(setup, file)

    def launch(self, index: int) -> Link:
        environment = child_environment() | {"OMP_NUM_THREADS": str(self._threads)}
        if self._gpus:
            environment["CUDA_VISIBLE_DEVICES"] = self._gpus[index]
        setup, fault_log = self._folder / "setup", self._folder / f"fault-{index}"
        return _ProcessLink(setup, fault_log, environment, self._weights.descriptors, self._timeout)

    def publish(self, weights: StreamedWeights) -> SharedParcel:
        return self._weights.publish(weights)

    def discard(self, parcel: SharedParcel) -> None:
        self._weights.discard(parcel)

    def close(self) -> None:
        self._weights.close()
        self._remove()


class _ProcessLink:
    """Starts a worker as a new interpreter, and talks to it over a pipe.

    Unlike `multiprocessing`, this needs no `__main__` guard in the user's script, and inherits no CUDA state.
    """

    def __init__(
        self, setup: Path, fault_log: Path, environment: dict[str, str], inherited: list[int], timeout: float
    ) -> None:
        self._connection, theirs = Pipe()
        self._fault_log, self.is_closed = fault_log, False
        fault_log.write_bytes(b"")
        program = [sys.executable, "-P", "-m", f"{__package__}.main"]
        pulse, their_pulse = os.pipe()
        with theirs, open(their_pulse, "wb"):
            self._process = start_group(
                [*program, str(theirs.fileno()), str(their_pulse), str(setup), str(fault_log)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), their_pulse, *inherited],
                env=environment,
            )
        self._given_up: str | None = None
        threading.Thread(target=self._end_if_silent, args=[pulse, timeout], daemon=True).start()

    def _end_if_silent(self, pulse: int, timeout: float) -> None:
        """Ending the process also ends every wait on it, even in the middle of a message."""
        with open(pulse, "rb"):
            silence = watch(pulse, self._process.pid, timeout, lambda: self._process.returncode is not None)
        if silence is not None:
            self.abandon(silence)

    def abandon(self, cause: str) -> None:
        if self._process.poll() is None:
            self._given_up = self._given_up or cause
            kill_group(self._process)

    def send(self, order: object) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(order)

    def receive(self) -> Any:
        with contextlib.suppress(EOFError, OSError):
            # A process that the worker forked could keep the pipe open.
            while not self._connection.poll(1):
                if self._process.poll() is not None:
                    raise EOFError
            return self._connection.recv()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        raise WorkerLost(self._given_up or self._cause())

    def _cause(self) -> str:
        code = self._process.returncode
        ending = f"was ended by {signal.strsignal(-code)!r}" if code and code < 0 else f"exited with {code}"
        hint = ", which is also how the system frees memory" if code == -signal.SIGKILL else ""
        stacks = self._fault_log.read_text(errors="replace") if self._fault_log.exists() else ""
        trace = f"\nTraceback (most recent call first):\n{stacks}" if stacks else ""
        return f"its process {ending}{hint}{trace}"

    def close(self) -> None:
        self.is_closed = True
        self.send(Stop())
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        end_group(self._process)
