"""From sections of a config to the parts of a run. A script can use some, and make the rest itself."""

import copy
from dataclasses import asdict
from typing import Any

import torch
from torch import nn
from torchrl.data import LazyStackStorage, ReplayBuffer
from torchrl.envs import TransformedEnv
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..collectors.sync import SyncLLMCollector
from ..data.advantage import MCAdvantage
from ..data.ssr_buffer import SSRReplayBuffer
from ..envs.llm_env import LLMEnv
from ..modules.policy import TransformersPolicy
from ..objectives.correction import ImportanceCorrection
from ..objectives.grpo import GRPOLoss
from ..tasks.task import Prompts
from ._env_setup import env_options as env_options
from ._env_setup import make_transforms as make_transforms
from ._scoring_setup import load_splits as load_splits
from .config import Config

_UNBOUNDED_ROWS = 1 << 30


def load_tokenizer(config: Config) -> Any:
    return _pretrained(AutoTokenizer, config)


def load_model(config: Config) -> tuple[Any, Any]:
    """The model and its tokenizer. Weights are fp32, in which small updates don't round away."""
    device, tokenizer = _find_device(config.model.device), load_tokenizer(config)
    torch.manual_seed(config.seed)
    return _pretrained(AutoModelForCausalLM, config, dtype=torch.float32).to(device), tokenizer


def _pretrained(kind: Any, config: Config, **options: Any) -> Any:
    try:
        return kind.from_pretrained(config.model.name, **options)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"model.name={config.model.name} did not load: {str(error).splitlines()[0]}"
        ) from error


def _find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"model.device={name} is not available: {str(error).splitlines()[0]}") from None


def make_reference(config: Config, model: nn.Module) -> nn.Module | None:
    """A frozen copy of the model as it is now, if a KL term needs one."""
    needed = config.loss.kl_to_ref_coeff or config.scoring.kl_coeff
    return copy.deepcopy(model).requires_grad_(False) if needed else None


def policy_options(config: Config) -> dict[str, Any]:
    """The keywords of `TransformersPolicy`."""
    names = ("max_new_tokens", "temperature", "stop", "micro_batch_size", "micro_batch_tokens")
    return {name: getattr(config.rollout, name) for name in names} | {"seed": config.seed}


def advantage_options(config: Config) -> dict[str, Any]:
    """The keywords of `MCAdvantage`."""
    return _without(config.advantage, "max_refills")


def loss_options(config: Config, reference: nn.Module | None) -> dict[str, Any]:
    """The keywords of `GRPOLoss`."""
    loss = config.loss
    options = _without(loss, "options", "correction")
    options |= {name: value for name, value in asdict(config.train).items() if "micro_batch" in name}
    if loss.fixed_length is None and (loss.aggregation or loss.objective) in ("fixed_length", "dr_grpo"):
        options["fixed_length"] = config.rollout.max_new_tokens
    if loss.correction.enabled:
        options["correction"] = ImportanceCorrection(**_without(loss.correction, "enabled"))
    if clashes := options.keys() & loss.options.keys():
        raise ValueError(f"loss.options is for the objective's own options, and {min(clashes)!r} is not one")
    return options | loss.options | {"ref_model": reference if loss.kl_to_ref_coeff else None}


def make_buffer(config: Config, advantage: MCAdvantage) -> ReplayBuffer:
    if config.replay.enabled:
        return SSRReplayBuffer(transform=advantage, seed=config.seed, **_without(config.replay, "enabled"))
    return ReplayBuffer(storage=LazyStackStorage(_UNBOUNDED_ROWS), transform=advantage)


def make_eval_collector(
    config: Config, model: nn.Module, tokenizer: Any, prompts: Prompts
) -> SyncLLMCollector | None:
    """Answers every held-out prompt once a batch, greedily, without touching the training's generators."""
    if not prompts:
        return None
    sizes: dict[str, Any] = {"group_size": 1, "prompts_per_batch": len(prompts), "shuffle": False}
    env = LLMEnv(prompts, tokenizer, **env_options(config) | sizes)
    greedy: dict[str, Any] = {"temperature": 0}
    policy = TransformersPolicy(model, tokenizer, **policy_options(config) | greedy)
    return SyncLLMCollector(TransformedEnv(env, make_transforms(config, prompts, evaluation=True)), policy)


def make_parts(config: Config) -> dict[str, Any]:
    """The keywords of `train`, as the command makes them."""
    prompts, held_out = load_splits(config)
    advantage = MCAdvantage(config.rollout.group_size, **advantage_options(config))
    model, tokenizer = load_model(config)
    reference = make_reference(config, model)
    env = TransformedEnv(
        LLMEnv(prompts, tokenizer, **env_options(config)), make_transforms(config, prompts, reference)
    )
    policy = TransformersPolicy(model, tokenizer, **policy_options(config))
    lr, decay = config.train.lr, config.train.weight_decay
    return {
        "collector": SyncLLMCollector(env, policy),
        "buffer": make_buffer(config, advantage),
        "loss": GRPOLoss(model, **loss_options(config, reference)),
        "optimizer": torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=decay, fused=True),
        "eval_collector": make_eval_collector(config, model, tokenizer, held_out),
    }


def _without(section: Any, *names: str) -> dict[str, Any]:
    return {name: value for name, value in asdict(section).items() if name not in names}
