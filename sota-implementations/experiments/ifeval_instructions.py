"""Trains a small model to follow instructions on generated prompts, and evaluates it on all of IFEval.

Each stage resumes where it stopped, and does nothing once it is done. Other settings get other folders.

  answers  the teacher answers generated requests that have no instructions
  sft      those answers are edited to follow instructions, and the model is trained on them
  rl       GRPO on the task `instructions`
  after    the trained model on IFEval
  before   the untrained model on IFEval, and on the held-out generated prompts
  larger   the larger model on IFEval
"""

import argparse
import random
import sys
from pathlib import Path

import _ifeval_scores as scores
from _ifeval_stages import Pipeline

from torchrl_llm import get_task

STAGES = ("answers", "sft", "rl", "after", "before", "larger")


def load_ifeval(source: str) -> scores.Rows:
    """In a fixed random order, so that the first few are a fair sample."""
    prompts = get_task("ifeval").prompts(source=source)
    if len({one.get("key") for one in prompts} - {None}) < len(prompts):
        raise ValueError(f"each prompt of {source} needs a `key` of its own")
    return random.Random(0).sample(sorted(prompts, key=lambda one: one["key"]), len(prompts))


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("stages", nargs="*", help="by default all; a stage first runs those that it needs")
    add("--prompts", default="google/IFEval", help="IFEval's prompts, as a file or on the hub")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model to train")
    add("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="writes the plain answers")
    add("--larger", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="any model to compare with")
    add("--embedder", default="sentence-transformers/all-MiniLM-L6-v2", help="matches responses to prompts")
    add("--answers", type=int, default=1200, help="how many the teacher writes")
    add("--examples", type=int, default=4200, help="how many are made of them for SFT")
    add("--rl-steps", type=int, default=60, help="0 for no RL; a larger number continues the run")
    add("--precision", choices=("bf16", "fp32"), default="bf16", help="bf16 is slow on a CPU that lacks it")
    add("--sft", action="append", default=[], metavar="key=value", help="a setting of SFT; may be repeated")
    add("--rl", action="append", default=[], metavar="key=value", help="a setting of RL; may be repeated")
    add("--held-out", type=int, default=192, help="how many generated prompts each stage is scored on")
    add("--limit", type=int, help="evaluate only so many of IFEval's prompts, chosen at random")
    add("--max-new-tokens", type=int, default=1280, help="for a response to IFEval")
    add("--runs", type=Path, default=Path("runs/experiments"), help="for the stages' folders")
    add("--results", type=Path, default=Path("runs/experiments"), help="for the figures and the responses")
    options = parser.parse_intermixed_args(arguments)
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()}: choose among {', '.join(STAGES)}")
    for name, least in {"answers": 1, "examples": 1, "rl_steps": 0, "held_out": 0, "limit": 1}.items():
        if (value := getattr(options, name)) is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if options.held_out > (most := len(get_task("instructions").prompts("eval"))):
        parser.error(f"--held-out must be at most {most}")
    return options


def main(arguments: list[str] | None = None) -> None:
    pipeline = Pipeline(options := parse(arguments))
    stages, prompts = options.stages or STAGES, []
    try:
        if set(stages) & pipeline.models.keys():
            prompts = load_ifeval(options.prompts)
        for stage in stages:
            if stage == "after":
                pipeline.rl()
            elif stage == "before":
                pipeline.score_held_out(options.model, options.model)
            if stage in pipeline.models:
                pipeline.evaluate(stage, prompts)
            else:
                getattr(pipeline, stage)()
            pipeline.report(prompts)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
