"""Times a whole GRPO step (sample, score, backward, AdamW) beside TRL's GRPOTrainer.

Each side runs in a process and an environment of its own, on the same prompts, and they take turns.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from _peer import HERE, MODEL, trl_python
from transformers import AutoTokenizer


class Side:
    """A trainer in another process, which takes one step whenever it is asked to."""

    def __init__(self, python: str | Path, name: str, job: dict[str, Any]) -> None:
        command = [str(python), str(HERE / "_step_sides.py"), name]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._ask(job)

    def _ask(self, message: object) -> dict[str, float]:
        print(json.dumps(message), file=self._process.stdin, flush=True)
        return json.loads(
            self._process.stdout.readline() or sys.exit("a side has failed: see its output above")
        )

    def step(self) -> dict[str, float]:
        return self._ask("step")

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()


def make_prompts(model: str, count: int, length: int) -> list[str]:
    """Random words of one token each, so that prompts share no prefix by design."""
    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)
    words = [tokenizer.decode([token]) for token in range(500, 5000)]
    words = [word for word in words if word[:1] == " " and word[1:].isalpha() and word.isascii()]
    words = [word for word in words if len(tokenizer.encode(word, add_special_tokens=False)) == 1]
    prompts = ["".join(rng.choices(words, k=length - len(tokenizer.encode("")))) for _ in range(count)]
    assert all(len(tokenizer.encode(prompt)) == length for prompt in prompts)
    return prompts


def fastest_micro_batch(job: dict[str, Any], sizes: list[int]) -> int:
    seconds = dict.fromkeys(sizes, 0.0)
    for size in sizes if len(sizes) > 1 else []:
        with Side(trl_python(), "trl", job | {"micro_batch": size}) as trl:
            seconds[size] = trl.step()["seconds"]
        print(f"TRL's first step with micro-batches of {size}: {seconds[size]:.1f} s", flush=True)
    return min(seconds, key=seconds.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument(
        "--trl-micro-batches", type=int, nargs="+", default=[1, 2, 4, 8], help="TRL gets the fastest"
    )
    options = parser.parse_args()
    texts = make_prompts(options.model, options.prompts * (options.steps + 1), options.prompt_tokens)
    job = vars(options) | {"texts": texts}
    job["micro_batch"] = fastest_micro_batch(job, options.trl_micro_batches)

    results: dict[str, list[dict[str, float]]] = {"torchrl_llm": [], "TRL": []}
    with Side(sys.executable, "ours", job) as ours, Side(trl_python(), "trl", job) as trl:
        for _ in range(options.steps + 1):
            results["torchrl_llm"].append(ours.step())
            results["TRL"].append(trl.step())
    medians = {}
    for name, (_, *steps) in results.items():
        assert all(step["tokens"] == options.prompts * options.samples * options.new_tokens for step in steps)
        seconds = [step["seconds"] for step in steps]
        medians[name] = statistics.median(seconds)
        print(
            f"{name}: {medians[name]:.1f} s a step ({min(seconds):.1f} to {max(seconds):.1f}), "
            f"of which sampling {statistics.median(step['sampling'] for step in steps):.1f} s; "
            f"peak {steps[-1]['memory'] / 1e9:.1f} GB"
        )
    print(
        f"{medians['TRL'] / medians['torchrl_llm']:.2f} times TRL's speed"
        f" (its micro-batch: {job['micro_batch']})"
    )


if __name__ == "__main__":
    main()
