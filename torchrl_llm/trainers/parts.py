"""From sections of a config to the parts of a run. A script can use some, and make the rest itself."""

import copy
import json
import random
from dataclasses import asdict
from typing import Any

import torch
from torch import nn
from torchrl.data import LazyStackStorage, ReplayBuffer
from torchrl.envs import Compose, Transform, TransformedEnv
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..collectors.sync import SyncLLMCollector
from ..data.advantage import MCAdvantage
from ..data.ssr_buffer import SSRReplayBuffer
from ..envs.kl_reward import KLReward
from ..envs.llm_env import LLMEnv
from ..envs.reward import Reward
from ..envs.templates import PromptTemplate
from ..modules.policy import TransformersPolicy
from ..objectives.correction import ImportanceCorrection
from ..objectives.grpo import GRPOLoss
from ..tasks.registry import get_task
from ..tasks.task import Prompts
from .config import Config

_UNBOUNDED_ROWS = 1 << 30


def load_model(config: Config) -> tuple[Any, Any]:
    """The model and its tokenizer. Weights are fp32, in which small updates don't round away."""
    device = _find_device(config.model.device)
    torch.manual_seed(config.seed)
    try:
        tokenizer = AutoTokenizer.from_pretrained(config.model.name)
        model = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"model.name={config.model.name} did not load: {str(error).splitlines()[0]}"
        ) from error
    return model.to(device), tokenizer


def _find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"model.device={name} is not available: {str(error).splitlines()[0]}") from None


def load_splits(config: Config) -> tuple[Prompts, Prompts]:
    """Training and held-out prompts, which never overlap. The held-out ones don't depend on the seed."""
    task, count = get_task(config.task), config.eval.prompts
    training = task.prompts("train", config.data.train)
    if config.eval.every == 0:
        return training, []
    if config.data.train is not None and config.data.eval is None:
        held_out = random.Random(0).sample(training, min(count, len(training) // 2))
    else:
        held_out = task.prompts("eval", config.data.eval)[:count]
    seen = {json.dumps(prompt["prompt"], default=str) for prompt in held_out}
    training = [prompt for prompt in training if json.dumps(prompt["prompt"], default=str) not in seen]
    if not training or not held_out:
        raise ValueError(
            "too few prompts to both train and hold some out: set another data.eval, or eval.every=0"
        )
    return training, held_out


def make_reference(config: Config, model: nn.Module) -> nn.Module | None:
    """A frozen copy of the model as it is now, if a KL term needs one."""
    needed = config.loss.kl_to_ref_coeff or config.scoring.kl_coeff
    return copy.deepcopy(model).requires_grad_(False) if needed else None


def make_transforms(config: Config, reference: nn.Module | None = None) -> Transform:
    """The task's template and reward, with the config's changes. Given a reference, also the KL reward."""
    task, prompt, scoring = get_task(config.task), config.prompt, config.scoring
    transforms = [
        PromptTemplate(
            task.template if prompt.template is None else prompt.template,
            system=task.system if prompt.system is None else prompt.system or None,
        ),
        Reward(
            config.reward or task.rewards,
            weights=None if config.reward else task.weights,
            correct=task.correct,
            length_penalty=scoring.length_penalty,
            timeout=scoring.timeout,
            workers=scoring.workers,
        ),
    ]
    if reference is not None and scoring.kl_coeff:
        size, tokens = config.train.forward_micro_batch_size, config.train.forward_micro_batch_tokens
        if size is None and tokens is None:
            size, tokens = config.train.micro_batch_size, config.train.micro_batch_tokens
        transforms.append(
            KLReward(reference, coeff=scoring.kl_coeff, micro_batch_size=size, micro_batch_tokens=tokens)
        )
    return Compose(*transforms)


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
    limit = config.data.max_prompt_tokens
    env = LLMEnv(prompts, tokenizer, prompts_per_batch=len(prompts), shuffle=False, max_prompt_tokens=limit)
    options = policy_options(config)
    options["temperature"] = 0
    policy = TransformersPolicy(model, tokenizer, **options)
    return SyncLLMCollector(TransformedEnv(env, make_transforms(config)), policy)


def make_parts(config: Config) -> dict[str, Any]:
    """The keywords of `train`, as the command makes them."""
    prompts, held_out = load_splits(config)
    advantage = MCAdvantage(config.rollout.group_size, **advantage_options(config))
    model, tokenizer = load_model(config)
    reference = make_reference(config, model)
    env = LLMEnv(
        prompts,
        tokenizer,
        group_size=config.rollout.group_size,
        prompts_per_batch=config.rollout.prompts,
        max_prompt_tokens=config.data.max_prompt_tokens,
        seed=config.seed,
    )
    policy = TransformersPolicy(model, tokenizer, **policy_options(config))
    lr, decay = config.train.lr, config.train.weight_decay
    return {
        "collector": SyncLLMCollector(TransformedEnv(env, make_transforms(config, reference)), policy),
        "buffer": make_buffer(config, advantage),
        "loss": GRPOLoss(model, **loss_options(config, reference)),
        "optimizer": torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=decay, fused=True),
        "eval_collector": make_eval_collector(config, model, tokenizer, held_out),
    }


def _without(section: Any, *names: str) -> dict[str, Any]:
    return {name: value for name, value in asdict(section).items() if name not in names}
