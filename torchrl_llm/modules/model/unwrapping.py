"""Finds the plain transformers model under what wraps, shards, quantises or adapts it.

`torch.compile`, FSDP, activation checkpointing and PEFT each put modules of their own into a model, and
bitsandbytes packs its weights. The functions here follow the tree of modules, and give each weight the name
and the value that it has in a plain model. They never change the model, and compute one layer at a time.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .lazy import LazyTensor, computed, lazy

MIXED = "_torchrl_llm_mixed_precision"
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def inner_model(model: nn.Module) -> Any:
    """The transformers model inside any wrappers."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def is_mixed(model: nn.Module) -> bool:
    """Whether `use_mixed_precision` was called on the model."""
    return getattr(inner_model(model), MIXED, False)


def compute_dtype(model: nn.Module) -> torch.dtype:
    return torch.bfloat16 if is_mixed(model) else inner_model(model).dtype


def unsharded(tensor: Any) -> Tensor:
    """The whole tensor. For a sharded one, all ranks must call this together."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def adapter_switches(module: nn.Module) -> str:
    """For comparing states of a PEFT layer: whether its adapters are on, which of them, and how strongly."""
    return repr([vars(module).get(name) for name in ("_disable_adapters", "_active_adapter", "scaling")])


def plain_names(weights: Mapping[str, Any]) -> dict[str, Any]:
    """The same tensors, without the parts of their names that torch's wrappers add."""
    return {_WRAPPERS.sub("", name): tensor for name, tensor in weights.items()}


def base_weights(model: nn.Module) -> dict[str, Any]:
    """The weights without any adapter. A tied head is listed too, for engines that repack weights."""
    return plain_names({name: tensor for name, tensor, _ in _weights(inner_model(model), adapted=False)})


def plain_weights(
    model: nn.Module, dtype: torch.dtype, merged: bool, device: str | None = None
) -> dict[str, LazyTensor]:
    """Every weight as a lazy tensor: gathered, dequantised, in `dtype`, and with any adapter `merged` or not.

    Weights that are tied, and that no merge makes differ, are the same object.
    """
    weights: dict[str, LazyTensor] = {}
    seen: dict[tuple[int, int], LazyTensor] = {}
    for name, tensor, adapted in _weights(inner_model(model), merged):
        merge = adapted and functools.partial(_merged_weight, adapted, name.rpartition(".")[2])
        weights[name] = seen.setdefault((id(tensor), id(adapted)), _lazy_dense(tensor, dtype, device, merge))
    return plain_names(weights)


def _weights(module: Any, adapted: bool, prefix: str = "") -> Iterator[tuple[str, Tensor, Any]]:
    """Yield each saved tensor with its plain name and, if `adapted`, the PEFT layer that changes it."""
    if "modules_to_save" in module._modules:  # PEFT trains a copy of the module.
        copies = module.modules_to_save
        active = [copies[name] for name in module.active_adapters if adapted and name in copies]
        module = active[0] if active else module.original_module
    layer = module = module._modules.get("token_adapter", module)
    while "base_layer" in module._modules:  # Each adapted parameter of a stack of experts adds a level.
        module = module.base_layer
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor, layer if adapted and layer is not module else None
    for name, child in module._modules.items():
        if child is not None:
            yield from _weights(child, adapted, f"{prefix}{name}.")


def _merged_weight(layer: Any, name: str) -> Tensor:
    """PEFT merges a copy in fp32: in bf16 or in 4 bits, much of the adapter would round away."""
    from peft.tuners import lora

    over_4_bits = is_packed(layer.get_base_layer())
    level = merged = _twin(layer, lambda tensor: computed(tensor).clone())
    while "base_layer" in level._modules:
        # The merge of a LoRA layer over 4-bit weights would pack them again.
        (lora.Linear if over_4_bits and isinstance(level, lora.LoraLayer) else type(level)).merge(level)
        level = level.base_layer
    return getattr(merged.get_base_layer(), name)


def is_packed(module: nn.Module) -> bool:
    """Whether this is a linear layer in 4 bits."""
    return _is_quantised(module._parameters.get("weight"))


def _is_quantised(tensor: Any) -> bool:
    return getattr(tensor, "quant_state", None) is not None


def _lazy_dense(tensor: Any, dtype: torch.dtype, device: str | None, compute: Any = None) -> LazyTensor:
    shape = tensor.quant_state.shape if _is_quantised(tensor) else tensor.shape
    dtype = dtype if _is_quantised(tensor) or tensor.is_floating_point() else tensor.dtype
    return lazy(shape, dtype, compute or functools.partial(_dense, tensor), device or tensor.device)


def _dense(tensor: Any) -> Tensor:
    if not _is_quantised(tensor):
        return unsharded(tensor.detach())
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(tensor.data, tensor.quant_state)


def in_fp32(model: nn.Module) -> Any:
    """A model that runs this one's code and weights in fp32 on the CPU, and holds no weights of its own."""
    return _twin(model, lambda tensor: tensor).eval()


def _twin(module: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy of the tree of modules. `convert` makes each of its tensors from a lazy one in fp32."""
    twin = object.__new__(nn.Linear if is_packed(module) else type(module))
    # Merging and running change a module's lists and dicts, which the original must not see.
    state = {k: v.copy() if isinstance(v, (dict, list, set)) else v for k, v in vars(module).items()}
    state.pop("_compiled_call_impl", None)
    # Accelerate and the hub's kernels set a `forward` that would run the original.
    if state.pop("_hf_hook", None) or getattr(state.get("forward"), "__self__", None) is module:
        del state["forward"]
    vars(twin).update(state)
    for name, tensor in module._parameters.items():
        if tensor is not None:
            twin._parameters[name] = nn.Parameter(convert(_lazy_dense(tensor, torch.float32, "cpu")), False)
    for name, tensor in module._buffers.items():
        if tensor is not None:
            twin._buffers[name] = computed(_lazy_dense(tensor, torch.float32, "cpu")).clone()
    for name, child in module._modules.items():
        if child is not None:
            twin._modules[name] = _twin(child, convert)
    return twin
