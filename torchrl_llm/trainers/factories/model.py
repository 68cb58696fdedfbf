"""From a config to its model, with the options for memory and precision."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, set_seed
from transformers.modeling_layers import GradientCheckpointingLayer

from ...modules.cpu.choice import restore_choice, use_cpu_kernels
from ...modules.model.patching import compile_layer, use_mixed_precision
from ...modules.model.unwrapping import is_packed
from ...modules.sharding import shard_model
from ...modules.vision.parts import freeze_vision, vision_parameters
from ...utils.checks import require_extra
from ..config.schema import Config
from ..distributed import is_leader, rank_count
from ..distributed.ranks import join_ranks, of_leader
from ..memory import LOADING, advising
from ..runs.adapters import AdapterRecord, check_adapter_reloads, with_adapter
from ..runs.record import recorded_kernels
from ..runs.snapshots import generators_untouched
from .images import auto_class, load_processor, not_adapted, uses_images
from .pretrained import adapter_base, read_model, read_tokenizer
from .revisions import commit_of, located


def find_device(name: str, key: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"{key}={name} is not available: {str(error).splitlines()[0]}") from None


def model_source(config: Config, weights: bool = False) -> str:
    return located(config.model.name, config.model.revision, weights)


def load_tokenizer(config: Config) -> Any:
    """In a run with images, it has the processor's chat template, and brings the processor to an `LLMEnv`."""
    if uses_images(config):
        return load_processor(config)
    return read_tokenizer(model_source(config), config.model.trust_remote_code)


def load_model(config: Config) -> tuple[Any, Any]:
    """The model and its tokenizer. Under torchrun, the model is sharded over the ranks."""
    device = find_device(config.model.device, "model.device")
    tokenizer = load_tokenizer(config) if is_leader() else None  # The others first hear if there are images.
    devices = device.type, config.model.reference_device, config.rollout.device
    if config.model.cpu_kernels != "auto" and "cpu" not in devices:
        raise ValueError(f"model.cpu_kernels has no effect, since the model is on {device.type}")
    set_seed(config.seed % 2**32)
    model = load_sharded(config, device) if rank_count() > 1 else load_whole(config, device)
    return model, tokenizer if is_leader() else load_tokenizer(config)


def check_for_ranks(config: Config) -> None:
    """Refuse what does not go with a model that is sharded over torchrun's ranks."""
    model, teacher, vllm = config.model, config.teacher, config.vllm
    if model.load_in_4bit or model.reference_device or ":" in model.device:
        raise ValueError(
            "under torchrun, each rank has a shard on its own device: model.load_in_4bit, "
            "model.reference_device and a numbered model.device don't go with that"
        )
    if teacher.device is not None or teacher.load_in_4bit:
        raise ValueError(
            "under torchrun, each rank has a shard of the teacher on its own device: teacher.device and "
            "teacher.load_in_4bit don't go with that"
        )
    if config.mode == "sync" and config.rollout.backend == "vllm" and not (vllm.servers or vllm.urls):
        raise ValueError("under torchrun, vLLM needs mode=async, or servers")
    if config.mode == "sync" and vllm.transfer == "ipc":
        raise ValueError("under torchrun, vllm.transfer=ipc would need every rank to send: use nccl or files")


@advising(LOADING)
def load_sharded(
    config: Config, device: torch.device, is_trained: bool = True, is_teacher: bool = False
) -> Any:
    """Load this rank's shard of the model. Weights are read one at a time, so no rank holds them all."""
    check_for_ranks(config)
    join_ranks(device)
    has_images = of_leader(is_leader() and uses_images(config))
    if not is_leader():  # Only rank 0 needs the prompts' files.
        config.images.enabled = has_images
    model = load_whole(config, torch.device("cpu"), lazily=True, is_teacher=is_teacher)
    return shard_model(model if is_trained else model.requires_grad_(False), device.type)


@advising(LOADING)
def load_whole(
    config: Config,
    device: torch.device,
    adapter: AdapterRecord | None = None,
    lazily: bool = False,
    is_teacher: bool = False,
) -> Any:
    """Load the model without sharding. Trained weights are always fp32, so that updates don't round away.

    A script's own `adapter` takes the place of the config's. `lazily` leaves the weights on the disk.
    """
    settings = config.model
    is_bf16 = settings.precision == "bf16"
    dtype = torch.bfloat16 if is_bf16 and (config.lora.enabled or is_teacher) else torch.float32
    if config.lora.enabled and config.lora.export == "adapter" and adapter_base(model_source(config)):
        raise ValueError(
            f"model.name={settings.name} is an adapter itself, so a new one alone would not give the trained "
            "model: set lora.export=merged"
        )
    if settings.load_in_4bit:
        model = _load_in_4bit(config, dtype, device)
    else:
        name = model_source(config, weights=True)
        model = read_model(name, dtype, lazily, settings.trust_remote_code, auto_class(config)).to(device)
    if uses_images(config):
        freeze_vision(model, config.images.train)
    if settings.activation_checkpointing:
        # transformers renamed this in the range of releases that we support.
        enable = (
            getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        )
        enable()
    if adapter is not None:
        model = with_adapter(model, adapter)
    elif config.lora.enabled:
        model = with_lora(model, config)
    if settings.revision is not None:
        # A saved adapter is to name its base on the hub, and not in this machine's cache.
        for one in getattr(model, "peft_config", {}).values():
            one.base_model_name_or_path, one.revision = (
                settings.name,
                commit_of(settings.name, settings.revision),
            )
    if settings.compile:
        _compile_layers(model)
    if is_bf16:
        use_mixed_precision(model)
    if recorded := recorded_kernels(config):
        restore_choice(model, recorded)
    else:
        use_cpu_kernels(model, settings.cpu_kernels)
    return model


def _load_in_4bit(config: Config, dtype: torch.dtype, device: torch.device) -> Any:
    require_extra("4bit", "model.load_in_4bit")
    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    name, trusted = model_source(config, weights=True), config.model.trust_remote_code
    options = {"quantization_config": quantization, "device_map": device}
    model = read_model(name, dtype, trusted=trusted, auto=auto_class(config), **options)
    for module in model.modules():
        # On some CPUs, the first pass without gradients would repack a layer for a kernel that has none.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def with_lora(model: Any, config: Config) -> Any:
    from peft import LoraConfig, get_peft_model

    lora = config.lora
    settings = LoraConfig(
        task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets or "all-linear"
    )
    unfit = [name for name, layer in model.named_modules() if not lora.targets and _only_seems_linear(layer)]
    settings.exclude_modules = unfit + not_adapted(config, model) or None
    try:
        adapted = get_peft_model(model, settings)
    except ValueError as error:
        targets = (
            f"lora.targets={lora.targets}" if lora.targets else "lora.targets, by default all linear layers,"
        )
        raise ValueError(f"{targets} does not fit {type(model).__name__}: {error}") from error
    for target in lora.targets:
        if not any(name == target or name.endswith(f".{target}") for name in adapted.targeted_module_names):
            raise ValueError(f"lora.targets has {target!r}, but the model has no such layer")
    if config.images.train != "none" and not any(one.requires_grad for one in vision_parameters(adapted)):
        raise ValueError(
            f"images.train={config.images.train} has no effect, since LoRA adapts no linear layer there"
        )
    if lora.export == "adapter":
        check_adapter_reloads(adapted)
    return adapted


@torch.no_grad()
def _only_seems_linear(layer: nn.Module) -> bool:
    """Some subclasses of `Linear` return a router's choice, or work in groups. LoRA cannot add to those."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward or is_packed(layer):
        return False
    try:
        output = layer(layer.weight.new_zeros(1, 1, layer.in_features))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return True
    return not isinstance(output, torch.Tensor) or output.numel() != layer.out_features


def _compile_layers(model: nn.Module) -> None:
    """In place and layer by layer: names stay as they are, and all layers share the compiled code."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise ValueError(f"model.compile finds no layers to compile in {type(model).__name__}")
    for layer in layers:
        compile_layer(layer)


def frozen_copy(config: Config, model: nn.Module, device: str | None, key: str) -> nn.Module:
    target = None if device is None else find_device(device, key)
    twin = copy.deepcopy(model).requires_grad_(False)
    if config.model.compile:  # A copy loses its compiled code.
        _compile_layers(twin)
    return twin if target is None else twin.to(target)


def reference_is_the_learner(config: Config) -> bool:
    return config.lora.enabled and config.model.reference_device is None


def samples_beside_learner(config: Config) -> bool:
    """Whether the env and the policy can use the learner's own models."""
    return config.mode == "sync" and rank_count() == 1


def for_workers(config: Config) -> Config:
    """The config with an absolute model path and a fixed commit.

    Ray's workers start in another folder, and a branch may have moved by the time a worker restarts.
    """
    model, images = config.model, replace(config.images, enabled=uses_images(config))  # They read no prompts.
    if Path(model.name).is_dir():
        model = replace(model, name=str(Path(model.name).resolve()))
    elif model.revision is not None:
        model = replace(model, revision=commit_of(model.name, model.revision))
    return replace(config, model=model, images=images)


def load_for_sampler(config: Config, key: str, device: str | None) -> Any:
    """A whole model as the run began with it, for a worker or for rank 0."""
    has_own_gpus = config.workers.gpus or config.ray.enabled
    default = "auto" if has_own_gpus and config.model.device != "cpu" else config.model.device
    with generators_untouched():
        return load_whole(config, find_device(device or default, key))
