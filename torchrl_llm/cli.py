"""The `torchrl-llm` command. What needs torch is imported late, so that mistakes are reported at once."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from ._checks import check_count
from .tasks.registry import TASK_NAMES, get_task
from .trainers._config_files import load_config, recipe_names
from .trainers._display import printable
from .trainers._run_folder import check_unused

_CONFIG_USAGE = "[RECIPE | FILE.yaml] [key=value ...]"


def _train(options: argparse.Namespace) -> None:
    config = load_config(options.arguments)
    if config.run.dir is not None:
        check_unused(config.run.dir)
    from transformers.utils.logging import disable_progress_bar

    from .trainers.loop import train
    from .trainers.parts import make_parts

    disable_progress_bar()
    train(config, **make_parts(config))


def _preview(options: argparse.Namespace) -> None:
    check_count("--count", options.count)
    config = load_config(options.arguments)
    from .trainers._preview import preview

    for line in preview(config, options.count):
        print(line)


def _score(options: argparse.Namespace) -> None:
    get_task(options.task)
    config = load_config([f"task={options.task}", f"data.train={options.file}", *options.arguments])
    from .trainers._score import score_file

    for line in score_file(config, options.file):
        print(json.dumps(line))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchrl-llm", description="RL post-training of language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable, usage: str, purpose: str, example: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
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
        _train,
        _CONFIG_USAGE,
        "Train a model with GRPO; by default, the demo.",
        "gsm8k train.steps=20",
    )
    preview = add(
        "preview",
        _preview,
        _CONFIG_USAGE,
        "Show the first prompts as the model will see them.",
        "data.train=mine.csv",
    )
    preview.add_argument("--count", type=int, default=3, help="how many prompts to show")
    for command in (train, preview):
        recipes = f"a recipe ({', '.join(recipe_names())}) or a YAML file, then any changes to it"
        command.add_argument("arguments", nargs="*", metavar="ARGUMENT", help=recipes)
    score = add(
        "score",
        _score,
        "TASK FILE [key=value ...]",
        "Score responses, one JSON line a row.",
        "gsm8k answers.jsonl",
    )
    score.add_argument("task", metavar="TASK", help=", ".join(TASK_NAMES))
    score.add_argument("file", metavar="FILE", help="prompts, with a column `response`")
    score.add_argument(
        "arguments", nargs="*", default=[], metavar="key=value", help="such as reward=file.py:function"
    )
    return parser


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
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
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, KeyError, OSError, RuntimeError, ImportError, FloatingPointError) as error:
        if options.traceback:
            raise
        is_sentence = isinstance(error, KeyError) and error.args and " " in str(error.args[0])
        message = (
            str(error.args[0]) if is_sentence else repr(error) if isinstance(error, KeyError) else str(error)
        )
        print(f"error: {printable(message)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
