"""Refuses GPUs that cannot work together: those of one vLLM engine, and the two ends of a weight transfer."""

import math

from ...config.schema import Config
from .resources import Needs

_PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")

Gpus = list[str]


def other_parallelism(config: Config) -> int:
    """How many GPUs a server takes for each of its tensor-parallel ranks."""
    return math.prod(config.vllm.options.get(name, 1) for name in _PARALLEL[1:])


def check_local_engine(config: Config) -> None:
    for name in (name for name in _PARALLEL if config.vllm.options.get(name, 1) > 1):
        raise ValueError(
            f"vllm.options.{name} needs vllm.servers: an engine in the run's own process reads the weights "
            "from its memory, and so has one GPU"
        )


def check_servers(config: Config, needs: Needs, servers: list[Gpus], sender: str | None) -> None:
    """`sender` is the GPU from which they get their weights: the learner's first, or their worker's."""
    options, transfer, others = config.vllm.options, config.vllm.transfer, other_parallelism(config)
    source = f"the {'learner' if config.mode == 'sync' else 'worker'}'s GPU, which is {sender or 'none'}"
    for gpus in servers:
        split = options.get("tensor_parallel_size", len(servers[0]) // others if others > 1 else len(gpus))
        if split * others != len(gpus):
            sizes = [f"vllm.options.{name}={options[name]}" for name in _PARALLEL if name in options]
            raise ValueError(f"a server on {len(gpus)} GPUs does not go with {' and '.join(sizes)}")
        if not needs.splits_over(split):
            counts = [str(count) for count in range(1, 17) if needs.splits_over(count)]
            raise ValueError(
                f"vLLM cannot split the model's {needs.heads} attention heads and {needs.key_heads} key "
                f"heads over {split} GPUs: in vllm.gpus, workers.gpus or vllm.options.tensor_parallel_size, "
                f"give a server one of {', '.join(counts)}"
            )
        if transfer == "nccl" and sender in gpus:
            raise ValueError(f"vllm.transfer=nccl needs servers apart from {source}: use ipc or files")
        if transfer == "ipc" and gpus != [sender]:
            raise ValueError(f"vllm.transfer=ipc needs each server on just {source}: use nccl or files")


def check_workers(config: Config, workers: list[Gpus], sender: str | None) -> None:
    """`sender` is the learner's first GPU. A worker receives on the first of its own."""
    if config.workers.transfer != "nccl":
        return
    if sender is None:
        raise ValueError("workers.transfer=nccl needs a learner on a CUDA GPU: use shared")
    if any(gpus[0] == sender for gpus in workers):
        raise ValueError(
            f"workers.transfer=nccl needs workers apart from the learner's GPU {sender}, since NCCL cannot "
            "join a GPU to itself: use shared, or see workers.gpus"
        )
