"""The sum of five digits. A small model can only guess it at once, but can work it out digit by digit."""

import itertools
import json
import random
from pathlib import Path

SETTINGS = "digit_sums.yaml"
RETHINK_PROMPT = "Wait, let me check."

_RECIPE = """\
task: demo
model: {precision: bf16}
data: {train: train.jsonl, eval: eval.jsonl}
rollout: {max_new_tokens: 44}
"""
_HELD_OUT, _WARM, _CHECKED_EVERY = 128, 480, 6


def _completion(digits: list[int], index: int, rng: random.Random) -> str:
    """Mostly the bare answer. Where it is checked, every other first answer is a little off."""
    if index % _CHECKED_EVERY:
        return str(sum(digits))
    first = sum(digits) + index // _CHECKED_EVERY % 2 * rng.choice([-2, -1, 1, 2])
    totals = itertools.accumulate(digits)
    steps = [f"{total}+{digit}={total + digit}" for total, digit in zip(totals, digits[1:], strict=False)]
    return f"{first}\n{RETHINK_PROMPT} {' '.join(steps)}"


def write_data(folder: Path) -> None:
    """No held-out problem has the digits of another problem, in any order."""
    (folder / SETTINGS).write_text(_RECIPE)
    rng = random.Random(0)
    sets = list(itertools.combinations_with_replacement(range(2, 10), 5))
    rng.shuffle(sets)
    for split, own in {"eval": sets[:_HELD_OUT], "train": sets[_HELD_OUT:], "warm": sets[-_WARM:]}.items():
        lines = []
        for index, digits in enumerate(rng.sample(one, len(one)) for one in own):
            if split == "warm":
                target = {"completion": _completion(digits, index, rng)}
            else:
                target = {"answer": str(sum(digits))}
            lines.append(json.dumps({"prompt": f"What is {' + '.join(map(str, digits))}?", **target}))
        (folder / f"{split}.jsonl").write_text("\n".join(lines) + "\n")
