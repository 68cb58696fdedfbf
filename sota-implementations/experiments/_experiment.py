"""Runs an experiment's arms over its seeds, and keeps each run's metrics in one JSON file."""

import argparse
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from _figures import Panel, Run, draw, print_table
from _records import read_record, write_records
from _responses import digest

from torchrl_llm.trainers import read_metrics

_KEPT = re.compile(
    r"step|seconds|reward|accuracy|sampled_tokens|response_length|policy_age|clip_fraction|entropy|refills"
    r"|log_prob_gap|turns|unscored_share|kl_to_teacher|loss_sft"
    r"|(flat|flat_token|truncated|rethought|replay)[_/]share|eval/.*"
)


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Settings are written as for `torchrl-llm train`.

    Attributes:
        rates: an arm that sets no learning rate tries all of these on the `tuning_seeds`, and keeps its best.
        warm_start: a command of `torchrl-llm`, whose model all runs begin with.
        evaluations: further ones of each trained model, by name.
        supervised: the arms that run `torchrl-llm sample` with their `sample` keys, and then `sft`.
        write_data: puts the files that the settings name into a folder.
    """

    name: str
    settings: str
    arms: Mapping[str, str]
    panels: Sequence[Panel]
    seeds: Sequence[int] = (1, 2, 3)
    rates: Sequence[float] = ()
    tuning_seeds: Sequence[int] = (0,)
    warm_start: str = ""
    evaluations: Mapping[str, str] = field(default_factory=dict)
    supervised: Sequence[str] = ()
    write_data: Callable[[Path], None] | None = None

    def rate_key(self, arm: str) -> str:
        return "sft.lr" if arm in self.supervised else "train.lr"


class _Runner:
    def __init__(self, experiment: Experiment, options: argparse.Namespace) -> None:
        self._experiment, self._options = experiment, options
        self._folder = (options.runs / experiment.name).resolve()
        self._file = options.results / f"{experiment.name}.json"
        self._stored: dict[str, Run] = read_record(self._file)
        self._lock, self._preparing = threading.Lock(), threading.Lock()
        self._folder.mkdir(parents=True, exist_ok=True)
        options.results.mkdir(parents=True, exist_ok=True)
        if experiment.write_data is not None:
            experiment.write_data(self._folder)

    def run_all(self, plans: Sequence[tuple[str, int, str]]) -> list[Run]:
        """A plan is an arm, a seed and further settings. A run that is already stored is not repeated."""
        with ThreadPoolExecutor(self._options.jobs) as pool:
            return list(pool.map(lambda plan: self._run(*plan), plans))

    def _run(self, arm: str, seed: int, more: str) -> Run:
        experiment = self._experiment
        settings = [*shlex.split(f"{experiment.settings} {experiment.arms[arm]}"), *self._options.changes]
        settings += [*more.split(), f"seed={seed}"]
        key = " ".join(re.sub(r"=/.*/", "=", setting) for setting in settings)
        if key not in self._stored:
            name = re.sub(r"[^\w.=]+", "-", f"{arm} seed={seed} {more}".strip())
            result = {"arm": arm, "seed": seed, "jobs": self._options.jobs}
            if experiment.warm_start:
                settings = [one for one in settings if not one.startswith("model.name=")]
                settings.append(f"model.name={self._warm_model()}")
            command = "sft" if arm in experiment.supervised else "train"
            if command == "sft":
                settings, result["before"] = self._sample(re.sub(r"\W+", "-", f"{arm} {seed}"), settings)
            result |= self._train(
                command, self._folder / name, settings, is_tuning=seed in experiment.tuning_seeds
            )
            with self._lock:
                self._stored[key] = result
                write_records(self._file, self._stored)
        return self._stored[key]

    def _warm_model(self) -> Path:
        own = [one for one in self._options.changes if one.startswith("model.")]
        arguments = [*shlex.split(self._experiment.warm_start), *own]
        folder = self._folder / f"warm-{digest(arguments)}"
        with self._preparing:
            if not (folder / "model").exists():
                self._command(*arguments, "eval.every=0", f"run.dir={folder}", "run.resume=true")
        return folder / "model"

    def _sample(self, name: str, settings: list[str]) -> tuple[list[str], dict[str, float]]:
        """The settings for `sft`, and what its data has cost. Runs that differ in the rate share a file."""
        file, own = self._folder / f"{name}.jsonl", [one for one in settings if not one.startswith("sft.")]
        with self._preparing:
            self._command("sample", *own, f"sample.output={file}", "sample.resume=true")
        counts = json.loads(file.with_suffix(".jsonl.progress").read_text())["counts"]
        rest = [one for one in settings if not one.startswith("sample.")]
        return [*rest, f"sft.data={file}"], {name: round(counts[name], 2) for name in ("seconds", "written")}

    def _train(self, command: str, folder: Path, settings: list[str], is_tuning: bool) -> dict[str, Any]:
        print(f"Training {folder}", file=sys.stderr, flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        self._command(command, *settings, "checkpoint.every=0", f"run.dir={folder}")
        evaluations = {
            name: json.loads(
                self._command("eval", str(folder), *shlex.split(changes), "eval.samples=0", "--json")
            )
            for name, changes in ({} if is_tuning else self._experiment.evaluations).items()
        }
        shutil.rmtree(folder / "model")
        return {
            "lines": [_kept(line) for line in read_metrics(folder)],
            "evaluations": {name: _kept(line) for name, line in evaluations.items()},
        }

    def _command(self, *arguments: str) -> str:
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // self._options.jobs))}
        return subprocess.run(
            [sys.executable, "-m", "torchrl_llm", *arguments],
            cwd=self._folder,
            env=os.environ | (threads if self._options.jobs > 1 else {}),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout


def _kept(line: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: float(f"{value:.2g}") if name == "log_prob_gap" else round(value, 4)
        for name, value in line.items()
        if _KEPT.fullmatch(name) and value is not None
    }


def _best_rates(runner: _Runner, experiment: Experiment) -> dict[str, str]:
    """By the final accuracy on prompts set aside from the training file, so tuning sees no reported one."""
    tuned = [arm for arm, settings in experiment.arms.items() if experiment.rate_key(arm) not in settings]
    pairs = [(arm, f"{experiment.rate_key(arm)}={rate:g}") for rate in experiment.rates for arm in tuned]
    validation = "eval.every=null data.eval=null"
    seeds = experiment.tuning_seeds
    runs = iter(
        runner.run_all([(arm, seed, f"{rate} {validation}") for arm, rate in pairs for seed in seeds])
    )
    scores = {}
    for arm, rate in pairs:
        own = [next(runs)["lines"][-1]["eval/accuracy"] for _ in seeds]
        scores[arm, rate] = statistics.fmean(own)
        print(f"Tuning {arm}, {rate}: {', '.join(f'{one:.1%}' for one in own)}")
    return dict(sorted(scores, key=scores.__getitem__))


def main(experiment: Experiment, description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("changes", nargs="*", metavar="key=value", help="for every run; give absolute paths")
    parser.add_argument("--runs", type=Path, default=Path("runs/experiments"), help="for the run folders")
    parser.add_argument(
        "--results", type=Path, default=Path("runs/experiments"), help="for metrics and curves"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=experiment.seeds)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; timed ones always run alone")
    options = parser.parse_intermixed_args()
    if kept := set(options.seeds) & set(experiment.tuning_seeds):
        parser.error(f"seed {min(kept)} is kept for tuning")

    runner = _Runner(experiment, options)
    try:
        rates = _best_rates(runner, experiment)
        if any(across == "seconds" for across, _ in experiment.panels):
            options.jobs = 1
        # Arms take turns, so that a change in the machine's speed falls on all alike.
        plans = [(arm, seed, rates.get(arm, "")) for seed in options.seeds for arm in experiment.arms]
        runs = runner.run_all(plans)
    except subprocess.CalledProcessError:
        sys.exit("A run has failed. Those that ended are stored, and will not be repeated.")
    print_table(runs, experiment.panels)
    draw(runs, experiment.panels, options.results / f"{experiment.name}.png")
