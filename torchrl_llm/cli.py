"""The `torchrl-llm` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from .trainers._config_files import load_config, recipe_names
from .trainers._display import printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchrl-llm", description="RL post-training of language models.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train a model with GRPO",
        usage="%(prog)s [--traceback] [RECIPE | FILE.yaml] [key=value ...]",
        description="Train a model with GRPO. With no arguments, run the demo.",
        epilog="Example: torchrl-llm train gsm8k train.steps=20 rollout.group_size=16",
    )
    train.add_argument(
        "arguments",
        nargs="*",
        metavar="ARGUMENT",
        help=f"a recipe ({', '.join(recipe_names())}) or a YAML file, then any changes to it",
    )
    train.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def _train(arguments: Sequence[str]) -> None:
    config = load_config(arguments)
    # Imported late, so that a mistake in the config is reported without waiting for torch.
    from transformers.utils.logging import disable_progress_bar

    from .trainers.loop import train
    from .trainers.parts import make_parts

    disable_progress_bar()
    train(config, **make_parts(config))


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _train(options.arguments)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except (ValueError, TypeError, OSError, RuntimeError, FloatingPointError) as error:
        if options.traceback:
            raise
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
