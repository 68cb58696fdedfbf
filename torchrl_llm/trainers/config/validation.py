"""Refuses a config that cannot work, by its keys' names and before anything slow is loaded."""

import os
import warnings
from dataclasses import asdict
from operator import attrgetter
from typing import Any

from ...modules.cpu.names import parse_kernels
from ...rewards.answers import FORMATS
from ...utils.checks import (
    check_choice,
    check_count,
    check_number,
    check_staleness,
    check_truncation,
)
from ..factories.data import answer_format, has_tools, interaction_of, task_of, uses_tasks_reward
from ..factories.rewards import make_judge
from .implied import compares_rewards, drops_episodes, has_turns, staleness, words_prompts
from .mixture import NoEffect, check_mixture
from .schema import Config

_COUNTS = (
    "data.max_prompt_tokens scoring.workers rollout.prompts rollout.max_new_tokens rollout.micro_batch_size "
    "rollout.micro_batch_tokens replay.capacity replay.clear_every loss.fixed_length train.steps "
    "train.epochs train.updates_per_epoch train.micro_batch_size train.micro_batch_tokens "
    "train.forward_micro_batch_size train.forward_micro_batch_tokens eval.prompts rollout.max_turns "
    "rollout.max_context_tokens rethink.max_rounds lora.rank lora.alpha eval.max_new_tokens workers.count "
    "workers.update_every workers.max_groups workers.threads ray.cpus checkpoint.keep images.max_pixels"
)
_COUNTS_FROM_ZERO = (
    "seed advantage.max_refills replay.max_age eval.every train.warmup_steps vllm.servers max_staleness "
    "eval.samples workers.max_restarts checkpoint.every log.groups vllm.retries"
)
_POSITIVE = (
    "scoring.timeout rollout.temperature train.max_grad_norm rollout.tool_timeout eval.temperature "
    "vllm.timeout vllm.start_timeout rollout.interaction_timeout workers.timeout teacher.timeout"
)
_NOT_NEGATIVE = (
    "scoring.kl_coeff replay.alpha loss.kl_to_ref_coeff loss.kl_to_inference_coeff loss.entropy_coeff "
    "train.lr train.weight_decay loss.likelihood_coeff rethink.probability ray.gpus loss.distill_coeff"
)


def validate(config: Config) -> None:
    check_mixture(config, _validate_task) if config.mixture else _validate_task(config)


def _validate_task(config: Config) -> None:
    def given(keys: str) -> list[tuple[str, Any]]:
        return [(key, value) for key in keys.split() if (value := attrgetter(key)(config)) is not None]

    for key, value in given(_COUNTS):
        check_count(key, value)
    for key, value in given(_COUNTS_FROM_ZERO):
        check_count(key, value, minimum=0)
    for key, value in given(_POSITIVE):
        check_number(key, value, above=0)
    for key, value in given(_NOT_NEGATIVE):
        check_number(key, value)
    task_of(config)
    check_choice("mode", config.mode, ["sync", "async"])
    check_choice("rollout.backend", config.rollout.backend, ["transformers", "vllm"])
    check_choice("model.precision", config.model.precision, ["fp32", "bf16"])
    parse_kernels(config.model.cpu_kernels, "model.cpu_kernels")
    check_choice("scoring.completions", config.scoring.completions, ["auto", "text", "messages"])
    make_judge(config)
    check_choice("lora.export", config.lora.export, ["merged", "adapter"])
    check_choice("train.decay", config.train.decay, ["constant", "linear", "cosine"])
    check_choice("vllm.transfer", config.vllm.transfer, ["files", "nccl", "ipc"])
    check_choice("workers.transfer", config.workers.transfer, ["shared", "nccl", "gloo"])
    _check_sizes(config)
    _check_sampling(config)
    _check_source(config)
    _check_teacher(config)
    _check_switches(config)
    _check_images(config)
    _check_rethinking(config)
    _check_dialogue(config)
    _check_hardware(config)
    _check_workers(config)
    _check_records(config)


def _check_sizes(config: Config) -> None:
    if config.rollout.group_size < 2 - (config.teacher.name is not None):
        raise ValueError("rollout.group_size must be at least 2: an advantage compares samples of one prompt")
    if config.data.order is not None and not config.data.shuffle:
        raise ValueError("data.shuffle has no effect beside data.order, which chooses every prompt")
    penalty = config.scoring.length_penalty
    if config.advantage.estimator == "maxrl" and (penalty or config.scoring.kl_coeff):
        key = "scoring.length_penalty" if penalty else "scoring.kl_coeff"
        raise ValueError(f"advantage.estimator=maxrl takes no negative returns, which {key} gives")
    if penalty and penalty[0] >= config.rollout.max_new_tokens and not has_turns(config):
        raise ValueError("scoring.length_penalty has no effect: it starts past rollout.max_new_tokens")
    episodes = config.rollout.prompts * config.rollout.group_size
    if config.train.updates_per_epoch > episodes:
        raise ValueError(f"train.updates_per_epoch is more than the {episodes} episodes of a batch")
    # A refill can bring a whole rollout when just one episode is missing.
    most = 2 * episodes if drops_episodes(config) and config.advantage.max_refills else episodes
    if config.replay.enabled and config.replay.capacity < most:
        raise ValueError(f"replay.capacity must hold one step's {most} rows, not {config.replay.capacity}")


def _check_sampling(config: Config) -> None:
    rollout = config.rollout
    check_truncation(rollout.top_k, rollout.top_p, "rollout.")
    check_truncation(config.eval.top_k, config.eval.top_p, "eval.")
    if rollout.top_k == 1:
        raise ValueError("rollout.top_k=1 is greedy: a group's samples would be alike, and have no gradient")
    of_graphs = "rollout.backend=transformers; for vLLM there is vllm.options.enforce_eager"
    needs = [
        ("rollout.lockstep", config.mode == "sync", "mode=sync: a worker's episodes never wait for others"),
        ("rollout.cuda_graphs", rollout.backend == "transformers", of_graphs),
    ]
    _check_needs(config, needs)


def check_for_training(config: Config) -> None:
    """Refuse settings that are valid for `eval` or `sample`, but not for a command that trains."""
    if config.model.load_in_4bit and not config.lora.enabled:
        raise ValueError("model.load_in_4bit needs lora.enabled=true: 4-bit weights cannot be trained")
    needs = [(bool(config.eval.samples), "eval.samples"), (config.eval.every != 0, "an eval.every above 0")]
    _check_needs(config, [("eval.top_k eval.top_p", *need) for need in needs])
    if config.eval.samples is None and config.eval.temperature != Config().eval.temperature:
        warnings.warn(  # Released runs have such configs, and must still resume.
            "eval.temperature has no effect without eval.samples, since a run's evaluations are greedy",
            stacklevel=2,
        )


def _check_images(config: Config) -> None:
    check_choice("images.train", config.images.train, ["none", "projector", "all"])
    keys = "images.max_pixels images.options images.train images.fetch_urls"
    _check_needs(config, [(keys, config.images.enabled is not False, "images.enabled")])


def _check_source(config: Config) -> None:
    for key, model in (("model", config.model), ("teacher", config.teacher)):
        if model.revision == "":
            raise ValueError(f"{key}.revision must be a branch, a tag or a commit, or null")
        if model.revision is not None and os.path.isdir(model.name or ""):
            raise ValueError(f"{key}.revision is for the hub, and {model.name} is a folder: set it to null")
    for name in sorted(config.vllm.options.keys() & {"revision", "code_revision", "tokenizer_revision"}):
        raise ValueError(f"vllm.options.{name} has no effect on the learner's weights: set model.revision")


def _check_teacher(config: Config) -> None:
    teacher, loss, rollout = config.teacher, config.loss, config.rollout
    check_choice("loss.distill_estimator", loss.distill_estimator, ["sampled", "full"])
    if teacher.name == "":
        raise ValueError("teacher.name must be a hub id or a folder, or null")
    has_teacher, is_served = teacher.name is not None, teacher.url is not None
    needs = [
        (" ".join(f"teacher.{name}" for name in asdict(teacher)), has_teacher, "teacher.name"),
        (
            "loss.distill_coeff" * bool(loss.distill_coeff) + " loss.distill_estimator",
            has_teacher,
            "teacher.name",
        ),
        ("teacher.timeout", is_served, "teacher.url"),
        (
            "teacher.revision teacher.device teacher.load_in_4bit teacher.trust_remote_code",
            not is_served,
            "a teacher that is loaded here, in place of teacher.url",
        ),
        (
            "advantage.estimator" * (config.advantage.estimator != "none"),
            rollout.group_size > 1,
            "a rollout.group_size of 2 or more",
        ),
        ("teacher.template", words_prompts(config), "plain prompts: no agent, and prompt.templated=false"),
    ]
    _check_needs(config, needs)
    has_signal = has_teacher or loss.likelihood_coeff or _has_own_loss(config)
    if config.advantage.estimator == "none" and not has_signal:
        raise ValueError("with advantage.estimator=none, nothing is trained without a teacher.name")
    if not compares_rewards(config):
        check_without_advantages(config, "advantages: a rollout.group_size of 2 or more, and an estimator")
    is_plain = rollout.temperature == 1 and rollout.top_k is None and rollout.top_p == 1
    if is_served and not (is_plain and loss.distill_estimator == "sampled"):
        raise ValueError(
            "a teacher at teacher.url gives the plain log-prob of each sampled token and no more, so it "
            "needs loss.distill_estimator=sampled, rollout.temperature=1, and no rollout.top_k or top_p"
        )


def check_without_advantages(config: Config, need: str, further_keys: str = "") -> None:
    """Refuse what acts only through advantages. A user's own loss may use its options without any."""
    keys = "advantage.batch_estimator advantage.drop_flat_groups replay.enabled scoring.kl_coeff"
    of_objective = "loss.options loss.correction.enabled"
    _check_needs(
        config, [(f"{keys} {further_keys}", False, need), (of_objective, _has_own_loss(config), need)]
    )


def _has_own_loss(config: Config) -> bool:
    return bool(config.loss.terms or config.loss.subclass or ":" in config.loss.objective)


def _check_switches(config: Config) -> None:
    for key in ("replay", "loss.correction", "rethink", "lora", "ray"):
        section = attrgetter(key)(config)
        defaults = asdict(type(section)())
        changed = [name for name, value in asdict(section).items() if value != defaults[name]]
        if changed and not section.enabled:
            raise ValueError(f"{key}.{changed[0]} has no effect without {key}.enabled=true")
    if config.advantage.max_refills != Config().advantage.max_refills and not drops_episodes(config):
        raise ValueError("advantage.max_refills has no effect without drop_flat_groups or drop_truncated")


def _check_rethinking(config: Config) -> None:
    rethink = config.rethink
    check_choice("rethink.role", rethink.role, ["assistant", "user"])
    check_choice("eval.rethink", config.eval.rethink, ["never", "blind", "with_answer"])
    if ":" not in rethink.when:
        check_choice("rethink.when", rethink.when, ["finished", "wrong", "file.py:function"])
    if config.eval.rethink == "blind" and rethink.when == "wrong":
        raise ValueError("rethink.when=wrong sees the answer, which only eval.rethink=with_answer allows")
    if rethink.probability > 1:
        raise ValueError(f"rethink.probability must be at most 1, not {rethink.probability}")
    if rethink.role == "user" and rethink.cut_answer:
        raise ValueError("rethink.cut_answer=true needs rethink.role=assistant")
    if rethink.enabled and interaction_of(config) is not None:
        raise ValueError("rethink.enabled cannot go with an interaction, which could not take a move back")


def _check_dialogue(config: Config) -> None:
    check_choice("prompt.thinking", config.prompt.thinking or "none", [*FORMATS, "none"])
    if "" in config.rollout.stop:
        raise ValueError("rollout.stop must hold strings that are not empty")
    if config.agent is not None and (has_tools(config) or interaction_of(config) or config.rethink.enabled):
        raise ValueError(
            "an agent makes all turns itself: it cannot go with tools, an interaction or rethinking"
        )
    if has_turns(config) and config.agent is None and config.rollout.max_turns < 2:
        raise ValueError("rollout.max_turns must be at least 2 for tools, an interaction or rethinking")
    has_files = config.data.train is not None or config.data.eval is not None
    needs = [
        ("prompt.instruction prompt.prefill", answer_format(config) is not None, "prompt.thinking"),
        ("loss.likelihood_coeff eval.rethink", config.rethink.enabled, "rethink.enabled=true"),
        (
            "rollout.max_turns rollout.max_context_tokens",
            has_turns(config),
            "tools, an interaction, an agent or rethinking",
        ),
        ("data.order_options", config.data.order is not None, "data.order"),
        ("loss.term_coeffs", bool(config.loss.terms), "loss.terms"),
        (
            "rollout.interaction_timeout",
            bool(interaction_of(config) or config.agent),
            "an interaction or an agent",
        ),
        ("rollout.agent_host", config.agent is not None, "an agent"),
        ("prompt.prefill prompt.templated", config.agent is None, "prompts that no agent words"),
        ("rollout.tool_timeout", has_tools(config), "tools"),
        ("data.prompt_column data.answer_column", has_files, "data.train"),
        (
            "scoring.weights scoring.timeout scoring.workers scoring.length_penalty scoring.completions",
            config.reward is not None or uses_tasks_reward(config),
            "a reward beside the interaction",
        ),
    ]
    _check_needs(config, needs)


def _check_hardware(config: Config) -> None:
    vllm, uses_vllm = config.vllm, config.rollout.backend == "vllm"
    if vllm.servers and vllm.urls:
        raise ValueError("give vllm.servers, to start some, or vllm.urls, of running ones, but not both")
    if vllm.servers and vllm.gpus and len(vllm.gpus) != vllm.servers:
        raise ValueError(f"vllm.gpus must have one entry for each of the {vllm.servers} servers")
    _check_engine_options(config)
    of_servers = "vllm.transfer vllm.weights_dir vllm.timeout vllm.retries"
    needs = [
        ("vllm.servers vllm.urls vllm.options", uses_vllm, "rollout.backend=vllm"),
        (of_servers, bool(vllm.servers or vllm.urls), "vllm.servers or vllm.urls"),
        ("vllm.gpus vllm.host vllm.start_timeout", bool(vllm.servers), "vllm.servers"),
        ("vllm.trainer_address", vllm.transfer == "nccl", "vllm.transfer=nccl"),
        ("rollout.device", not uses_vllm, "rollout.backend=transformers; for vLLM there is vllm.gpus"),
        ("model.reference_device", _may_need_reference(config), "a KL term"),
        ("train.decay", config.train.warmup_steps < config.train.steps, "steps after the warm-up"),
    ]
    _check_needs(config, needs)


def _check_engine_options(config: Config) -> None:
    """Check the entries of `vllm.options` that the plan of GPUs reads. vLLM checks the rest."""
    vllm = config.vllm
    if vllm.urls and vllm.options:
        raise ValueError("vllm.options has no effect on vllm.urls, whose servers are running already")
    if "sleep" in vllm.options and vllm.servers:
        raise ValueError("vllm.options.sleep has no effect with vllm.servers, which keep their memory")
    for name in sorted(
        vllm.options.keys() & {f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data")}
    ):
        check_count(f"vllm.options.{name}", vllm.options[name])
    if (name := "gpu_memory_utilization") in vllm.options:
        check_number(f"vllm.options.{name}", vllm.options[name], above=0)
        if vllm.options[name] > 1:
            raise ValueError(f"vllm.options.{name} must be at most 1, not {vllm.options[name]}")


def _may_need_reference(config: Config) -> bool:
    """Whether a user's own objective or term asks for one is known only once its file has loaded."""
    loss = config.loss
    return bool(loss.kl_to_ref_coeff or config.scoring.kl_coeff or loss.terms or ":" in loss.objective)


def _check_workers(config: Config) -> None:
    workers, is_async = config.workers, config.mode == "async"
    if config.max_staleness and not is_async:
        raise ValueError("max_staleness has no effect without mode=async")
    needs = [
        (" ".join(f"workers.{name}" for name in asdict(workers)) + " ray.enabled", is_async, "mode=async"),
        ("workers.threads workers.gpus workers.weights_dir", not config.ray.enabled, "ray.enabled=false"),
        ("workers.weights_dir", workers.transfer == "shared", "workers.transfer=shared"),
    ]
    _check_needs(config, needs)
    check_staleness(staleness(config), workers.update_every, "workers.update_every")
    if workers.gpus and len(workers.gpus) != workers.count:
        raise ValueError(f"workers.gpus must have one entry for each of the {workers.count} workers")
    if workers.count > 1 and (config.vllm.urls or config.vllm.gpus):
        raise ValueError(
            "workers cannot share vllm.urls or vllm.gpus: one worker drives any number of servers"
        )
    as_files = (config.vllm.servers or config.vllm.urls) and config.vllm.transfer == "files"
    if workers.transfer != "shared" and as_files and not config.lora.enabled:
        raise ValueError(
            f"with workers.transfer={workers.transfer}, weights would still reach the servers as files: set "
            "vllm.transfer too"
        )


def _check_records(config: Config) -> None:
    needs = [
        ("checkpoint.keep checkpoint.keep_best", config.checkpoint.every > 0, "a checkpoint.every above 0"),
        ("log.wandb_project", config.log.wandb, "log.wandb=true"),
        ("run.resume", config.run.dir is not None, "run.dir"),
        ("eval.temperature eval.top_k eval.top_p", config.eval.samples != 0, "eval.samples"),
    ]
    _check_needs(config, needs)


def _check_needs(config: Config, needs: list[tuple[str, bool, str]]) -> None:
    """Refuse a changed key whose need is not met. Each entry is (keys, whether it is met, what it is)."""
    for keys, met, need in needs:
        for key in keys.split():
            if not met and attrgetter(key)(config) != attrgetter(key)(Config()):
                raise NoEffect(f"{key} has no effect without {need}", key)
