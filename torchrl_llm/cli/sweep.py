"""`torchrl-llm train -m`: one run for each combination of the values that the arguments list.

The runs go one after another, each in a process of its own, so that none inherits memory or state from the
one before. Their folders lie side by side, with one report that compares them.
"""

import itertools
import math
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..trainers.config.loading import load_config, split_arguments
from ..trainers.config.overrides import swept_values
from ..trainers.interrupts import SIGNALS
from ..trainers.logs.loggers import check_loggers
from ..trainers.logs.terminal import printable
from ..trainers.report import write_report
from ..trainers.runs.folder import check_available, make_dated_folder
from ..utils.processes import end_with_this_process

_MOST_RUNS = 1000


def sweep(arguments: Sequence[str], flags: Sequence[str]) -> None:
    """Check every run's config, and then train them all. A run that fails does not stop the others."""
    if "RANK" in os.environ:
        raise ValueError("-m does not go with torchrun: start one job for each value")
    source, overrides = split_arguments(arguments)
    choices = [_choices(override) for override in overrides]
    if not 0 < (count := math.prod(map(len, choices))) <= _MOST_RUNS:
        raise ValueError(f"a sweep has 1 to {_MOST_RUNS} runs, but these arguments give {count}")
    swept = [index for index, values in enumerate(choices) if len(values) > 1]
    runs = {
        _name(number, count, [chosen[index] for index in swept]): [
            *([] if source is None else [str(source)]),
            *chosen,
        ]
        for number, chosen in enumerate(itertools.product(*choices))
    }
    configs = [load_config(own) for own in runs.values()]
    for config in configs:
        check_loggers(config)
    folder = make_dated_folder("sweep") if (given := configs[0].run.dir) is None else Path(given).expanduser()
    for name, config in zip(runs, configs, strict=True):
        config.run.dir = str(folder / name)
        check_available(config)

    failed = []
    for number, (name, own) in enumerate(runs.items(), 1):
        print(printable(f"Run {number} of {count}: {name}"), flush=True)
        if _train([*flags, *own, f"run.dir={folder / name}"]):
            failed.append(name)
    if begun := [folder / name for name in runs if (folder / name / "metrics.jsonl").exists()]:
        print(printable(f"The sweep's report is in {write_report(begun, folder / 'report.html')}"))
    if failed:
        raise RuntimeError(f"{len(failed)} of {count} runs failed: {', '.join(failed)}")


def _choices(override: str) -> list[str]:
    key, equals, text = override.partition("=")
    if not equals or key.lstrip("+") == "run.dir":
        return [override]
    return [f"{key}={value}" for value in swept_values(key, text)]


def _name(number: int, count: int, swept: Sequence[str]) -> str:
    settings = re.sub(r"[^\w.=,+-]+", "_", ",".join(swept), flags=re.ASCII)[:120]
    return f"{number:0{len(str(count - 1))}}-{settings}".rstrip("-")


def _train(arguments: Sequence[str]) -> int:
    """A run's exit status. A signal is passed on, and ends the sweep once the run has saved itself."""
    # In a session of its own, the run gets a terminal's Ctrl-C only from here, and so only once.
    process = subprocess.Popen(
        [sys.executable, "-m", "torchrl_llm", "train", *arguments], start_new_session=True
    )
    end_with_this_process(process.pid)
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        process.send_signal(number)

    # Under nohup, a hang-up stays ignored.
    handlers = {
        one: signal.signal(one, pass_on) for one in SIGNALS if signal.getsignal(one) != signal.SIG_IGN
    }
    try:
        status = process.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
    return status
