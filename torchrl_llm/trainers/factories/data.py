"""From a config to its training and held-out prompts. This module loads without torch."""

import itertools
import random
import warnings
from pathlib import Path
from typing import Any

from ...data.prompts.columns import folded
from ...data.prompts.load import load_prompts
from ...data.prompts.mixed import joined
from ...tasks.problems import columns_of, distinct, text_of, without
from ...tasks.references import grade_references
from ...tasks.registry import get_task
from ...tasks.task import Prompts, Task
from ...utils.functions import Function
from ..config.mixture import naming, tasks_of
from ..config.schema import Config


def task_of(config: Config) -> Task:
    return get_task(config.task, config.task_options)


def interaction_of(config: Config) -> Function | None:
    """The config's interaction, or its task's."""
    own = task_of(config).interaction
    if own is not None and config.interaction is not None:
        raise ValueError(f"interaction cannot go with task={config.task}, which has one of its own")
    return own or config.interaction


def has_tools(config: Config) -> bool:
    return bool(config.tools or task_of(config).tools)


def column_options(config: Config) -> dict[str, Any]:
    return {"prompt_column": config.data.prompt_column, "answer_column": config.data.answer_column}


def with_all_columns(config: Config, prompts: Prompts) -> Prompts:
    """Give every row every column, with None where it has no value.

    The columns that `data.prompt_column` and `data.answer_column` name are also kept under those names.
    """
    absent = dict.fromkeys(name for prompt in prompts for name in prompt)
    names = {"prompt": config.data.prompt_column, "answer": config.data.answer_column}
    aliases = {name: key for key, name in names.items() if name and folded(name) != key}
    return [absent | {name: prompt.get(key) for name, key in aliases.items()} | prompt for prompt in prompts]


def load_split(config: Config, split: str, checked: bool = True) -> Prompts:
    task, source = task_of(config), getattr(config.data, split)
    if source is None:
        return task.prompts(split, fetch_urls=config.images.fetch_urls)
    options: dict[str, Any] = column_options(config) | {"fetch_urls": config.images.fetch_urls}
    prompts = load_prompts(source, **options)
    is_scored = uses_tasks_reward(config) and config.agent is None
    if (
        checked
        and is_scored
        and not has_only_teacher(config, prompts)
        and (problem := task._first_problem(prompts))
    ):
        raise ValueError(f"{source}, {problem}")
    return with_all_columns(config, prompts)


def has_only_teacher(config: Config, prompts: Prompts) -> bool:
    """Whether nothing rewards these prompts, which a run with a teacher allows.

    If the task can score some of them, those that it cannot are a mistake, as in any other run.
    """
    if config.teacher.name is None or config.reward or config.agent or interaction_of(config):
        return False
    task = task_of(config)
    return not task.rewards or all(task._first_problem([prompt]) for prompt in prompts)


def load_splits(config: Config) -> tuple[Prompts, Prompts]:
    """Training and held-out prompts, which share no problem. The held-out ones don't depend on the seed.

    Each held-out problem is there once. A warning tells of references that the task finds wrong themselves.
    A mixture's are as `mix_prompts` gives them, and no task trains on a problem that another holds out.
    """
    if config.mixture:
        return _load_mixed_splits(config)
    training = load_split(config, "train")
    held_out: Prompts = []
    if config.eval.every != 0:
        training, held_out = hold_out(config, training)
        if not training or not held_out:
            raise ValueError(
                "too few different prompts to hold some out: set another data.eval, or eval.every=0"
            )
        _check_held_out_is_scored(config, training, held_out)
        _check_same_placeholders(config, training, held_out)
        _warn_of_shared_texts(config, training, held_out)
        _warn_of_repeats(config, held_out)
    elif config.data.eval is not None:
        warnings.warn("data.eval is not read, since eval.every is 0", stacklevel=2)
    _grade_references(config, training + held_out)
    return training, held_out


def _check_held_out_is_scored(config: Config, training: Prompts, held_out: Prompts) -> None:
    """With a teacher, `data.eval` may lack answers only if the training prompts lack them too."""
    if config.data.eval and has_only_teacher(config, held_out) and not has_only_teacher(config, training):
        raise ValueError(f"{config.data.eval}, {task_of(config)._first_problem(held_out)}")


def _check_same_placeholders(config: Config, training: Prompts, held_out: Prompts) -> None:
    """`{Option A}` is plain text where there is no such column, so two files could be worded differently."""
    from ...envs.transforms.templates import columns_in  # It loads torch, unlike this module.

    first, second = (columns_in(config.prompt.template, own[0]) for own in (training, held_out))
    for name in sorted(first ^ second):
        raise ValueError(
            f"prompt.template has {{{name}}}, but the {'held-out' if name in first else 'training'} "
            "prompts lack that column"
        )


def _load_mixed_splits(config: Config) -> tuple[Prompts, Prompts]:
    training, held_out = {}, {}
    for name, own in tasks_of(config).items():
        with naming(name):
            training[name], held_out[name] = load_splits(own)
    for name, other in itertools.permutations(training, 2):
        training[name] = without(training[name], held_out[other])
        if not training[name]:
            raise ValueError(f"mixture.{name}: all its training prompts are held out by mixture.{other}")
    return joined(training), joined(held_out)


def load_held_out(config: Config) -> Prompts:
    """The held-out prompts of `load_splits`. Training prompts are loaded only if these come from them."""
    if config.mixture:
        by_task = {}
        for name, own in tasks_of(config).items():
            with naming(name):
                by_task[name] = load_held_out(own)
                if not by_task[name]:
                    raise ValueError("too few prompts to hold some out: set data.eval")
        return joined(by_task)
    held_out = hold_out(config, [] if has_eval_split(config) else load_split(config, "train"))[1]
    _warn_of_repeats(config, held_out)
    _grade_references(config, held_out)
    return held_out


def has_eval_split(config: Config) -> bool:
    is_the_tasks = config.data.train is None and "eval" in task_of(config).sources
    return config.data.eval is not None or is_the_tasks


def hold_out(config: Config, training: Prompts) -> tuple[Prompts, Prompts]:
    source = load_split(config, "eval") if has_eval_split(config) else training

    def choose(rows: Prompts) -> Prompts:
        if source is not training:
            return rows[: config.eval.prompts]
        return random.Random(0).sample(rows, min(config.eval.prompts, len(rows) // 2))

    held_out = choose(distinct(source))
    splits = without(training, held_out), held_out
    if not config.run.resume or config.run.dir is None:
        return splits
    # A run that began when rows were held out, and not problems, keeps the prompts that it has recorded.
    texts = set(map(text_of, rows := choose(source)))
    by_rows = [prompt for prompt in training if text_of(prompt) not in texts], rows
    if training and not by_rows[0]:  # No run could begin so. The prompts all have one text, as games' do.
        return splits
    return by_rows if by_rows != splits and _are_recorded(Path(config.run.dir), *by_rows) else splits


def _are_recorded(run: Path, training: Prompts, held_out: Prompts) -> bool:
    """Whether these are the prompts of the run in this folder. `training` may be empty, to pass it over."""
    from ..runs.folder import prompts_digest  # That package imports this module.
    from ..runs.record import read_record

    if not ((run := run.expanduser()) / "run.json").exists():
        return False
    recorded = read_record(run)["fingerprints"]
    splits = {"data.train": training, "data.eval": held_out}
    return all(recorded.get(key) == prompts_digest(rows) for key, rows in splits.items() if rows)


def _warn_of_shared_texts(config: Config, training: Prompts, held_out: Prompts) -> None:
    trained = {text_of(prompt): prompt for prompt in training}
    pairs = [(prompt, trained[text_of(prompt)]) for prompt in held_out if text_of(prompt) in trained]
    _warn_of_pairs(config, pairs, "training prompts")


def _warn_of_repeats(config: Config, held_out: Prompts) -> None:
    first: dict[str, Any] = {}
    pairs = [(prompt, first.setdefault(text_of(prompt), prompt)) for prompt in held_out]
    _warn_of_pairs(config, [pair for pair in pairs if pair[0] is not pair[1]], "other held-out prompts")


def _warn_of_pairs(config: Config, pairs: list[tuple[Any, Any]], others: str) -> None:
    """Warn of equal texts that count as different problems, unless the run may use their other columns."""
    if pairs and not (interaction_of(config) or config.agent) and config.prompt.template == "{prompt}":
        ours, theirs = map(columns_of, pairs[0])
        names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        warnings.warn(
            f"{len(pairs)} held-out prompts have the same text as {others}, and count as other "
            f"problems because their columns differ (in the first, {names}). If they are the same problems, "
            "remove the repeats or those columns",
            stacklevel=4,
        )


def _grade_references(config: Config, prompts: Prompts) -> None:
    task = task_of(config)
    if (not uses_tasks_reward(config) and config.reward is None) or task._first_problem(prompts):
        return  # The task gives no verdict in this run.
    if report := grade_references(task, prompts, answer_format(config)).describe(config.task):
        warnings.warn(report, stacklevel=3)


def answer_format(config: Config) -> str | None:
    thinking = config.prompt.thinking or task_of(config).thinking
    return None if thinking == "none" else thinking


def uses_tasks_reward(config: Config) -> bool:
    """An interaction replaces the rewards of a built-in task, and adds to those of a user's."""
    is_beside_interaction = ":" in config.task and bool(task_of(config).rewards)
    return config.reward is None and (interaction_of(config) is None or is_beside_interaction)
