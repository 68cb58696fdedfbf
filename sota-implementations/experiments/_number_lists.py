"""The smallest of six numbers, in the wording of the demo, which has four."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path

SETTINGS = "number_lists.yaml"

_RECIPE = """\
task: smallest
model: {precision: bf16}
data: {train: train.jsonl, eval: eval.jsonl}
prompt:
  examples: [["What is the smallest of these numbers: 7, 3, 9?", "3"]]
rollout: {prompts: 8, max_new_tokens: 8}
eval: {prompts: 512}
"""
_LENGTH = 6
_SIZES = {"eval": 512, "train": 2048}


def _lists(rng: random.Random) -> Iterator[list[int]]:
    """No two have the same numbers."""
    seen = set()
    while True:
        if (own := frozenset(numbers := rng.sample(range(10, 100), _LENGTH))) not in seen:
            seen.add(own)
            yield numbers


def write_data(folder: Path) -> None:
    (folder / SETTINGS).write_text(_RECIPE)
    lists = _lists(random.Random(0))
    for split, size in _SIZES.items():
        lines = []
        for numbers in itertools.islice(lists, size):
            prompt = f"What is the smallest of these numbers: {', '.join(map(str, numbers))}?"
            lines.append(json.dumps({"prompt": prompt, "answer": str(min(numbers))}))
        (folder / f"{split}.jsonl").write_text("\n".join(lines) + "\n")
