"""Starts child processes and temporary folders that do not outlive this process, even if it is killed.

Cleanup handlers don't run after SIGKILL, and an orphaned worker or vLLM server would keep its GPU. So this
file also runs as a small watcher process, which is told over a pipe what there is to clean up. The pipe
closes when this process ends, however it ends, and the watcher then kills and removes all that is still
listed. Since it runs as a script, this module must import only the standard library.
"""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

# A child that saw these would take itself for one of torchrun's ranks.
_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_KILL_SECONDS = 30
_lock = threading.RLock()

Name = int | tuple[int, str] | str
"""What the watcher cleans up: a process group, a process with its start time, or a folder."""


def is_of_torchrun(name: str) -> bool:
    """Whether this environment variable is one that `torchrun` sets."""
    return name in _TORCHRUN_VARIABLES or name.startswith("TORCHELASTIC_")


@contextlib.contextmanager
def setting_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables within this context. Others that are set meanwhile stay."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def child_environment() -> dict[str, str]:
    """The environment for a Python child: this process's import path, and none of `torchrun`'s variables."""
    inherited = {name: value for name, value in os.environ.items() if not is_of_torchrun(name)}
    return inherited | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}


def visible_gpus(entry: str) -> str:
    """A child's `CUDA_VISIBLE_DEVICES`, from a list such as `"2,3"` of the GPUs that this process sees."""
    if (inherited := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return entry
    own = [name.strip() for name in inherited.split(",") if name.strip()]
    names = [name.strip() for name in entry.split(",")]
    for name in names:
        if name.isdigit() and int(name) >= len(own):
            raise ValueError(
                f"there is no GPU {name}: CUDA_VISIBLE_DEVICES={inherited} leaves {len(own)}, from 0"
            )
    return ",".join(own[int(name)] if name.isdigit() else name for name in names)


def start_group(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a child in its own process group, which Ctrl-C does not reach and which can be killed whole."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    _tell_watcher(process.pid, listed=True)
    return process


def kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Windows has no process groups.
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def end_group(process: subprocess.Popen[bytes]) -> None:
    """Kill a child's process group, wait for the child, and take it off the watcher's list."""
    kill_group(process)
    _tell_watcher(process.pid, listed=False)
    try:
        process.wait(_KILL_SECONDS)
    except subprocess.TimeoutExpired:  # It is stuck in a driver or a file system.
        warnings.warn(
            f"process {process.pid} was killed {_KILL_SECONDS} s ago, and has not ended", stacklevel=2
        )
        return
    with contextlib.suppress(OSError), process:
        pass


def end_with_this_process(process: int) -> None:
    """Have the watcher kill a single process, such as one that another library started.

    The process is known by its start time too, since ids are reused.
    """
    if (started := _start_time(process)) is not None:
        _tell_watcher((process, started), listed=True)


def _status(process: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the name. Empty where there is no such process, or no /proc."""
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def _start_time(process: int) -> str | None:
    return fields[19].decode() if (fields := _status(process)) else None


def cpu_ticks(process: int) -> int:
    """The CPU time that a process has used, in the kernel's ticks. It is 0 where that cannot be read."""
    return sum(map(int, _status(process)[11:13]))


def scratch_folder(owner: object, parent: str | Path | None) -> tuple[Path, Callable[[], None]]:
    """Make a temporary folder, and return it with a function that removes it.

    It is also removed when `owner` is garbage-collected, or when this process ends.
    """
    if parent is not None:
        Path(parent).mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix="torchrl-llm-", dir=parent)).absolute()
    _tell_watcher(str(path), listed=True)
    return path, weakref.finalize(owner, _remove, str(path))


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    _tell_watcher(folder, listed=False)


@functools.cache
def _pipe_to_watcher(process: int) -> int:
    """Start the watcher, once for each process id, so that a forked child gets its own."""
    theirs, ours = os.pipe()
    command, nowhere = [sys.executable, "-I", "-S", __file__], subprocess.DEVNULL
    watcher = subprocess.Popen(command, stdin=theirs, stdout=nowhere, stderr=nowhere, start_new_session=True)
    watcher.returncode = 0  # It outlives this process, so nothing is to wait for it.
    os.close(theirs)
    return ours


def _tell_watcher(name: Name, listed: bool) -> None:
    with _lock, contextlib.suppress(BrokenPipeError):
        os.write(_pipe_to_watcher(os.getpid()), json.dumps([name, listed]).encode() + b"\n")


def _watch() -> None:
    """The watcher's program: keep the list until the pipe closes, then kill processes and remove folders."""
    # A job scheduler signals every process of a job, and the watcher has to outlive the others.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    names: set[Name] = set()
    for name, listed in map(json.loads, sys.stdin):
        (names.add if listed else names.discard)(tuple(name) if isinstance(name, list) else name)
    for name in sorted(names, key=lambda name: isinstance(name, str)):
        with contextlib.suppress(AttributeError, OSError):
            if isinstance(name, str):
                shutil.rmtree(name, ignore_errors=True)
            elif isinstance(name, int):
                os.killpg(name, signal.SIGKILL)
            elif _start_time(name[0]) == name[1]:
                os.kill(name[0], signal.SIGKILL)


if __name__ == "__main__":
    _watch()
