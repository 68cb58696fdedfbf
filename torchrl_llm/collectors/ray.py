"""The async collector on Ray, for workers that run on other machines.

Scheduling and the staleness bound are `AsyncLLMCollector`'s. Only the transport differs: workers are Ray
actors, and weights go through Ray's object store. The rest of this module starts a private local cluster when
there is none to connect to.
"""

import math
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from torchrl.envs import EnvBase

from ..modules.buckets import size_of
from ..modules.model.weights import streamed
from ..utils.checks import check_count, require_extra
from ..utils.memory import free_memory
from ..utils.processes import (
    child_environment,
    end_with_this_process,
    is_of_torchrun,
    scratch_folder,
    setting_variables,
    visible_gpus,
)
from .asynchronous import AsyncLLMCollector
from .samplers import Policy
from .workers.hosts import OF_PROCESSES, Host
from .workers.messages import Setup

# Turn off Ray's usage reports, and keep a local cluster on loopback.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# The store has this much for rows and other small things, and no more if it has to be on the disk.
_PLAIN_STORE_BYTES = 8 << 30
_LEAST_STORE_BYTES = 256 << 20
# The newest version, one that a slow worker still reads, and the one that is being written.
_STORED_VERSIONS = 3


class RayLLMCollector(AsyncLLMCollector):
    """An `AsyncLLMCollector` whose workers are Ray actors. It yields the same batches.

    Each version of the weights is put in Ray's object store once, for all actors, unless `transfer` says
    otherwise. The collector uses the cluster that this process is connected to. If there is none, it calls
    `start_ray`, with a store that has room for the model, and the last such collector to shut down
    disconnects again.

    Args:
        env, policy: as in `AsyncLLMCollector`.
        num_workers: the number of actors.
        address: see `start_ray`.
        remote_config: each actor's Ray options, such as `num_cpus` (by default 1), `num_gpus` and
            `resources`.
        cluster_gpus: the GPUs, as this process numbers them, of a local cluster that this collector starts.
            By default it has all.
        **options: those of `AsyncLLMCollector`, except `threads`, `gpus` and `weights_dir`. Its
            `replay_buffer` may be TorchRL's `RayReplayBuffer`.

    Example:
        >>> from torchrl_llm import LLMEnv, RayLLMCollector, TransformersPolicy
        >>> env = LLMEnv(["1 + 1?", "2 + 2?"], tokenizer, group_size=4)
        >>> policy = TransformersPolicy(model, tokenizer, max_new_tokens=4)
        >>> collector = RayLLMCollector(env, policy, num_workers=2, max_staleness=1)  # doctest: +SKIP
        >>> len(collector.next())  # doctest: +SKIP
        4
        >>> collector.shutdown()  # doctest: +SKIP
    """

    def __init__(
        self,
        env: EnvBase | Callable[[], EnvBase],
        policy: Policy | None = None,
        *,
        num_workers: int = 1,
        address: str | None = None,
        remote_config: Mapping[str, Any] | None = None,
        cluster_gpus: Sequence[str] = (),
        **options: Any,
    ) -> None:
        if foreign := options.keys() & OF_PROCESSES:
            raise TypeError(
                f"{min(foreign)} has no effect on Ray: give an actor's resources in remote_config"
            )
        check_count("num_workers", num_workers)
        self._ray, self._address = import_ray(), address or os.environ.get("RAY_ADDRESS")
        self._resources = {"num_cpus": 1, **(remote_config or {})}
        self._workers_are_local = self._address in (None, "local")
        if cluster_gpus and not self._workers_are_local:
            raise ValueError("cluster_gpus has no effect on a Ray cluster that is running already")
        # A script may have started Ray after the GPUs were assigned.
        if cluster_gpus and self._ray.is_initialized():
            warnings.warn(
                "Ray is running already, so its actors may get GPUs beyond cluster_gpus", stacklevel=2
            )
        self._cluster_gpus = visible_gpus(",".join(map(str, cluster_gpus))) if cluster_gpus else None
        self._stores_weights = options.get("transfer", "shared") == "shared"
        threads = max(1, int(self._resources["num_cpus"]))
        super().__init__(env, policy, num_workers=num_workers, threads=threads, **options)

    def _make_host(
        self, setup: Setup, gpus: list[str], weights_dir: str | Path | None, timeout: float
    ) -> Host:
        from .workers.actors import Actors

        needed = {"CPU": self._resources["num_cpus"], "GPU": self._resources.get("num_gpus", 0)}
        needed = {name: each * self.num_workers for name, each in needed.items()}
        # Ray's CPUs are only a count, so more workers than cores can share a laptop.
        local: dict[str, Any] = {"num_cpus": max(os.cpu_count() or 1, math.ceil(needed["CPU"]))}
        if self._workers_are_local and not self._ray.is_initialized():
            stored = self._stores_weights and self._weights is not None
            version = size_of(streamed(self._weights).entries) if stored else 0
            local |= _store_size(len(setup.env) + len(setup.make_policy) + _STORED_VERSIONS * version)
        visible = {}
        if self._cluster_gpus is not None:
            local["num_gpus"] = len(self._cluster_gpus.split(","))
            visible["CUDA_VISIBLE_DEVICES"] = self._cluster_gpus
        with setting_variables(visible):
            lease = Lease(self._address, **(local if self._workers_are_local else {}))
        for name, amount in needed.items():
            if amount > (present := self._ray.cluster_resources().get(name, 0)):
                problem = f"the workers need {amount:g} {name}s, but the Ray cluster has {present:g}"
                if lease.is_new and self._workers_are_local:
                    lease.release()
                    raise ValueError(problem)
                warnings.warn(f"{problem}: some will not start unless it grows", stacklevel=2)
        return Actors(setup, self._resources, lease.release, timeout)


def start_ray(address: str | None = None, **options: Any) -> bool:
    """Connect to a Ray cluster, or start a local one.

    Call it before you make TorchRL's `RayReplayBuffer`, which would start Ray with Ray's own defaults.

    Args:
        address: that of a running cluster, or `"auto"`. By default it is `RAY_ADDRESS`. Without either, a
            local cluster starts, which listens on loopback only, sends no usage reports, and ends with this
            process.
        **options: for `ray.init`, such as `num_cpus` and `object_store_memory`.

    Returns:
        False if this process was connected already, in which case nothing is done.

    Example:
        >>> from torchrl_llm import start_ray
        >>> start_ray(num_cpus=4), start_ray()  # doctest: +SKIP
        (True, False)
    """
    ray = import_ray()
    if ray.is_initialized():
        return False
    address = address or os.environ.get("RAY_ADDRESS")
    if address not in (None, "local"):
        ray.init(address=address, **options)
        return True

    # Without this file in its home folder, Ray queries cloud metadata services to identify the machine.
    home, _ = scratch_folder(ray, None)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    kept = {"XDG_CACHE_HOME": str(cache), "HF_HOME": os.environ.get("HF_HOME", str(cache / "huggingface"))}
    options = _store_size(0) | options
    # TorchRL has imported Ray already, so setting this through the environment would come too late.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    import psutil

    earlier = set(psutil.Process().children(recursive=True))
    with _environment({**child_environment(), **kept, **_QUIET, "HOME": str(home)}):
        ray.init(address="local", include_dashboard=False, **{"logging_level": "WARNING", **options})
    # Ray's agent outlives a driver that is killed.
    for process in set(psutil.Process().children(recursive=True)) - earlier:
        end_with_this_process(process.pid)
    return True


def _store_size(large_bytes: int) -> dict[str, int]:
    """The option for a local store that also holds so many bytes. Only the pages in use take memory.

    What the store has no room for, Ray moves to the disk.
    """
    if sys.platform != "linux":  # On macOS, Ray refuses a store of over 2 GB.
        return {}
    size = min(_PLAIN_STORE_BYTES + large_bytes, max(_LEAST_STORE_BYTES, free_memory() // 2))
    room = int(shutil.disk_usage("/dev/shm").free * 0.9)
    # Ray puts a store that /dev/shm cannot hold into its temporary folder.
    return {"object_store_memory": min(size, room if room >= _LEAST_STORE_BYTES else _PLAIN_STORE_BYTES)}


def import_ray() -> Any:
    require_extra("ray", "collecting with Ray")
    import ray

    return ray


class Lease:
    """A collector's hold on the connection to Ray.

    A connection that a collector opened is closed when the last hold is released. One that the user opened is
    never closed.
    """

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
    """Set variables for the processes that Ray starts within this context. Only `_QUIET` stays afterwards."""
    of_torchrun = {name: os.environ.pop(name) for name in list(os.environ) if is_of_torchrun(name)}
    try:
        with setting_variables(variables):
            yield
    finally:
        os.environ.update(of_torchrun | _QUIET)
