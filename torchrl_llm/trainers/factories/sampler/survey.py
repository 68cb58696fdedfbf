"""Finds out what the plan of GPUs is made from: this machine's GPUs, and the sizes of the model."""

import os
import sys
import warnings
from typing import Any

import torch

from ....modules.model.unwrapping import compute_dtype
from ...config.schema import Config
from ...distributed import rank_count
from ..expected_memory import empty_model, expected_memory, footprint_of, teacher_bytes
from .gpu_plan import GpuPlan, plan_gpus
from .placement import has_engine
from .resources import Machine, Needs


def gpu_plan(config: Config, ranks: int | None = None, model: Any = None, trains: bool = True) -> GpuPlan:
    """The plan for this machine. It reads no weights, and puts nothing on a GPU.

    Args:
        ranks: of a dry run, on one machine. By default, torchrun's.
        model: one that is not the config's, such as a script's own.
        trains: False if the model only samples.
    """
    machine = this_machine(config, ranks)
    needs = Needs(0, 0, 0, 0, 0)
    if machine.memory or config.ray.gpus:
        # A script may bring a model of its own. If the config's is at fault, loading it will say so.
        try:
            needs = needs_of(config, machine.ranks, model, trains)
        except Exception as error:
            if has_engine(config) and "gpu_memory_utilization" not in config.vllm.options:
                warnings.warn(
                    f"the model's size is not known ({error}), so vLLM's share of a GPU leaves no room for "
                    "it: set vllm.options.gpu_memory_utilization",
                    stacklevel=2,
                )
    return plan_gpus(config, machine, needs)


def this_machine(config: Config, ranks: int | None) -> Machine:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return Machine(
        [gpu.total_memory for gpu in gpus],
        ranks or rank_count(),
        # A dry run's ranks may be those of several machines, or of a larger one.
        min(ranks, count) if ranks else int(os.environ.get("LOCAL_WORLD_SIZE", rank_count())),
        [f"GPU-{getattr(gpu, 'uuid', '')}" for gpu in gpus],
        is_connected or (config.ray.address or os.environ.get("RAY_ADDRESS")) not in (None, "local"),
    )


def needs_of(config: Config, ranks: int, model: Any = None, trains: bool = True) -> Needs:
    model = empty_model(config) if model is None else model
    expected, text = expected_memory(config, ranks, model), model.config.get_text_config()
    devices = {"reference model": config.model.reference_device, "teacher": config.teacher.device}
    frozen = {name: expected.parts.get(name, 0) for name in devices}
    # The plan lists a model apart if its device has another name than the learner's, even on the same GPU.
    apart = sum(frozen[name] for name, device in devices.items() if device not in (None, config.model.device))
    weights = expected.parts["weights"] + trains * (sum(frozen.values()) - apart)
    optimizer = trains * expected.parts["optimiser state"]
    # vLLM gets 4-bit weights expanded.
    shapes = [getattr(getattr(one, "quant_state", None), "shape", one.shape) for one in model.parameters()]
    heads = getattr(text, "num_attention_heads", None)
    counts = heads, getattr(text, "num_key_value_heads", None) or heads
    heads, key_heads = (count if isinstance(count, int) else None for count in counts)
    return Needs(
        weights,
        optimizer,
        trains * (expected.total - apart - weights - optimizer),
        footprint_of(config, model).weights,
        compute_dtype(model).itemsize * sum(shape.numel() for shape in shapes),
        heads,
        key_heads,
        teacher=teacher_bytes(config) if trains and config.teacher.device else 0,
    )
