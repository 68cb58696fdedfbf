"""Tries what a config asks for without the model's weights, which can take minutes to arrive."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torchrl.envs import Compose, TransformedEnv
from transformers import set_seed

from ...data.advantage import MCAdvantage
from ...data.prompts.mixed import of_task
from ...envs.llm_env import LLMEnv
from ...envs.prompt_order import PromptOrder
from ...envs.transforms.templates import check_columns
from ...objectives.aggregation import find_aggregation
from ...objectives.objectives import BUILT_IN
from ...rewards.runner import RewardRunner, blank_sample
from ...tasks.task import Prompts
from ...utils.checks import require_extra
from ...utils.functions import gives_verdict, load_object
from ..config.mixture import each_task, naming, share_of, tasks_of
from ..config.schema import Config
from ..config.validation import check_for_training
from ..distillation.signals import check_signals
from ..distillation.teacher import check_teacher
from ..distributed import is_leader, rank_count
from ..logs.terminal import printable
from ..runs.callbacks import Callback
from .data import interaction_of, load_splits
from .env import chat_format_options, check_orders, dialogue_transforms, make_transforms
from .expected_memory import expected_memory
from .loss import formula_of, loss_options
from .model import check_for_ranks, find_device, load_tokenizer
from .rewards import reward_options
from .sampler.lengths import check_given_length
from .sampler.notices import sampling_notices
from .sampler.survey import gpu_plan


def rehearse(config: Config, prompts: Prompts) -> None:
    """Raise for a mistake in the loss, the rewards, the templates or the devices, and load no weights.

    If there is none, print the memory that the learner is expected to need, the plan of who gets which GPU,
    and the sampling settings that the run adds or does not follow.
    """
    if not is_leader():
        return
    _try_all(config, prompts, rank_count())
    # A script may bring a model of its own. If the config's is at fault, loading it will say so.
    with suppress(Exception):
        print(expected_memory(config, rank_count()).line(), flush=True)
    for line in _announcements(config, None):
        print(line, flush=True)


def dry_run(config: Config, advantage: MCAdvantage, ranks: int | None) -> Iterator[str]:
    """Yield the lines of `train --dry-run`. The memory comes first, since it needs no data and no GPU."""
    yield from expected_memory(config, ranks or rank_count()).table()
    prompts, held_out = load_splits(config)
    _try_all(config, prompts, ranks or rank_count())
    try_estimators(config, prompts, advantage)
    yield from _announcements(config, ranks)
    for name in config.mixture:
        counts = f"{len(of_task(prompts, name)):,} prompts to train on, and {len(of_task(held_out, name)):,}"
        yield f"The task {name} gets {share_of(config, name):.1%} of the groups: {counts} held out."
    yield f"No mistake was found. Prompts: {len(prompts):,} to train on, and {len(held_out):,} held out."


def _announcements(config: Config, ranks: int | None) -> Iterator[str]:
    plan = gpu_plan(config, ranks)
    yield from plan.lines
    for warning in plan.warnings:
        warnings.warn(warning, stacklevel=3)
    yield from sampling_notices(config)


def _try_all(config: Config, prompts: Prompts, ranks: int) -> None:
    check_for_training(config)
    if ranks > 1:
        check_for_ranks(config)
    _try_hardware(config)
    _try_packages(config)
    try_transforms(config, prompts)
    _try_loss(config)
    _try_loop(config)
    check_orders(config, prompts)
    tokenizer = load_tokenizer(config)
    if config.teacher.name is not None:
        _try_teacher(config, prompts, tokenizer)
    for name, own in each_task(config):
        with naming(name):
            _try_templates(own, tokenizer, of_task(prompts, name))


def _try_teacher(config: Config, prompts: Prompts, tokenizer: Any) -> None:
    if not formula_of(config).needs_teacher:
        raise ValueError("teacher.name has no effect with loss.distill_coeff=0")
    check_teacher(config, tokenizer)
    for line in check_signals(config, prompts):
        print(printable(line), flush=True)


def _try_hardware(config: Config) -> None:
    find_device(config.model.device, "model.device")
    # Workers may have other devices than this process.
    if config.mode == "sync":
        find_device(config.rollout.device or "cpu", "rollout.device")
        find_device(config.model.reference_device or "cpu", "model.reference_device")


def _try_packages(config: Config) -> None:
    """Require the extras that nothing would ask for until the weights load, or after that."""
    if config.model.load_in_4bit:
        require_extra("4bit", "model.load_in_4bit")
    if config.teacher.load_in_4bit:
        require_extra("4bit", "teacher.load_in_4bit")
    if config.ray.enabled:
        require_extra("ray", "collecting with Ray")
    # Workers on Ray may have other packages than this process.
    if config.rollout.backend == "vllm" and not config.vllm.urls and not config.ray.enabled:
        require_extra("vllm", "sampling with vLLM")


def _try_loss(config: Config) -> None:
    loss, formula = config.loss, formula_of(config)
    find_aggregation(
        loss.aggregation or formula.objective.aggregation, loss_options(config, None)["fixed_length"]
    )
    if loss.objective in BUILT_IN:  # These check their options when called. A user's may need its device.
        formula.objective.function(
            *torch.zeros(3, 1), **dict.fromkeys(formula.objective.needs.inputs, torch.zeros(1))
        )
    if config.model.reference_device and not (formula.needs_reference or config.scoring.kl_coeff):
        raise ValueError("model.reference_device has no effect without a KL term, or the input ref_log_prob")


def _try_loop(config: Config) -> None:
    """Import the user's callbacks, orders and scheduler and check their types, without constructing them."""
    kinds: list[tuple[str | None, type]] = [(spec, Callback) for spec in config.callbacks]
    kinds += [(own.data.order, PromptOrder) for _, own in each_task(config) if ":" in (own.data.order or "")]
    for spec, kind in [*kinds, (config.train.scheduler, object)]:
        if spec is not None and isinstance(found := load_object(spec), type) and not issubclass(found, kind):
            raise ValueError(f"{spec} must be a subclass of {kind.__name__}")


def try_estimators(config: Config, prompts: Prompts, advantage: MCAdvantage) -> None:
    """Refuse an estimator that asks for an unknown reward or column. The env must come from the config."""
    for name, own in tasks_of(config).items():
        with naming(name):
            try_estimators(own, of_task(prompts, name), advantage)
    if not prompts or config.mixture:
        return
    interaction = interaction_of(config)
    names = [
        *prompts[0],
        *["interaction"] * bool(interaction),
        *["agent"] * bool(config.agent),
        *["correct"] * bool(interaction and gives_verdict(interaction)),
        *["kl"] * bool(config.scoring.kl_coeff),
    ]
    with warnings.catch_warnings(action="ignore"):  # `rehearse` has given them.
        options = reward_options(config, prompts)
    if options is not None:
        runner = RewardRunner(**options)
        names += [*runner.part_names, *["correct"] * runner.has_verdict]
    advantage._check_names(names)


def try_transforms(config: Config, prompts: Prompts, evaluation: bool = False) -> None:
    set_seed(config.seed % 2**32)  # The user's files are first run here, and may draw numbers.
    make_transforms(config, prompts, evaluation=evaluation)
    for name, own in each_task(config):
        with naming(name):
            check_columns(own.prompt.template, own_prompts := of_task(prompts, name))
            if (options := reward_options(own, own_prompts)) is not None:
                RewardRunner(**options).check(blank_sample(own_prompts[0]))


def _try_templates(config: Config, tokenizer: Any, prompts: Prompts) -> None:
    env = LLMEnv(
        prompts,
        tokenizer,
        max_prompt_tokens=config.data.max_prompt_tokens,
        seed=config.seed,
        **chat_format_options(config),
    )
    # An interaction would begin a game, which may take more than this process has.
    TransformedEnv(env, Compose(*dialogue_transforms(config, interactive=False))).reset()
    check_given_length(config, tokenizer, prompts)
