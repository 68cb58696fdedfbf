"""Decides how many processes score at once, from what the calls so far have cost.

A process takes a second to start and tens of megabytes to keep, so quick rewards keep to one. The number
doubles while two things hold. The calls that wait would keep every process busy for a while. And calls spend
their time computing: one that waits for a service does not, and neither does one that has to share its core
with the learner, with other workers' scorers or with another job. So those together stop near the machine's
number of cores, without knowing of each other.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_BACKLOG_SECONDS = 1.0
_SAMPLE_SECONDS = 0.5
_COMPUTING = 0.8


class Widening:
    """Keeps the `width`, which begins at `count`, and never falls or passes `limit`."""

    def __init__(self, count: int, is_fixed: bool) -> None:
        self.width, self.limit = count, count if is_fixed else max(count, free_cores())
        self._warm: set[object] = set()
        self._calls, self._seconds, self._cpu_seconds = 0, 0.0, 0.0

    def note(self, process: object, seconds: float, cpu_seconds: float, waiting: int) -> None:
        """Take in a call that has ended, while so many others wait."""
        if process not in self._warm or len(self._warm) < self.width:
            # A first call may import a library, and a process that is starting slows the others.
            return self._warm.add(process)
        self._calls += 1
        self._seconds += seconds
        self._cpu_seconds += cpu_seconds
        if self._seconds < _SAMPLE_SECONDS * self.width:
            return
        backlog = waiting * self._seconds / self._calls / self.width
        if backlog >= _BACKLOG_SECONDS and self._cpu_seconds >= _COMPUTING * self._seconds:
            self.width = min(2 * self.width, self.limit)
        self._calls, self._seconds, self._cpu_seconds = 0, 0.0, 0.0


def free_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, less one for each of torchrun's other ranks on this machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min([cores, *(math.ceil(quota) for quota in _quotas(root))])
    return max(1, cores - int(os.environ.get("LOCAL_WORLD_SIZE", 1)) + 1)


def _quotas(root: Path) -> Iterator[float]:
    """The limits in cores that a container sets, on this process's control group or on one above it."""
    groups = [Path()]
    with suppress(OSError):
        lines = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
        groups += [
            Path(path.lstrip("/")) for _, names, path in lines if not names or "cpu" in names.split(",")
        ]
    for group in {one for own in groups for one in (own, *own.parents)}:
        # Each of the two versions of control groups has its own files.
        for folder, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with suppress(OSError, ValueError):  # Without a limit, the quota is "max" or -1.
                texts = [(root / "sys/fs/cgroup" / folder / group / file).read_text() for file in files]
                quota, period = map(int, " ".join(texts).split())
                if quota > 0:
                    yield quota / period
