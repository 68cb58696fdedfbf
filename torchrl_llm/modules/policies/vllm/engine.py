"""The interface between `VLLMPolicy` and its engine, and what the local engine and the servers share.

vLLM's defaults are made for serving. For RL, it must sample from the learner's own weights, in the learner's
precision, and report the log-probs that it sampled with. `engine_arguments` sets that up.
"""

import importlib.metadata
import json
import os
import shutil
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ....data.images.processing import preprocessor_of, save_tokenizer
from ....utils.checks import require_extra
from ....utils.processes import scratch_folder, setting_variables
from ...log_probs import has_adapter
from ...micro_batches import Budget
from ...model.origin import plain_config
from ...model.unwrapping import compute_dtype, inner_model
from ...model.weights import is_sent_merged, write_adapter, write_checkpoint
from ...vision.parts import vision_modules
from ..requests import Backend, Distribution
from .images import NO_PROCESSOR, ImageItems

SUPPORTED = ((0, 32), (0, 35))
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_TIES = 16  # vLLM may keep all tokens that tie with the last of top-k.
SHARE_BESIDE_LEARNER, SHARE_OF_OWN_GPU = 0.4, 0.85
_CPU_CACHE_BYTES = 1 << 30

# vLLM's default log-probs ignore the temperature, and by default a checkpoint's sampling settings apply.
EXACT = {"logprobs_mode": "processed_logprobs", "generation_config": "vllm"}


@dataclass(eq=False)
class Weights:
    """One set of weights that vLLM was given.

    Attributes:
        label: unique. It salts the prefix cache, and is the name under which vLLM knows these weights.
        adapter: its folder, if they are a LoRA adapter. A request stays with the adapter that it began on.
        users: how many requests that began on them are in flight.
        needed_until: the time until which a server may still be running such a request that was dropped.
    """

    label: str
    number: int
    adapter: Path | None = None
    users: int = 0
    needed_until: float = 0.0


class Engine:
    """What `VLLMPolicy` calls on an engine, and the bookkeeping of weights. Only `close` is for users."""

    _max_model_len: int
    _vocabulary: int
    _scratch: "Scratch"
    _remake: Callable[[], "Engine"]
    """Makes an engine with the same settings, also in another process."""
    _is_exclusive = False
    """Whether such an engine would drive the same vLLM as this one."""
    _merges = False
    """Whether an adapter is merged in, and sent as full weights."""
    _images: ImageItems | None = None
    _why_no_images = NO_PROCESSOR

    def __init__(self) -> None:
        self._name = f"torchrl-llm-{uuid.uuid4().hex}"
        self._weights = Weights(f"{self._name}-0", 0)
        self._adapters: list[Weights] = []

    def _start(self, model: nn.Module, tokenizer: Any) -> None:
        """Start or connect to vLLM, and give it the model's weights, but for a separate adapter."""
        raise NotImplementedError

    def _backend(self, budget: Budget, version: int, wake: threading.Event) -> Backend:
        raise NotImplementedError

    def _check_distribution(self, distribution: Distribution) -> None:
        """Refuse one whose log-probs or kept tokens vLLM would not report."""
        raise NotImplementedError

    def _load_weights(self, model: nn.Module) -> None:
        """Replace vLLM's weights, and `_weights` with `_next_weights()`."""
        raise NotImplementedError

    def _add_adapter(self, weights: Weights) -> None:
        raise NotImplementedError

    def _remove_adapter(self, weights: Weights) -> None:
        raise NotImplementedError

    def _rest(self) -> None:
        """Free the GPU's memory, if this engine can."""

    def close(self) -> None:
        raise NotImplementedError

    def _log_probs_needed(self, distribution: Distribution) -> int:
        """How many of the likeliest tokens vLLM has to report, for all that it kept to be among them."""
        return min((distribution.top_k or 0) + _TIES, self._vocabulary) if distribution.records else 0

    def _next_weights(self, adapter: Path | None = None) -> Weights:
        number = self._weights.number + 1
        return Weights(f"{self._name}-{number}", number, adapter)

    def _load_adapter(self, model: nn.Module) -> None:
        write_adapter(model, folder := self._scratch.new_folder("adapter"))
        self._add_adapter(weights := self._next_weights(folder))
        self._weights = weights
        self._adapters.append(weights)
        self._unload_unused()

    def _unload_unused(self) -> None:
        """An adapter's files stay as long as it does, because vLLM may evict it and read it again."""
        for old in self._adapters[:-1]:
            if old.adapter is not None and not old.users and old.needed_until <= time.monotonic():
                self._adapters.remove(old)
                self._remove_adapter(old)
                shutil.rmtree(old.adapter)


def needs_merging(model: nn.Module, tokenizer: Any) -> bool:
    """Whether vLLM would leave out a part of this model's adapter: that of stacked experts, or of a tower."""
    used = vision_modules(model).values() if preprocessor_of(tokenizer) else ()
    return is_sent_merged(model) or any("base_layer" in one._modules for one in used)


def require_vllm() -> None:
    require_extra("vllm", "sampling with vLLM")
    version = importlib.metadata.version("vllm")
    if not SUPPORTED[0] <= tuple(map(int, version.split(".")[:2])) <= SUPPORTED[1]:
        supported = " to ".join(f"{major}.{minor}" for major, minor in SUPPORTED)
        warnings.warn(
            f"vLLM {version} is outside the supported {supported}: watch log_prob_gap", stacklevel=2
        )


def local_environment() -> dict[str, str]:
    """Environment variables that keep vLLM on loopback and turn its telemetry off. The user's own win."""
    defaults = {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_LOGGING_LEVEL": "WARNING",
    }
    if not torch.cuda.is_available():
        defaults |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse engine arguments that this package has to set itself."""
    if fixed := options.keys() & {*EXACT, "model", "dtype", "enable_lora", "served_model_name"}:
        raise ValueError(f"{min(fixed)} cannot be set: it follows from the model, or exact log-probs need it")
    _overrides(options)


def _overrides(options: Mapping[str, Any]) -> Any:
    """The user's `hf_overrides`. A server's command line takes them as JSON."""
    overrides = options.get("hf_overrides") or {}
    with suppress(ValueError):
        overrides = json.loads(overrides) if isinstance(overrides, str) else overrides
    if not isinstance(overrides, Mapping) and not callable(overrides):
        raise ValueError(f"hf_overrides must be a mapping, not {overrides!r}")
    return overrides


def engine_arguments(model: Any, tokenizer: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's engine arguments for this model, with the user's `options` applied last."""
    inner, dtype = inner_model(model), compute_dtype(model)
    # A length of -1 is the model's own, or the most that the cache holds. For log-probs it is no limit.
    arguments: dict[str, Any] = {"max_model_len": -1, "max_logprobs": -1, **EXACT}
    arguments["dtype"] = str(dtype).removeprefix("torch.")
    if any(getattr(part, "_auto_class", None) for part in (inner, inner.config, tokenizer)):
        arguments["trust_remote_code"] = True  # The code that this process is running already.
    if preprocessor_of(tokenizer):
        if options.get("mm_device_do_normalize") or options.get("mm_processor_kwargs"):
            raise ValueError(
                "mm_processor_kwargs and mm_device_do_normalize cannot be set, since vLLM gets the learner's "
                "own pixels: use images.options and images.max_pixels"
            )
        arguments |= {"mm_device_do_normalize": False, "limit_mm_per_prompt": {"video": 0, "audio": 0}}
    elif inner.config.get_text_config() is not inner.config:
        arguments["language_model_only"] = True  # It then needs no processor, and no memory for images.
    if not torch.cuda.is_available():
        arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": _CPU_CACHE_BYTES}
    if has_adapter(model) and not needs_merging(model, tokenizer):
        if dtype == torch.float32 and torch.cuda.is_available():
            raise ValueError(
                "vLLM's LoRA kernels for GPUs take no fp32: set model.precision=bf16, or give it a model "
                "from use_mixed_precision"
            )
        config = model.active_peft_config
        rank = max([config.r, *config.rank_pattern.values()])
        arguments |= {"enable_lora": True, "max_lora_rank": next((r for r in _LORA_RANKS if r >= rank), rank)}
        # With one, new requests would wait until those on the previous adapter have ended.
        arguments["max_loras"] = min(2, options.get("max_cpu_loras") or 2)
    arguments |= options
    if dtype != torch.float32:
        arguments["hf_overrides"] = _with_fp32_head(_overrides(options))
    return arguments


def _with_fp32_head(overrides: Any) -> Any:
    if isinstance(overrides, Mapping):
        return {"head_dtype": "float32", **overrides}

    def override(config: Any) -> Any:
        config.head_dtype = "float32"
        return overrides(config)

    return override


class Scratch:
    """A temporary folder through which weights reach an engine, with a subfolder for each update."""

    def __init__(self, parent: str | Path | None) -> None:
        self.path, self.remove = scratch_folder(self, parent)
        self.count = 0

    def first_checkpoint(self, model: nn.Module, tokenizer: Any) -> Path:
        """Write the model for the engine to start from. Its weights in memory may differ from any on disk."""
        folder = self.path / "model"
        write_checkpoint(model, compute_dtype(model), folder, needs_merging(model, tokenizer))
        save_tokenizer(tokenizer, folder)
        return folder

    def image_items(self, model: nn.Module, tokenizer: Any, arguments: Any, over_http: bool) -> ImageItems:
        folder = self.path / "processor"
        plain_config(inner_model(model), compute_dtype(model)).save_pretrained(folder)
        save_tokenizer(tokenizer, folder)
        with setting_variables(local_environment()):  # vLLM reads them as it is imported.
            return ImageItems(folder, arguments, over_http)

    def new_folder(self, kind: str = "weights") -> Path:
        self.count += 1
        folder = self.path / f"{kind}-{self.count}"
        folder.mkdir()
        return folder

    def drop_older(self) -> None:
        """Delete all full weights but the newest update."""
        for file in self.path.glob("model/*.safetensors*"):
            file.unlink()
        for folder in self.path.glob("weights-*"):
            if folder.name != f"weights-{self.count}":
                shutil.rmtree(folder)
