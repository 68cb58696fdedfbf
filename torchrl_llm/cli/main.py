"""The entry point of `torchrl-llm`: parses the arguments, runs a subcommand, and reports errors.

An error that a user can cause is printed as one line. `--traceback` shows where it came from.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from ..tasks.registry import TASK_NAMES
from ..trainers.config.loading import recipes_in_brief
from ..trainers.logs.terminal import printable
from . import commands

_CONFIG_USAGE = "[RECIPE | FILE.yaml] [key=value ...]"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, by default the process's own, and return its exit status."""
    parser = _parser()
    # argparse stops taking positional arguments at the first flag.
    options, later = parser.parse_known_args(argv)
    if flags := [argument for argument in later if argument.startswith("-")]:
        parser.error(f"unknown option {flags[0]}: settings are written key=value")
    options.arguments = [*options.arguments, *later]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            options.run(options)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The pipe's reader, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, KeyError, OSError, RuntimeError, ImportError, FloatingPointError) as error:
        if options.traceback:
            raise
        _show_error(error)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchrl-llm", description="RL post-training of language models.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable, usage: str, purpose: str, example: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(
            name,
            help=purpose,
            description=purpose,
            usage=f"%(prog)s {usage}",
            epilog=f"Example: %(prog)s {example}",
        )
        command.add_argument("--traceback", action="store_true", help="show where an error came from")
        command.set_defaults(run=run)
        return command

    train = add(
        "train",
        commands.train,
        _CONFIG_USAGE,
        "Train a model with GRPO; by default, the demo.",
        "gsm8k train.steps=20",
    )
    train.add_argument(
        "-m", "--multirun", action="store_true", help="sweep: a run for each value, as in train.lr=1e-6,1e-5"
    )
    train.add_argument(
        "--dry-run",
        action="store_true",
        help="show the expected memory and check the config, without weights",
    )
    train.add_argument(
        "--ranks", type=int, metavar="N", help="with --dry-run: as under torchrun with N ranks"
    )
    sft = add(
        "sft",
        commands.sft,
        _CONFIG_USAGE,
        "Train a model on conversations, or on prompts and their answers.",
        "gsm8k sft.data=samples.jsonl sft.epochs=2",
    )
    sample = add(
        "sample",
        commands.sample,
        _CONFIG_USAGE,
        "Sample a model, and write the samples that pass as data for sft.",
        "gsm8k sample.prompts=1000 sample.output=samples.jsonl",
    )
    resume = add(
        "resume",
        commands.resume,
        "RUN [key=value ...]",
        "Continue a run from its last checkpoint.",
        "runs/mine train.steps=200",
    )
    resume.add_argument("folder", metavar="RUN", help="the run's folder")

    usage = "[RECIPE | FILE.yaml | RUN | CHECKPOINT] [key=value ...]"
    evaluate = add(
        "eval",
        commands.evaluate,
        usage,
        "Measure accuracy and pass@k on held-out prompts.",
        "runs/mine eval.samples=16",
    )
    evaluate.add_argument("--json", action="store_true", help="print the metrics as one JSON object")

    usage = "RUN | CHECKPOINT OUTPUT [key=value ...]"
    export = add(
        "export",
        commands.export,
        usage,
        "Write a checkpoint's model for from_pretrained.",
        "runs/mine/checkpoints/step-000050 best",
    )
    export.add_argument(
        "folder", metavar="RUN | CHECKPOINT", help="a run's folder, or one in its checkpoints/"
    )
    export.add_argument("output", metavar="OUTPUT", help="a new folder")

    report = add(
        "report", commands.report, "RUN [RUN ...]", "Write one HTML page about runs.", "runs/a runs/b"
    )
    report.add_argument("arguments", nargs="+", metavar="RUN", help="a run's folder, or a sweep's")
    report.add_argument(
        "-o", "--output", help="by default report.html: in a single run's folder, or else here"
    )

    preview = add(
        "preview",
        commands.preview,
        _CONFIG_USAGE,
        "Show the first prompts, or the conversations of sft.data, as the model will see them.",
        "data.train=mine.csv",
    )
    preview.add_argument("--count", type=int, default=3, help="how many prompts to show")

    score = add(
        "score",
        commands.score,
        "TASK FILE [key=value ...]",
        "Score responses, one JSON line a row.",
        "gsm8k answers.jsonl",
    )
    score.add_argument("task", metavar="TASK", help=", ".join(TASK_NAMES))
    score.add_argument("file", metavar="FILE", help="prompts, with a column `response`")

    for command in (train, sft, sample, evaluate, preview):
        recipes = f"a recipe ({recipes_in_brief()}) or a YAML file, then any changes to it"
        command.add_argument("arguments", nargs="*", metavar="ARGUMENT", help=recipes)
    for command in (resume, export, score):
        command.add_argument(
            "arguments", nargs="*", default=[], metavar="key=value", help="changes to the config"
        )
    return parser


def _show_error(error: Exception) -> None:
    message = str(error)
    if isinstance(error, KeyError):
        # `str` would put a sentence in quotes, and would show a bare key without saying what is wrong.
        is_sentence = error.args and " " in str(error.args[0])
        message = str(error.args[0]) if is_sentence else repr(error)
    if isinstance(error, ImportError):
        # transformers names only what it was asked for, and not the package that is broken.
        root: BaseException = error
        while root.__cause__ is not None:
            root = root.__cause__
        if str(root) not in message and not isinstance(root, ImportError):
            message += f" ({type(root).__name__}: {root})"
    # The message becomes one line, but a worker's traceback in it keeps its lines.
    first, heading, trace = message.partition("\nTraceback (most recent call")
    # A note of several lines is another process's traceback, which is for `--traceback`.
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()) if "\n" not in note)
    lines = [f"error: {first}{notes}", *(heading + trace).strip().splitlines()]
    print("\n".join(map(printable, lines)), file=sys.stderr)


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)
