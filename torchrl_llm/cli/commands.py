"""One function for each subcommand of `torchrl-llm`, which takes the parsed arguments.

Importing torch takes seconds. So each function checks its config first, and only then imports the modules
that need torch: a mistyped key is reported at once.
"""

import json
import math
import os
import re
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ..tasks.registry import get_task
from ..trainers.config.loading import load_config, recipe_names, split_arguments
from ..trainers.config.mixture import split_key
from ..trainers.config.schema import Config
from ..trainers.distributed import is_leader
from ..trainers.logs.loggers import check_loggers
from ..trainers.logs.terminal import printable
from ..trainers.report import write_report
from ..trainers.runs.folder import check_available
from ..trainers.runs.record import command_of, load_run, read_record, run_of
from ..trainers.sft.sample_file import SampleFile
from ..trainers.sft.settings import for_sample, for_sft, passed_over, refuse_unread
from ..utils.checks import check_count
from .sweep import sweep

_FOR_TRAINING = re.compile(
    r"(train|loss|replay|advantage|checkpoint|log|workers|ray|sft|teacher|callbacks)(\.|$)|data\.order"
)


def train(options: Namespace) -> None:
    """Start a run from a recipe or a YAML file or, with `-m`, a sweep of runs."""
    refuse_unread(_keys(split_arguments(options.arguments)[1]), Config(), "train")
    if options.dry_run:
        return _dry_run(options)
    if options.ranks is not None:
        raise ValueError(
            "--ranks is for --dry-run: to train on several ranks, start the command with torchrun"
        )
    if options.multirun:
        return sweep(options.arguments, ["--traceback"] * options.traceback)
    _run_training(_config_of("train", options.arguments))


def sft(options: Namespace) -> None:
    """Start a run of supervised training."""
    _run_sft(_config_of("sft", options.arguments))


def sample(options: Namespace) -> None:
    """Sample a model on the training prompts, and write the samples that pass."""
    config = for_sample(_config_of("sample", options.arguments))
    if "RANK" in os.environ:
        raise ValueError("sample does not go with torchrun: for several GPUs, use vllm.servers")
    with closing(SampleFile(config)) as file:
        from ..trainers.sft.sampling import sample as lines_of

        _hide_progress_bars()
        try:
            for line in lines_of(config, file):
                print(printable(line), flush=True)
        except KeyboardInterrupt:
            if file.path.exists():
                print("To continue, repeat the command with sample.resume=true", flush=True)
            raise


def resume(options: Namespace) -> None:
    """Continue a run from its last checkpoint, with its saved config and any overrides."""
    config = load_run(options.folder, options.arguments)
    record = read_record(Path(options.folder).expanduser())
    refuse_unread(_keys(options.arguments), config, command_of(record))
    if command_of(record) == "sft":
        return _run_sft(config)
    if script := record.get("script"):
        warnings.warn(
            f"{script} began this run. If it makes parts of its own, continue with it instead: give it the "
            "run's config.yaml, run.dir and run.resume=true",
            stacklevel=1,
        )
    _run_training(config)


def evaluate(options: Namespace) -> None:
    """Evaluate a run, a checkpoint or a config's `model.name` on held-out prompts, and print the metrics."""
    first, *changes = options.arguments or ["demo"]
    if first not in recipe_names() and os.path.isdir(folder := os.path.expanduser(first)):
        source = Path(folder)
        config = load_run(run_of(source), changes)
    else:
        source, config = None, load_config(options.arguments)
        changes = list(split_arguments(options.arguments)[1])
    _refuse_unused_keys(changes, source)
    from .evaluate import evaluate_model

    _hide_progress_bars()
    name, result = evaluate_model(config, source)
    if options.json:
        print(
            json.dumps(
                {"model": name} | {k: v if math.isfinite(v) else None for k, v in result.metrics.items()}
            )
        )
    for line in [] if options.json else result.lines(name):
        print(printable(line))


def export(options: Namespace) -> None:
    """Write the model of a run or a checkpoint to a new folder, for `from_pretrained`."""
    source, output = Path(options.folder).expanduser(), Path(options.output).expanduser()
    config = load_run(run_of(source), options.arguments)
    _refuse_unused_keys(options.arguments, source)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise FileExistsError(f"{output} is already in use")
    from .evaluate import export_model

    _hide_progress_bars()
    print(printable(f"The model of {export_model(config, source, output)} is in {output}"))


def report(options: Namespace) -> None:
    """Write one HTML page about one or more runs. A sweep's folder stands for its runs."""
    folders = [Path(folder).expanduser() for folder in options.arguments]
    runs = [run for folder in folders for run in _runs_in(folder)]
    output = options.output or (folders[0] / "report.html" if len(folders) == 1 else "report.html")
    print(printable(f"The report is in {write_report(runs, Path(output).expanduser())}"))


def preview(options: Namespace) -> None:
    """Print the first prompts, or the conversations of `sft.data`, as the model will see them."""
    check_count("--count", options.count)
    config = load_config(options.arguments)
    from .preview import preview as lines_of

    for line in lines_of(config, options.count):
        print(line)


def score(options: Namespace) -> None:
    """Score a file of responses with a task's rewards, and print one JSON line for each."""
    get_task(options.task)  # Refuses an unknown task.
    config = load_config([f"task={options.task}", f"data.train={options.file}", *options.arguments])
    _refuse_unused_keys(options.arguments, None)
    if config.mixture:
        raise ValueError("score takes one task: give it that task's keys, without mixture.NAME before them")
    from .score import score_file

    for line in score_file(config, options.file):
        print(json.dumps(line))


def _run_training(config: Config) -> None:
    """Build the parts and train. Under `torchrun`, rank 0 runs the loop and the other ranks follow it."""
    _check_outputs(config)
    from ..trainers import learner, loop, parts

    _hide_progress_bars()
    made = parts.make_parts(config)
    if is_leader():
        loop.train(config, **made)
    else:
        learner.follow(**made)


def _config_of(command: str, arguments: Sequence[str]) -> Config:
    """The config for `train`, `sft` or `sample`. Only a file may have keys for other commands."""
    config = load_config(arguments)
    refuse_unread(_keys(split_arguments(arguments)[1]), config, command)
    if (keys := passed_over(config, command)) and not config.mixture and is_leader():
        print(f"These keys are not for {command}, and are passed over: {', '.join(keys)}", flush=True)
    return config


def _run_sft(config: Config) -> None:
    for_sft(config)  # Checks the section `sft`.
    _check_outputs(config)
    from ..trainers.sft.loop import train_sft

    _hide_progress_bars()
    train_sft(config)


def _dry_run(options: Namespace) -> None:
    if options.multirun:
        raise ValueError("--dry-run takes one config, and so does not go with --multirun")
    if options.ranks is not None:
        check_count("--ranks", options.ranks)
    config = load_config(options.arguments)
    if not is_leader():
        return
    _check_outputs(config)
    from ..data.advantage import MCAdvantage
    from ..trainers.factories.dry_run import dry_run
    from ..trainers.parts import advantage_options

    for line in dry_run(config, MCAdvantage(**advantage_options(config)), options.ranks):
        print(line, flush=True)


def _check_outputs(config: Config) -> None:
    """Refuse a run folder that is in use, or a logger that is not installed. Only rank 0 writes to them."""
    if is_leader():
        check_available(config)
        check_loggers(config)


def _refuse_unused_keys(changes: list[str], source: Path | None) -> None:
    """Refuse overrides that a command other than training would ignore. `source` is a run or a checkpoint."""
    for key in _keys(changes):
        if _FOR_TRAINING.match(split_key(key)[1]):
            raise ValueError(f"{key} has no effect outside training")
        if key in ("mode", "max_staleness") or key.startswith("run."):  # Released commands accept these.
            warnings.warn(f"{key} has no effect outside training", stacklevel=2)
        if key.startswith("sample."):
            raise ValueError(f"{key} is for torchrl-llm sample")
        if key in ("rollout.temperature", "rollout.prompts", "rollout.group_size"):
            raise ValueError(f"{key} is for training: set eval.temperature, eval.prompts or eval.samples")
        if key in ("rollout.top_k", "rollout.top_p"):
            raise ValueError(f"{key} is for training: set {key.replace('rollout', 'eval')}")
        if key in ("model.name", "model.revision") and source is not None and source == run_of(source):
            raise ValueError(
                f"a run has its own model: give {key} with a recipe, or with a checkpoint as its base"
            )


def _keys(changes: Sequence[str]) -> list[str]:
    return [change.lstrip("+").partition("=")[0] for change in changes]


def _runs_in(folder: Path) -> list[Path]:
    inner = (
        [] if (folder / "run.json").exists() else sorted(path.parent for path in folder.glob("*/run.json"))
    )
    return inner or [folder]


def _hide_progress_bars() -> None:
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
