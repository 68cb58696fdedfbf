"""Estimates the memory that training a model takes on a GPU, from the shapes of its weights.

No value is read, so the model may be on the meta device. There is no list of architectures: what a layer
keeps for each token follows from the widths of its matrices. A recurrent mixer keeps far more than its
weights suggest, so a copy of it is run on the meta device, and measured.

The estimate is of live tensors, with attention that is linear in the tokens. It leaves out the allocator's
slack, CUDA's own context, and sampling.
"""

import functools
import importlib.util
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .model.scores import working_bytes
from .model.unwrapping import compute_dtype, inner_model

_BYTES_IN_4BIT = 0.5 + 4 / 64  # With an fp32 scale for each block of 64.
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")
_FUSED_MIXERS = ("fla", "mamba_ssm", "causal_conv1d")
_TRACED_TOKENS = 256


@dataclass
class _Layer:
    """Bytes for each token, and then for the layer as a whole.

    Attributes:
        kept: from the forward pass, for the backward pass.
        working: what comes and goes while the layer runs.
        casts: copies of the weights in the dtype of the products.
    """

    kept: float = 0
    working: float = 0
    casts: float = 0
    weights: float = 0
    gradients: float = 0
    is_checkpointed: bool = False


class Footprint:
    """The bytes that one rank needs for a model.

    Args:
        ranks: over how many the model is sharded.
        in_4bit: count the frozen linear layers as if they had been loaded in 4 bits.

    Attributes:
        weights, gradients, optimizer: the last is AdamW's two moments.
    """

    def __init__(self, model: nn.Module, ranks: int = 1, in_4bit: bool = False) -> None:
        inner = inner_model(model)
        self._ranks, self._dtype, self._config = ranks, compute_dtype(model), inner.config.get_text_config()
        embeddings = next(inner.get_input_embeddings().parameters())
        self._vocabulary, self._stream_bytes = len(embeddings), embeddings.itemsize
        self._width = getattr(self._config, "hidden_size", embeddings.shape[-1])
        lists = [one for one in model.modules() if isinstance(one, nn.ModuleList)]
        layers = max(lists, key=lambda one: sum(map(_size, one.parameters())), default=[inner])
        self._layers = [self._measured(layer) for layer in layers]

        whole, trained = sum(map(_size, model.parameters())), _trained(model)
        self._outside_layers = whole - sum(one.weights for one in self._layers)
        self._gradients_outside = trained - sum(one.gradients for one in self._layers)
        linear = [one for layer in layers for one in layer.modules() if isinstance(one, nn.Linear)]
        for weight in (one.weight for one in linear if in_4bit and not one.weight.requires_grad):
            whole -= _size(weight) - int(_BYTES_IN_4BIT * weight.numel())
        self.weights, self.gradients, self.optimizer = whole // ranks, trained // ranks, 2 * trained // ranks

        head = next((inner.get_output_embeddings() or inner.get_input_embeddings()).parameters())
        self._head_cast = head.numel() * self._dtype.itemsize * (head.dtype != self._dtype)
        self._head_gradient, self._is_tied = 4 * head.numel() * head.requires_grad, head is embeddings

    def of_pass(self, tokens: int, trains: bool = True) -> int:
        """The most that a pass takes beyond the weights and gradients: in a layer, or in the head."""
        layers, states = self._layers, tokens * self._width * self._stream_bytes
        in_head = self._head_cast + working_bytes(tokens, self._vocabulary, self._dtype) + 3 * states
        gathered = (self._ranks > 1) * (self._outside_layers + max(one.weights for one in layers))
        if not trains:
            casts = sum(one.casts for one in layers) * (self._ranks == 1)  # Autocast caches them.
            in_layer = 3 * states + tokens * max(one.working for one in layers)
            return int(gathered + casts + max(in_layer, in_head))

        kept = sum(states if one.is_checkpointed else tokens * one.kept + one.casts for one in layers)
        in_layer = states + self._is_tied * self._head_gradient
        in_layer += max(
            tokens * one.working + one.is_checkpointed * (tokens * one.kept + one.casts) for one in layers
        )
        peak = kept + max(in_layer, in_head + self._head_gradient + 2 * states)
        if self._ranks == 1:
            return int(max(peak, (1 + 2 * self._is_tied) * self._head_gradient))
        # Gradients are whole until they are reduced, and are copied for that.
        unreduced = self._gradients_outside + 2 * max(one.gradients for one in layers)
        return int(gathered + unreduced + max(peak, self._gradients_outside))

    def _measured(self, layer: nn.Module) -> _Layer:
        size = self._dtype.itemsize
        found = _Layer(weights=sum(map(_size, layer.parameters())), gradients=_trained(layer))
        found.is_checkpointed = getattr(layer, "gradient_checkpointing", False)
        found.kept = 2 * (4 + self._stream_bytes) * self._width  # Two norms, which compute in fp32.
        in_mixers = 0.0
        for name, module in layer.named_modules():
            if any(isinstance(child, nn.Conv1d) for child in module.children()):
                kept, largest = _traced(_Mixer(type(module), self._config, id(self._config)), self._dtype)
                found.kept, in_mixers = found.kept + kept, max(in_mixers, 2 * largest)
            for weight in () if isinstance(module, nn.Conv1d) else module.parameters(recurse=False):
                if len(shape := getattr(getattr(weight, "quant_state", None), "shape", weight.shape)) < 2:
                    continue
                found.casts += size * weight.numel() * (weight.itemsize > size)
                outputs, inputs = shape[-2:]
                if len(shape) == 3:  # A stack of experts, whose matrices may lie either way.
                    uses = self._experts_per_token()
                    found.kept += uses * size * 1.25 * (inputs + outputs)
                else:
                    # An input is kept for the weight's gradient, and an output by the function after it.
                    uses, is_adapter = 1, "lora_" in name
                    found.kept += size * (inputs * weight.requires_grad + 1.5 * outputs * (not is_adapter))
                found.working = max(found.working, uses * 3 * size * max(inputs, outputs))
        found.working = max(found.working, in_mixers)
        return found

    def _experts_per_token(self) -> int:
        counts = (getattr(self._config, name, None) for name in _EXPERTS_PER_TOKEN)
        return next((count for count in counts if isinstance(count, int)), 1)


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _trained(module: nn.Module) -> int:
    return sum(_size(one) for one in module.parameters() if one.requires_grad)


@dataclass(frozen=True)
class _Mixer:
    """What a mixer is made from. A config cannot be hashed, so its identity stands for it in the cache."""

    kind: Any
    config: Any = field(compare=False)
    config_id: int


class _Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not operator.is_view:
            self.size = max(self.size, _size(result))
        return result


@functools.lru_cache(maxsize=8)
def _traced(source: _Mixer, dtype: torch.dtype) -> tuple[float, float]:
    """For each token, the bytes that a mixer keeps for its backward pass, and those of its largest tensor.

    They are zero where that can't be measured, and the widths of the mixer's matrices then stand for it.
    """
    # Fused kernels keep little, and must not be launched on tensors that have no memory.
    if any(importlib.util.find_spec(package) for package in _FUSED_MIXERS):
        return 0, 0
    kept = {}

    def note(tensor: Tensor) -> None:
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()

    try:
        with torch.device("meta"), torch.inference_mode(False), torch.enable_grad():
            mixer = source.kind(source.config, layer_idx=0).to(dtype)
            states = torch.empty(1, _TRACED_TOKENS, source.config.hidden_size, dtype=dtype)
            with torch.autograd.graph.saved_tensors_hooks(note, lambda _: states), _Largest() as largest:
                mixer(states.requires_grad_())
    except Exception:  # An unknown architecture may raise anything.
        return 0, 0
    for weight in mixer.parameters():
        kept.pop(weight.untyped_storage()._cdata, None)
    return sum(one.nbytes() for one in kept.values()) / _TRACED_TOKENS, largest.size / _TRACED_TOKENS
