"""From sections of a config to the parts of a run. A script can use some, and make the rest itself."""

from dataclasses import asdict
from typing import Any

import torch
from torch import nn
from torchrl.data import LazyStackStorage, ReplayBuffer
from torchrl.envs import TransformedEnv

from ..collectors.sync import SyncLLMCollector
from ..data.advantage import MCAdvantage
from ..data.ssr_buffer import SSRReplayBuffer
from ..envs.llm_env import LLMEnv
from ..modules._base_policy import BasePolicy
from ..objectives.correction import ImportanceCorrection
from ..objectives.grpo import GRPOLoss
from ..tasks.task import Prompts
from ._env_setup import env_options as env_options
from ._env_setup import make_transforms as make_transforms
from ._model_setup import load_model as load_model
from ._model_setup import make_reference as make_reference
from ._model_setup import reference_is_the_learner
from ._policy_setup import make_policy as make_policy
from ._scoring_setup import load_splits as load_splits
from .config import Config

_UNBOUNDED_ROWS = 1 << 30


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
    is_separate = loss.kl_to_ref_coeff and not reference_is_the_learner(config)
    return options | loss.options | {"ref_model": reference if is_separate else None}


def make_buffer(config: Config, advantage: MCAdvantage) -> ReplayBuffer:
    if config.replay.enabled:
        return SSRReplayBuffer(transform=advantage, seed=config.seed, **_without(config.replay, "enabled"))
    return ReplayBuffer(storage=LazyStackStorage(_UNBOUNDED_ROWS), transform=advantage)


def make_optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=config.train.lr, weight_decay=config.train.weight_decay, fused=True)


def make_eval_collector(
    config: Config, policy: BasePolicy, tokenizer: Any, prompts: Prompts
) -> SyncLLMCollector | None:
    """Answers every held-out prompt once a batch, greedily, without touching the training's generators."""
    if not prompts:
        return None
    sizes: dict[str, Any] = {"group_size": 1, "prompts_per_batch": len(prompts), "shuffle": False}
    env = LLMEnv(prompts, tokenizer, **env_options(config) | sizes)
    return SyncLLMCollector(
        TransformedEnv(env, make_transforms(config, prompts, evaluation=True)), policy.greedy()
    )


def make_parts(config: Config) -> dict[str, Any]:
    """The keywords of `train`, as the command makes them."""
    prompts, held_out = load_splits(config)
    advantage = MCAdvantage(config.rollout.group_size, **advantage_options(config))
    model, tokenizer = load_model(config)
    reference = make_reference(config, model)
    env = TransformedEnv(
        LLMEnv(prompts, tokenizer, **env_options(config)), make_transforms(config, prompts, reference)
    )
    loss = GRPOLoss(model, **loss_options(config, reference))
    policy = make_policy(config, model, tokenizer)  # Last, since an engine takes long to start.
    return {
        "collector": SyncLLMCollector(env, policy),
        "buffer": make_buffer(config, advantage),
        "loss": loss,
        "optimizer": make_optimizer(config, model),
        "eval_collector": make_eval_collector(config, policy, tokenizer, held_out),
    }


def _without(section: Any, *names: str) -> dict[str, Any]:
    return {name: value for name, value in asdict(section).items() if name not in names}
