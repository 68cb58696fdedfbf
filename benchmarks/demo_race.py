"""Seconds of training until the demo reaches 85% on held-out prompts, beside TRL. Evaluation is not timed."""

import argparse
from contextlib import ExitStack
from dataclasses import replace

from sides.job import Job
from sides.remote import NAMES, Side

from torchrl_llm import get_task

GOAL, EVERY, MOST_STEPS = 0.85, 5, 60


def demo_job() -> Job:
    task = get_task("demo")

    def chats(split: str, count: int) -> list[tuple[list[dict[str, str]], str]]:
        system = {"role": "system", "content": task.system}
        rows = list(task.prompts(split))[:count]
        return [([system, {"role": "user", "content": row["prompt"]}], row["answer"]) for row in rows]

    texts, answers = map(list, zip(*chats("train", 4 * MOST_STEPS), strict=True))
    return Job(4, 8, 0, 16, learning_rate=1e-5, texts=texts, answers=answers, held_out=chats("eval", 96))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's")
    options = parser.parse_args()
    settings = {
        "ours": {"seed": options.seed},
        "trl": {"seed": options.seed, "micro_batch": options.micro_batch},
    }
    job, seconds = demo_job(), dict.fromkeys(settings, 0.0)
    with ExitStack() as stack:
        racing = {
            name: stack.enter_context(Side(name, replace(job, settings=settings[name]))) for name in settings
        }
        for step in range(EVERY, MOST_STEPS + 1, EVERY):
            for name, side in list(racing.items()):
                seconds[name] += sum(side.step()["seconds"] for _ in range(EVERY))
                accuracy = side.accuracy()
                print(
                    f"{NAMES[name]}: {accuracy:.1%} after {step} steps and {seconds[name]:.0f} s", flush=True
                )
                if accuracy >= GOAL:
                    del racing[name]


if __name__ == "__main__":
    main()
