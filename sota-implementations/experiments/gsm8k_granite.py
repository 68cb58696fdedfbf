"""Trains Granite 350M on GSM8K by RL alone, and compares it with the untrained model on every test problem.

Each stage resumes where it stopped, and does nothing once it is done. Other settings get other folders.

  rl      async GRPO on the training problems, rewarded for the right number and for nothing else
  before  the untrained model on the test problems
  after   the trained model on the test problems
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import _gsm8k_scores as scores
from _records import gather_records, read_record, recording, shown_name, write_lines, write_records
from _responses import Job, digest, read_responses, respond

from torchrl_llm import cli, get_task
from torchrl_llm.trainers import read_metrics

STAGES = ("rl", "before", "after")

# The prompt is the bare question. With top-k, the learner computes few of the 100,352 logits of a token.
_RL = """
prompt.thinking=none scoring.weights.format=0 scoring.timeout=null mode=async max_staleness=3
rollout.prompts=16 rollout.group_size=4 rollout.max_new_tokens=384 rollout.temperature=0.7 rollout.top_k=20
rollout.micro_batch_size=128 advantage.estimator=centered loss.objective=dr_grpo
train.steps=100 train.lr=3e-6 train.warmup_steps=3 train.decay=linear train.micro_batch_tokens=2048
eval.every=0 checkpoint.every=10
"""
_CURVES = ("accuracy", "response_length", "truncated_share", "flat_share", "sampled_tokens")


class Pipeline:
    """The stages. Each works in a folder that is named after everything that decides its outcome."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.root = options, (options.runs / "gsm8k_granite").resolve()
        self.problems = list(get_task("gsm8k").prompts("eval", options.test))
        self.jobs = [Job(one["prompt"], options.max_new_tokens) for one in self.problems]
        self.settings = [*_RL.split(), f"model.precision={options.precision}", *options.rl]
        trained = self.root / f"rl-{digest(options.model, options.train, self.settings)}"
        self.folders = {
            "rl": trained,
            "before": self.root / f"before-{digest(options.model, options.precision, self.jobs)}",
            # Async runs don't repeat, so a model's responses must be deleted along with it.
            "after": trained / f"after-{digest(trained.name, options.precision, self.jobs)}",
        }

    def rl(self) -> None:
        options, folder = self.options, self.folders["rl"]
        if read_record(folder / "record.json").get("done"):
            return
        training = {one["prompt"] for one in get_task("gsm8k").prompts("train", options.train)}
        if shared := sum(one["prompt"] in training for one in self.problems):
            raise ValueError(f"{shared} of the test problems are also training problems")
        with recording(folder, model=shown_name(options.model), settings=" ".join(self.settings)) as record:
            data = [f"data.train={options.train}"] if options.train else []
            own = [f"model.name={options.model}", f"run.dir={folder / 'run'}", "run.resume=true"]
            if code := cli.main(["train", "gsm8k", *data, *self.settings, *own]):
                sys.exit(code)
            lines = [line for line in read_metrics(folder / "run") if "reward" in line]
            record |= {name: [round(line[name], 3) for line in lines] for name in _CURVES} | {"done": True}

    def evaluate(self, stage: str) -> None:
        options, folder = self.options, self.folders[stage]
        model = options.model if stage == "before" else str(self.folders["rl"] / "run/model")
        file = folder / "responses.jsonl"
        if self._responses(stage) is None:
            shown = shown_name(options.model) if stage == "before" else self.folders["rl"].name
            with recording(folder, model=shown, max_new_tokens=options.max_new_tokens):
                respond(model, self.jobs, file, options.precision)

    def _responses(self, stage: str) -> scores.Rows | None:
        """None until every problem has one."""
        done = read_responses(self.folders[stage] / "responses.jsonl")
        found = [done[digest(job)] for job in self.jobs if digest(job) in done]
        return found if len(found) == len(self.jobs) else None

    def report(self) -> None:
        """Scores go into each folder's own record, so that every setting ever tested stays in the results."""
        found = {stage: responses for stage in ("before", "after") if (responses := self._responses(stage))}
        for stage, responses in found.items():
            own = self.folders[stage] / "record.json"
            record = read_record(own) | scores.describe(self.problems, responses)
            print(f"{stage}:", "{:.1%} [{:.1%}, {:.1%}]".format(*record["accuracy"]))
            if stage == "after" and "before" in found:
                gains = scores.compare(self.problems, **found)
                record |= {"before": self.folders["before"].name, "gains": gains}
                _print_gains(gains)
            write_records(own, record)
            lines = [{"key": key, "response": one["response"]} for key, one in enumerate(responses)]
            write_lines(self.options.results / f"gsm8k-{stage}.jsonl", lines)
        file = self.options.results / "gsm8k_granite.json"
        write_records(file, dict(sorted(gather_records(file, self.root).items())))
        print(f"The figures are in {file}.")


def _print_gains(gains: dict[str, Any]) -> None:
    for name, one in gains.items():
        if size := one["problems"]:
            gain = "{:+.1%} [{:+.1%}, {:+.1%}]".format(*one["gain"])
            print(f"Paired gain, {name.replace('_', ' ')}: {gain}, p = {one['p']:g}, on {size:,} problems")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("stages", nargs="*", help="by default all; `after` first runs `rl`")
    add("--train", help="the training problems, as a file; by default GSM8K's on the hub")
    add("--test", help="the test problems, as a file; by default GSM8K's on the hub")
    add("--model", default="ibm-granite/granite-4.0-350m", help="the model to train")
    add("--precision", choices=("bf16", "fp32"), default="bf16", help="bf16 is slow on a CPU that lacks it")
    add("--rl", action="append", default=[], metavar="key=value", help="a setting of RL only; repeatable")
    add("--max-new-tokens", type=int, default=640, help="for a response to a test problem")
    add("--runs", type=Path, default=Path("runs/experiments"), help="for the stages' folders")
    add("--results", type=Path, default=Path("runs/experiments"), help="for the figures and the responses")
    options = parser.parse_intermixed_args(arguments)
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()}: choose among {', '.join(STAGES)}")
    if options.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    try:
        pipeline = Pipeline(options)
        for stage in options.stages or STAGES:
            if stage != "before":
                pipeline.rl()
            if stage != "rl":
                pipeline.evaluate(stage)
            pipeline.report()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
