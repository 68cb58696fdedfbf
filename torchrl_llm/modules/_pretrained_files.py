"""A model's weights as `from_pretrained` and vLLM read them."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from ._weights import base_weights, inner_model, unsharded

_SHARD_BYTES = 2 << 30


def checkpoint_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """As a checkpoint names and splits them. Sharded ones are gathered, and 4-bit ones are expanded."""
    weights = {name: _expanded(tensor) for name, tensor in base_weights(model).items()}
    for name, tensor in revert_weight_conversion(inner_model(model), weights).items():
        yield name, tensor.to(dtype) if tensor.is_floating_point() else tensor


def _expanded(tensor: Any) -> Tensor:
    if getattr(tensor, "quant_state", None) is None:
        return unsharded(tensor.detach())
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(tensor.data, tensor.quant_state).cpu()


def write_checkpoint(model: nn.Module, dtype: torch.dtype, folder: Path) -> None:
    """The config and the base weights."""
    inner = inner_model(model)
    config = copy.deepcopy(inner.config)
    vars(config).pop("quantization_config", None)
    config.dtype, config.architectures = dtype, [type(inner).__name__.removeprefix("FSDP")]
    config.save_pretrained(folder)
    shard: dict[str, Tensor] = {}
    files: dict[str, str] = {}

    def flush() -> None:
        file = f"model-{len(set(files.values())) + 1:05}.safetensors"
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in checkpoint_weights(model, dtype):
        if sum(held.nbytes for held in shard.values()) >= _SHARD_BYTES:
            flush()
        shard[name] = tensor.to("cpu", copy=True).contiguous()
    flush()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def write_adapter(model: Any, folder: Path) -> None:
    model.save_pretrained(folder, save_embedding_layers=False)
