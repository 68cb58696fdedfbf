"""Moves a model's weights: into another model, to a sampling engine, or to a checkpoint on disk.

Weights go by the names that they have without wrappers (unwrapping.py), so that the learner and the sampler
can be wrapped in different ways. They are streamed one tensor at a time, so that a model that is sharded,
quantised or merged with its adapter is never held whole.
"""

import contextlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from .lazy import computed
from .origin import plain_config, processor_files, with_other_parts
from .tensor_files import write_weights
from .unwrapping import base_weights as base_weights
from .unwrapping import inner_model as inner_model
from .unwrapping import plain_names, plain_weights, unsharded


def check_same_names(given: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    unknown, missing = sorted(given.keys() - expected.keys()), sorted(expected.keys() - given.keys())
    if unknown or missing:
        raise RuntimeError(
            f"the weights don't fit the policy's model: unknown {unknown[:3]}, missing {missing[:3]}"
        )


@dataclass(frozen=True)
class StreamedWeights:
    """Named tensors that are gathered or read one at a time. A tied weight comes under one of its names.

    `model` is the sharded model that they are from, if it is at hand. Only its structure is read.
    """

    items: Callable[[], Iterable[tuple[str, Tensor]]]
    model: nn.Module | None = None


Weights: TypeAlias = nn.Module | TensorDictBase | Mapping[str, Tensor] | StreamedWeights


def changing_weights(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that a weight update or a checkpoint must carry, by name. They are not copies.

    That is the whole state dict, with tied weights once. For a PEFT model, it is only what is trained.
    """
    named = plain_names(model.state_dict(keep_vars=True))
    first_names = {id(tensor): name for name, tensor in reversed(named.items())}
    trains_adapter = hasattr(model, "peft_config") and any(one.requires_grad for one in model.parameters())
    return {
        name: tensor
        for name, tensor in named.items()
        if isinstance(tensor, Tensor)
        and first_names[id(tensor)] == name
        and (tensor.requires_grad or not trains_adapter)
    }


def streamed(source: Weights) -> StreamedWeights:
    """Any kind of weights as `StreamedWeights`. A module gives its `changing_weights`."""
    if isinstance(source, StreamedWeights):
        return source
    if isinstance(source, nn.Module):
        named = changing_weights(source)
    else:
        named = plain_names(source.flatten_keys(".") if isinstance(source, TensorDictBase) else source)
    return StreamedWeights(lambda: ((name, unsharded(tensor.detach())) for name, tensor in named.items()))


def _check_shape(name: str, given: Tensor, own: Tensor) -> None:
    if given.shape != own.shape:
        raise RuntimeError(f"the weight {name} has the shape {list(given.shape)}, not {list(own.shape)}")


@torch.no_grad()
def copy_weights(source: Weights, target: nn.Module) -> None:
    """Copy weights into `target`, in place. Names or shapes that don't match raise a RuntimeError."""
    if isinstance(source, StreamedWeights):
        return _copy_streamed(source, target)
    own = plain_names(target.state_dict())
    if isinstance(source, nn.Module):
        given = plain_names(source.state_dict())
    elif isinstance(source, TensorDictBase):
        # `TensorDict.from_module` also takes the buffers that a state dict leaves out.
        unsaved = plain_names(dict(target.named_buffers())).keys() - own.keys()
        given = {k: v for k, v in plain_names(source.flatten_keys(".")).items() if k not in unsaved}
    else:
        given = plain_names(source)
    check_same_names(given, own)
    for name, tensor in own.items():
        _check_shape(name, given[name], tensor)
    for name, tensor in own.items():
        tensor.copy_(unsharded(given[name]))


def _copy_streamed(source: StreamedWeights, target: nn.Module) -> None:
    own = plain_names(dict(target.named_buffers()) | target.state_dict(keep_vars=True))
    missing = {id(tensor): name for name, tensor in changing_weights(target).items()}
    for name, tensor in source.items():
        if name not in own:
            check_same_names({name: tensor}, {})
        _check_shape(name, tensor, own[name])
        own[name].copy_(tensor)
        missing.pop(id(own[name]), None)
    if not hasattr(target, "peft_config") or any(one.requires_grad for one in target.parameters()):
        check_same_names({}, dict.fromkeys(missing.values()))


def is_sent_merged(model: nn.Module) -> bool:
    """Whether an engine gets this model's adapter merged in. It cannot load one of stacked experts."""
    return any("base_layer" in one._modules and hasattr(one, "parameter_name") for one in model.modules())


def checkpoint_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Yield the base weights as a checkpoint names and splits them, gathered and dequantised."""
    weights = plain_weights(model, dtype, merged=is_sent_merged(model))
    for name, tensor in revert_weight_conversion(inner_model(model), weights).items():
        yield name, computed(tensor)


def write_checkpoint(model: nn.Module, dtype: torch.dtype, folder: Path) -> None:
    """Write the config and the base weights in `dtype`, for an engine to load."""
    inner = inner_model(model)
    weights = revert_weight_conversion(inner, plain_weights(model, dtype, merged=is_sent_merged(model)))
    _write(inner, plain_config(inner, dtype), weights, folder)


def write_merged(model: nn.Module, dtype: torch.dtype, folder: Path) -> None:
    """Write the model with any adapter merged in, laid out as the checkpoint that it came from."""
    inner, weights = inner_model(model), plain_weights(model, dtype, merged=True)
    config = plain_config(inner, dtype)
    drop_tied(inner, weights, config)
    _write(inner, *with_other_parts(inner, config, weights), folder)
    if inner.can_generate():
        # Its `save_pretrained` refuses settings that many published models have.
        inner.generation_config.to_json_file(folder / "generation_config.json")


def _write(model: Any, config: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if model._auto_class is not None:  # The model came with code of its own.
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    for path in processor_files(model):
        shutil.copyfile(path, folder / path.name)
    write_weights(weights, folder)


def drop_tied(model: Any, weights: dict[str, Any], config: Any) -> None:
    """Leave out the weights that loading ties to others. If a merge has made some differ, untie them all."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    ties = {name: source for name, source in ties.items() if name in weights and source in weights}
    if all(weights[name] is weights[source] for name, source in ties.items()):
        for name in ties.keys() - ties.values():
            del weights[name]
    else:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def adapter_name(model: Any) -> str:
    """The name of a PEFT model's adapter. Of several, the active one."""
    active = model.active_adapters
    return (active() if callable(active) else active)[0]


def write_adapter(model: Any, folder: Path) -> None:
    """Write a PEFT model's active adapter alone."""
    name = adapter_name(model)
    model.save_pretrained(folder, save_embedding_layers=False, selected_adapters=[name])
    if (folder / name).is_dir():  # Where PEFT puts any adapter but "default".
        for path in list((folder / name).iterdir()):
            path.replace(folder / path.name)
        (folder / name).rmdir()
    # safetensors ignores the umask.
    with contextlib.suppress(PermissionError):
        shutil.copymode(folder / "adapter_config.json", folder / "adapter_model.safetensors")
