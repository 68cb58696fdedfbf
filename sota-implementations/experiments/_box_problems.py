"""Two-step word problems: a product, and then a sum or a difference."""

import itertools
import json
import random
from pathlib import Path

SETTINGS = "box_problems.yaml"

_RECIPE = """\
task: demo
model: {precision: bf16}
data: {train: train.jsonl, eval: eval.jsonl}
prompt:
  examples: [["Lia has 2 boxes of 6 cards and drops 4. How many cards now?", "2 * 6 = 12, 12 - 4 = 8"]]
rollout: {max_new_tokens: 26}
eval: {prompts: 128}
"""
_HELD_OUT = 128
_NAMES = ("Ava", "Ben", "Cleo", "Dev", "Emma", "Finn", "Gus", "Hana", "Ivan", "June")
_THINGS = ("apples", "books", "coins", "eggs", "marbles", "pencils", "shells", "stamps")
_CHANGES = {
    1: ("buys {} more", "finds {} more", "gets {} more", "wins {} more"),
    -1: ("gives away {}", "loses {}", "sells {}", "drops {}"),
}


def write_data(folder: Path) -> None:
    """No held-out problem has the three numbers of a training problem, with the factors in either order."""
    (folder / SETTINGS).write_text(_RECIPE)
    rng = random.Random(0)
    factors = itertools.combinations_with_replacement(range(3, 10), 2)
    triples = [(*pair, change) for pair in factors for change in range(2, 20) if change < pair[0] * pair[1]]
    rng.shuffle(triples)
    for split, own in {"eval": triples[: _HELD_OUT // 2], "train": triples[_HELD_OUT // 2 :] * 2}.items():
        lines = {}
        for (*pair, change), sign in itertools.product(own, _CHANGES):
            (boxes, size), name, things = rng.sample(pair, 2), rng.choice(_NAMES), rng.choice(_THINGS)
            event = rng.choice(_CHANGES[sign]).format(change)
            prompt = f"{name} has {boxes} boxes of {size} {things} and {event}. How many {things} now?"
            lines[prompt] = json.dumps({"prompt": prompt, "answer": str(boxes * size + sign * change)})
        (folder / f"{split}.jsonl").write_text("\n".join(lines.values()) + "\n")
