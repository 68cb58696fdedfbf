"""Shards a model over ranks with FSDP2, such that the number of ranks does not change the gradient.

Two things differ from FSDP's usual use. Gradients are summed over ranks and not averaged, because the loss
normalises by counts over the whole batch. And ranks may have different numbers of micro-batches, so those
with fewer make dummy passes (lockstep.py).

A layer's matrices are gathered while it runs, and in bf16 under mixed precision. Its few other weights, such
as norms, are gathered as they are, with the embeddings and the head. So every product sees the same numbers
as it does under autocast on a whole model, which is how the sampler runs.
"""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import distributed, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from .capabilities import find_capabilities
from .lockstep import count_exchanges, mesh_of
from .model.lazy import LazyTensor, computed, hold, lazy
from .model.patching import Model, expert_stacks, gathering_policy
from .model.unwrapping import inner_model, is_mixed
from .vision.parts import vision_modules

_MARK = "_torchrl_llm_ranks_add_up"
_MOST_BESIDE_MATRICES = 0.1
"""The share of a layer's weights that may stay gathered for a whole pass."""


def shard_model(model: Model, device: torch.device | str | None = None) -> Model:
    """Shard the model in place, layer by layer, over the ranks of the default process group.

    Each rank then gives `GRPOLoss.backward` its own part of a batch, of any size, and the sharded gradient is
    that of the whole batch. Make the loss and the optimiser after this call.

    Args:
        model: a causal language model from transformers, not quantised.
        device: where this rank's shard goes. By default, where the model is.

    Returns:
        The same model.

    Example:
        This makes a group of one rank. Under `torchrun`, `init_process_group()` needs no arguments.

        >>> import copy, os
        >>> from torch import distributed
        >>> from torchrl_llm import shard_model
        >>> store = f"file://{os.path.abspath('ranks')}"
        >>> distributed.init_process_group("gloo", store, rank=0, world_size=1)
        >>> sharded = shard_model(copy.deepcopy(model))
        >>> sharded.lm_head.weight.placements
        (Shard(dim=0),)
        >>> distributed.destroy_process_group()
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if not distributed.is_initialized():
        raise RuntimeError("shard_model needs a process group: call torch.distributed.init_process_group")
    if getattr(inner_model(model), "is_quantized", False):
        raise ValueError("a quantised model cannot be sharded")
    kind = torch.device(device or next(model.parameters()).device).type
    mesh = distributed.init_device_mesh(kind, (distributed.get_world_size(),))
    # Ranks have different numbers of images, so a tower is gathered once a pass, with the embeddings.
    towers = set(vision_modules(model).values())
    layers = [
        one for one in model.modules() if isinstance(one, GradientCheckpointingLayer) and one not in towers
    ]
    if any(isinstance(one, LazyTensor) for one in model.parameters()):
        _read_slices(model, mesh)
    _probe(model, layers)  # Before FSDP has the model: a probe may fail mid-pass, and FSDP would not recover.

    def shard(module: nn.Module, own: set[nn.Parameter], policy: MixedPrecisionPolicy) -> None:
        others = set(module.parameters()) - own
        # The root reshards too, or its parameters would stay gathered after a pass without gradients.
        sharded: Any = fully_shard(
            module, mesh=mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=others
        )
        # The loss's normalisers are global, so gradients are added up, not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)

    as_they_are, as_autocast = MixedPrecisionPolicy(), gathering_policy(model)
    matrices = {layer: _matrices(layer) for layer in layers}
    own = {layer: matrices[layer] or set(layer.parameters()) for layer in layers}
    # The root goes first, since FSDP does not look for its weights inside a layer that is already sharded.
    shard(model, set(model.parameters()).difference(*own.values()), as_they_are)
    for layer in reversed(layers):
        shard(layer, own.pop(layer), as_autocast if matrices.pop(layer) else as_they_are)
    _keep_own_forward_working(inner_model(model), kind)
    count_exchanges(model)
    setattr(inner_model(model), _MARK, True)
    return model


def _keep_own_forward_working(model: Any, device: str) -> None:
    """Layers that are gathered in bf16 need autocast, also when the user calls `forward` or `generate`."""
    forward = model.base_model.forward

    @functools.wraps(forward)
    def under_autocast(*args: Any, **kwargs: Any) -> Any:
        if not is_mixed(model) or torch.is_autocast_enabled(device):
            return forward(*args, **kwargs)
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            return forward(*args, **kwargs)

    model.base_model.forward = under_autocast


@torch.no_grad()
def _read_slices(model: nn.Module, mesh: Any) -> None:
    """Bring lazy weights to the device, one at a time. Of a matrix, each rank keeps only its slice.

    A matrix stays lazy, and is gathered when it is used. The other weights are small, and are kept whole
    until FSDP takes them: kernels from outside torch, as for norms and convolutions, take no lazy tensors.
    """
    from torch.distributed.tensor import Shard, distribute_tensor

    device = torch.empty(0, device=mesh.device_type).device
    read: dict[nn.Parameter, nn.Parameter] = {}  # Tied weights stay one parameter.
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old not in read:
                new = computed(old).detach().to(device)
                if new.ndim < 2 or isinstance(module, nn.Conv1d):
                    new = new.clone()  # A view would keep a file mapped, or below, the whole tensor alive.
                else:
                    own: Any = distribute_tensor(new, mesh, [Shard(0)], src_data_rank=None).clone()
                    new = lazy(new.shape, new.dtype, own.full_tensor, device)
                read[old] = nn.Parameter(new, old.requires_grad)
            module._parameters[name] = read[old]
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            module._buffers[name] = computed(buffer).to(device, copy=True)


def _probe(model: nn.Module, layers: Sequence[nn.Module]) -> None:
    """Probe the model, with each layer's lazy weights gathered as a whole before it runs.

    So all ranks make the same exchanges, whichever experts their tokens use.
    """
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda one, _: hold(one.parameters(), True)))
            stack.enter_context(
                layer.register_forward_hook(lambda one, *_: hold(one.parameters(), False), always_call=True)
            )
        find_capabilities(model)


def _matrices(layer: nn.Module) -> set[Any]:
    """The weights that autocast casts. The set is empty if the layer has large ones whose use is unknown."""
    found: set[Any] = set()
    for module in layer.modules():
        found.update(
            [module.weight] if type(module) in (nn.Linear, Conv1D) else expert_stacks(module).values()
        )
    total = sum(one.numel() for one in layer.parameters())
    return found if total - sum(one.numel() for one in found) <= _MOST_BESIDE_MATRICES * total else set()


def is_sharded(model: nn.Module) -> bool:
    return mesh_of(model) is not None


def ranks_that_add_up(model: nn.Module) -> "distributed.ProcessGroup | None":
    """The process group over which gradients are summed, if `shard_model` sharded this model."""
    return mesh_of(model).get_group() if getattr(inner_model(model), _MARK, False) else None
