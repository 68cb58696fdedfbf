"""The smallest of six numbers. It can be named at once, or found more surely by comparing them in turn."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path

SETTINGS = "number_lists.yaml"
RETHINK_PROMPT = "Wait, let me check."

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
_SIZES = {"eval": 512, "train": 2048, "warm": 480}
_RETHOUGHT_EVERY = 4


def _lists(rng: random.Random) -> Iterator[list[int]]:
    """No two have the same numbers."""
    seen = set()
    while True:
        if (own := frozenset(numbers := rng.sample(range(10, 100), _LENGTH))) not in seen:
            seen.add(own)
            yield numbers


def _completion(numbers: list[int], index: int) -> str:
    """Mostly the bare answer. Where it is checked, every other first answer is the runner-up."""
    if index % _RETHOUGHT_EVERY:
        return str(min(numbers))
    first = sorted(numbers)[index // _RETHOUGHT_EVERY % 2]
    steps = [
        f"{number}:{least}" for number, least in zip(numbers, itertools.accumulate(numbers, min), strict=True)
    ]
    return f"{first}\n{RETHINK_PROMPT} {' '.join(steps[1:])}\n{min(numbers)}"


def write_data(folder: Path) -> None:
    (folder / SETTINGS).write_text(_RECIPE)
    lists = _lists(random.Random(0))
    for split, size in _SIZES.items():
        lines = []
        for index, numbers in enumerate(itertools.islice(lists, size)):
            prompt = f"What is the smallest of these numbers: {', '.join(map(str, numbers))}?"
            target = (
                {"completion": _completion(numbers, index)}
                if split == "warm"
                else {"answer": str(min(numbers))}
            )
            lines.append(json.dumps({"prompt": prompt, **target}))
        (folder / f"{split}.jsonl").write_text("\n".join(lines) + "\n")
