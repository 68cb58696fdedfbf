"""Collects in Ray actors, while the learner trains."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from .._checks import check_count
from ._episodes import Policy
from ._hosts import OF_PROCESSES, Host
from ._messages import Setup
from ._ray_start import Lease, import_ray
from .asynchronous import AsyncLLMCollector


class RayLLMCollector(AsyncLLMCollector):
    """An `AsyncLLMCollector` whose workers are Ray actors. Each version's weights are stored once for all.

    It uses the cluster that this process is connected to. Without one it calls `start_ray`, and the last such
    collector to shut down disconnects. `replay_buffer` may be TorchRL's `RayReplayBuffer`.

    Args:
        num_workers: how many actors there are.
        address: see `start_ray`.
        remote_config: each actor's options, such as `num_cpus` (1), `num_gpus` and `resources`.
        **options: those of `AsyncLLMCollector`, but for `threads`, `gpus` and `weights_dir`.
    """

    def __init__(
        self,
        env: EnvBase | Callable[[], EnvBase],
        policy: Policy | None = None,
        *,
        num_workers: int = 1,
        address: str | None = None,
        remote_config: Mapping[str, Any] | None = None,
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
        threads = max(1, int(self._resources["num_cpus"]))
        super().__init__(env, policy, num_workers=num_workers, threads=threads, **options)

    def _make_host(self, setup: Setup, gpus: list[str], weights_dir: str | Path | None) -> Host:
        from ._actors import Actors

        needed = {"CPU": self._resources["num_cpus"], "GPU": self._resources.get("num_gpus", 0)}
        needed = {name: each * self.num_workers for name, each in needed.items()}
        # Ray's CPUs are only a count, so more workers than cores can share a laptop.
        local = {"num_cpus": max(os.cpu_count() or 1, math.ceil(needed["CPU"]))}
        lease = Lease(self._address, **(local if self._workers_are_local else {}))
        for name, amount in needed.items():
            if amount > (present := self._ray.cluster_resources().get(name, 0)):
                problem = f"the workers need {amount:g} {name}s, but the Ray cluster has {present:g}"
                if lease.is_new and self._workers_are_local:
                    lease.release()
                    raise ValueError(problem)
                warnings.warn(f"{problem}: some will not start unless it grows", stacklevel=2)
        return Actors(setup, self._resources, lease.release)
