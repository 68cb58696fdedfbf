"""From a config to its policy."""

from typing import Any

from torch import nn

from ..modules._base_policy import BasePolicy
from ..modules.policy import TransformersPolicy
from ._model_setup import frozen_copy
from .config import Config


def make_policy(config: Config, model: nn.Module, tokenizer: Any) -> BasePolicy:
    """A `TransformersPolicy` on the learner's model or on a copy of it, or a `VLLMPolicy`."""
    rollout = config.rollout
    names = ("max_new_tokens", "temperature", "stop", "micro_batch_size", "micro_batch_tokens")
    options = {name: getattr(rollout, name) for name in names}
    options["seed"] = config.seed
    if rollout.backend == "vllm":
        from ..modules.vllm.policy import VLLMPolicy

        return VLLMPolicy(model, tokenizer, engine=_make_engine(config), **options)
    if rollout.device is not None:
        model = frozen_copy(config, model, rollout.device, "rollout.device")
    return TransformersPolicy(model, tokenizer, **options)


def _make_engine(config: Config) -> Any:
    from ..modules.vllm.local import VLLMEngine
    from ..modules.vllm.servers import VLLMServers

    vllm = config.vllm
    if not vllm.servers and not vllm.urls:
        return VLLMEngine(**vllm.options)
    names = ("transfer", "weights_dir", "gpus", "host", "trainer_address", "timeout", "retries")
    return VLLMServers(
        vllm.urls or vllm.servers, **{name: getattr(vllm, name) for name in names}, **vllm.options
    )
