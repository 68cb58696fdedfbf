"""Joins a Ray cluster, or starts one that stays on this machine."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from .._extras import require_extra
from .._lifeline import child_environment, end_with_this_process, is_of_torchrun, scratch_folder

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_MOST_STORE_BYTES = 8 << 30


def import_ray() -> Any:
    require_extra("ray", "collecting with Ray")
    import ray

    return ray


def start_ray(address: str | None = None, **options: Any) -> bool:
    """Connect to Ray, and return False if this process already was.

    Call it before you make TorchRL's `RayReplayBuffer`, which would start Ray with its own defaults.

    Args:
        address: of a running cluster, or `"auto"`. By default it is `RAY_ADDRESS`. Without either, a local
            cluster starts. It listens on loopback only, reports nothing, and ends with this process.
        **options: of `ray.init`, such as `num_cpus` and `object_store_memory`.
    """
    ray = import_ray()
    if ray.is_initialized():
        return False
    address = address or os.environ.get("RAY_ADDRESS")
    if address not in (None, "local"):
        ray.init(address=address, **options)
        return True

    # Ray looks for this file in the home folder, and without it asks cloud metadata addresses who it is.
    home, _ = scratch_folder(ray, None)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    kept = {"XDG_CACHE_HOME": str(cache), "HF_HOME": os.environ.get("HF_HOME", str(cache / "huggingface"))}
    if sys.platform == "linux":
        options.setdefault(
            "object_store_memory", min(_MOST_STORE_BYTES, shutil.disk_usage("/dev/shm").free // 2)
        )
    # TorchRL imports Ray, which has by then read this from the environment.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    import psutil

    earlier = set(psutil.Process().children(recursive=True))
    with _environment({**child_environment(), **kept, **_QUIET, "HOME": str(home)}):
        ray.init(address="local", include_dashboard=False, **{"logging_level": "WARNING", **options})
    # Ray's agent outlives a driver that is killed.
    for process in set(psutil.Process().children(recursive=True)) - earlier:
        end_with_this_process(process.pid)
    return True


class Lease:
    """A connection that collectors made ends with the last of them. One that the user made stays."""

    _holders: ClassVar[set["Lease"]] = set()

    def __init__(self, address: str | None, **options: Any) -> None:
        self.is_new = start_ray(address, **options)
        if self.is_new:
            self._holders.clear()
        if self.is_new or self._holders:
            self._holders.add(self)

    def release(self) -> None:
        if self in self._holders:
            self._holders.remove(self)
            if not self._holders:
                import_ray().shutdown()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Ray's processes inherit it. Only the switches that Ray reads again later stay."""
    before = dict(os.environ)
    for name in filter(is_of_torchrun, before):
        del os.environ[name]
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before | _QUIET)
