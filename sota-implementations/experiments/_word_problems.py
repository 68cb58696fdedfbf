"""One-step word problems. Half add and half subtract, so a model that always adds is right half the time."""

import json
import random
from pathlib import Path

SETTINGS = "word_problems.yaml"

# Without an example the model restates the question, and a run mostly measures how soon it stops doing so.
_RECIPE = """\
task: demo
data: {train: train.jsonl, eval: eval.jsonl}
prompt:
  examples: [["Lia has 12 cards and gets 3 more. How many cards does Lia have now?", "12 + 3 = 15"]]
rollout: {max_new_tokens: 14}
train: {lr: 1.0e-5}
eval: {prompts: 128}
"""
_HELD_OUT, _TRAINING = 128, 2048
_NAMES = ("Ava", "Ben", "Cleo", "Dev", "Emma", "Finn", "Gus", "Hana", "Ivan", "June")
_THINGS = ("apples", "books", "coins", "eggs", "marbles", "pencils", "shells", "stamps")
_CHANGES = {
    1: ("buys {} more", "finds {} more", "gets {} more", "wins {} more"),
    -1: ("gives away {}", "loses {}", "sells {}", "drops {}"),
}


def write_data(folder: Path) -> None:
    """No held-out problem has the two numbers of a training problem."""
    (folder / SETTINGS).write_text(_RECIPE)
    rng = random.Random(0)
    pairs = [(start, change) for start in range(20, 80) for change in range(2, 20)]
    rng.shuffle(pairs)
    splits = {"eval": (pairs[: _HELD_OUT // 2], _HELD_OUT), "train": (pairs[_HELD_OUT // 2 :], _TRAINING)}
    for split, (own, count) in splits.items():
        lines = []
        for index in range(count):
            (start, change), sign = own[index // 2 % len(own)], (1, -1)[index % 2]
            name, things = rng.choice(_NAMES), rng.choice(_THINGS)
            event = rng.choice(_CHANGES[sign]).format(change)
            prompt = f"{name} has {start} {things} and {event}. How many {things} does {name} have now?"
            lines.append(json.dumps({"prompt": prompt, "answer": str(start + sign * change)}))
        (folder / f"{split}.jsonl").write_text("\n".join(lines) + "\n")
