"""Workers as processes on this machine, which read their weights from files."""

import contextlib
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from .._lifeline import child_environment, end_group, scratch_folder, start_group
from ..modules._weights import StreamedWeights
from ._hosts import Link, WorkerLost
from ._messages import Setup, Stop
from ._weight_files import WeightFile, WeightFiles

_GRACE_SECONDS = 5


class Processes:
    def __init__(self, setup: Setup, gpus: Sequence[str], threads: int, parent: str | Path | None) -> None:
        self._gpus, self._threads = gpus, threads
        self._folder, self._remove = scratch_folder(self, parent)
        self._weights = WeightFiles(self._folder)
        with (self._folder / "setup").open("wb") as file:
            pickle.dump(setup, file)

    def launch(self, index: int) -> Link:
        environment = child_environment() | {"OMP_NUM_THREADS": str(self._threads)}
        if self._gpus:
            environment["CUDA_VISIBLE_DEVICES"] = self._gpus[index]
        return _ProcessLink(self._folder / "setup", self._folder / f"fault-{index}", environment)

    def publish(self, weights: StreamedWeights) -> WeightFile:
        return self._weights.publish(weights)

    def discard(self, parcel: WeightFile) -> None:
        self._weights.discard(parcel)

    def close(self) -> None:
        self._remove()


class _ProcessLink:
    """A fresh interpreter needs no `__main__` guard in the user's script, and inherits no CUDA state."""

    def __init__(self, setup: Path, fault_log: Path, environment: dict[str, str]) -> None:
        self._connection, theirs = Pipe()
        self._fault_log = fault_log
        fault_log.write_bytes(b"")
        program = [sys.executable, "-P", "-m", f"{__package__}._worker_main"]
        with theirs:
            self._process = start_group(
                [*program, str(theirs.fileno()), str(setup), str(fault_log)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
            )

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
        raise WorkerLost(self._cause())

    def _cause(self) -> str:
        code = self._process.returncode
        ending = f"was ended by {signal.strsignal(-code)!r}" if code and code < 0 else f"exited with {code}"
        hint = ", which is also how the system frees memory" if code == -signal.SIGKILL else ""
        stacks = self._fault_log.read_text(errors="replace") if self._fault_log.exists() else ""
        trace = f"\nTraceback (most recent call first):\n{stacks}" if stacks else ""
        return f"its process {ending}{hint}{trace}"

    def close(self) -> None:
        self.send(Stop())
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        end_group(self._process)
