"""From a config to its policy."""

from typing import Any

from torch import nn
from transformers.utils.logging import disable_progress_bar

from ..modules._base_policy import BasePolicy
from ..modules._sharding import is_sharded
from ..modules.policy import TransformersPolicy
from ._model_setup import frozen_copy, load_for_sampler, load_tokenizer
from .config import Config

_SHARE_OF_OWN_GPU = 0.85


def make_policy(config: Config, model: nn.Module, tokenizer: Any) -> BasePolicy:
    """A `TransformersPolicy` on the learner's model or on a copy of it, or a `VLLMPolicy`."""
    if is_sharded(model):
        return load_policy(config)
    if config.rollout.device is not None:
        model = frozen_copy(config, model, config.rollout.device, "rollout.device")
    return _policy_on(config, model, tokenizer)


def load_policy(config: Config) -> BasePolicy:
    """A policy on a model of its own, as a worker needs it."""
    disable_progress_bar()
    # An engine has its own copy on the GPU, and weights only pass through this one.
    device = "cpu" if config.rollout.backend == "vllm" else config.rollout.device
    return _policy_on(config, load_for_sampler(config, "rollout.device", device), load_tokenizer(config))


def _policy_on(config: Config, model: nn.Module, tokenizer: Any) -> BasePolicy:
    names = ("max_new_tokens", "temperature", "stop", "micro_batch_size", "micro_batch_tokens")
    options = {name: getattr(config.rollout, name) for name in names}
    options["seed"] = config.seed
    if config.rollout.backend == "transformers":
        return TransformersPolicy(model, tokenizer, **options)
    from ..modules.vllm.policy import VLLMPolicy

    return VLLMPolicy(model, tokenizer, engine=_make_engine(config), **options)


def _make_engine(config: Config) -> Any:
    from ..modules.vllm.local import VLLMEngine
    from ..modules.vllm.servers import VLLMServers

    vllm = config.vllm
    if not vllm.servers and not vllm.urls:
        own: dict[str, Any] = {"sleep": False} if config.mode == "async" else {}
        if config.workers.gpus or config.ray.gpus:
            own["gpu_memory_utilization"] = _SHARE_OF_OWN_GPU * min(1, config.ray.gpus or 1)
        return VLLMEngine(**own | vllm.options)
    own = {name: value for name, value in vars(vllm).items() if name not in ("servers", "urls", "options")}
    return VLLMServers(vllm.urls or vllm.servers, **own, **vllm.options)
