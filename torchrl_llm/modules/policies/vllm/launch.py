"""Starts and stops `vllm serve`."""

import contextlib
import json
import math
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....utils.processes import child_environment, end_group, start_group
from .client import Call, Client, ServerError
from .engine import SHARE_BESIDE_LEARNER, SHARE_OF_OWN_GPU, local_environment

_GRACE_SECONDS = 15
_LOG_TAIL = 1500


def free_port(host: str) -> int:
    with socket.socket() as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]


def _flags(arguments: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", json.dumps(value) if isinstance(value, dict | list) else str(value)]
    return flags


def gpu_arguments(
    gpus: Sequence[str], count: int, learner: str | None, options: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """How each of `count` servers spreads over its GPUs, and its share of their memory. `options` win.

    Args:
        gpus: each server's, such as `"2,3"`. Without any, all servers are beside the learner.
        learner: the GPU that the model is on, named in the same way.
    """
    if not gpus:
        return [{"gpu_memory_utilization": SHARE_BESIDE_LEARNER / count, **options} for _ in range(count)]
    lists, found = [[name.strip() for name in entry.split(",")] for entry in gpus], []
    others = math.prod(int(options.get(f"{kind}_parallel_size", 1)) for kind in ("pipeline", "data"))
    for own in lists:
        size = int(options.get("tensor_parallel_size", max(1, len(own) // others)))
        if size * others > len(own):
            raise ValueError(
                f"a server's parallel sizes need {size * others} GPUs, but its entry in gpus has {len(own)}"
            )
        share = min(
            (SHARE_BESIDE_LEARNER if name == learner else SHARE_OF_OWN_GPU)
            / sum(name in one for one in lists)
            for name in own
        )
        found.append({"tensor_parallel_size": size, "gpu_memory_utilization": share, **options})
    return found


class ServerProcess:
    """One `vllm serve` process, with the routes for weight updates enabled. Call `stop()` to end it."""

    def __init__(
        self, model: Path, arguments: Mapping[str, Any], host: str, gpus: str | None, log: Path
    ) -> None:
        port = free_port(host)
        self.url = f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}"
        environment = {**child_environment(), **local_environment(), "VLLM_SERVER_DEV_MODE": "1"}
        environment.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)  # An engine in this process sets it.
        if arguments.get("enable_lora"):
            environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if arguments.get("weight_transfer_config") == {"backend": "ipc"}:
            environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # The handles are pickled.
        if gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpus
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += _flags({**arguments, "host": host, "port": port})
        self._log = log
        with log.open("wb") as output:
            self._process = start_group(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
            )
        self.stop = weakref.finalize(self, _stop, self._process)

    def wait_until_ready(self, deadline: float) -> None:
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ServerError):
                Client(timeout=5, retries=0, at_once=1).send([Call(self.url, "/health")])
                return
            time.sleep(0.5)
        raise ServerError(self.url, f"did not become ready within start_timeout. {self.state()}")

    def state(self) -> str:
        """For an error message: whether the process is running, and the end of its log."""
        code = self._process.poll()
        running = "It is still running" if code is None else f"It has ended, with the exit code {code}"
        return f"{running}. Its log ends: {self._log.read_text(errors='replace')[-_LOG_TAIL:]}"


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    end_group(process)
