"""Accuracy on GSM8K, a paired test of two models, and checks that a gain is not one of format."""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from torchrl_llm.tasks.gsm8k import correct
from torchrl_llm.trainers.evaluation import wilson_interval

Rows = Sequence[dict[str, Any]]

_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
_OPERATION = re.compile(r"\d[^\d=\n]*(?:[-+*/x\xd7\xf7]|\\times|\\cdot|\\div|\}\{)[^\d=\n]*\d")


def _rounded(*values: float) -> list[float]:
    return [round(value, 4) for value in values]


def shows_working(response: str) -> bool:
    """Whether some line has an equals sign, and an operator between two numbers."""
    return any("=" in line and _OPERATION.search(line) for line in response.splitlines())


def _last_numbers(text: str) -> list[float]:
    """Those of the last line that has any."""
    lines = [found for line in text.replace("{,}", ",").splitlines() if (found := _NUMBER.findall(line))]
    return [float(one.replace(",", "")) for line in lines[-1:] for one in line]


def names_the_answer(response: str, answer: str) -> bool:
    """A lenient grader, which also passes "She needs 15 slices for 5 sandwiches" if the answer is 15."""
    return _last_numbers(answer)[-1] in _last_numbers(response)


def _verdicts(problems: Rows, responses: Rows, grade: Callable[[str, str], bool] = correct) -> list[bool]:
    return [grade(one["response"], row["answer"]) for row, one in zip(problems, responses, strict=True)]


def describe(problems: Rows, responses: Rows) -> dict[str, Any]:
    """The accuracy with its 95% Wilson interval, and what the responses are like."""
    right, size = sum(_verdicts(problems, responses)), len(problems)
    return {
        "problems": size,
        "accuracy": _rounded(right / size, *wilson_interval(right, size)),
        "tokens": round(statistics.fmean(one["tokens"] for one in responses), 1),
        "with_working": sum(shows_working(one["response"]) for one in responses),
        "cut_off": sum(one["finish_reason"] == "length" for one in responses),
    }


def paired(pairs: Sequence[tuple[bool, bool]]) -> dict[str, Any]:
    """From verdicts before and after: the gain with its normal 95% interval, and McNemar's exact p-value."""
    size, won, lost = len(pairs), pairs.count((False, True)), pairs.count((True, False))
    if not size:
        return {"problems": 0}
    gain = (won - lost) / size
    margin = 1.96 * math.sqrt(((won + lost) / size - gain**2) / size)
    tail = sum(math.comb(won + lost, count) for count in range(min(won, lost) + 1)) / 2 ** (won + lost)
    return {
        "problems": size,
        "won": won,
        "lost": lost,
        "gain": _rounded(gain, gain - margin, gain + margin),
        "p": float(f"{min(1, 2 * tail):.2g}"),
    }


def compare(problems: Rows, before: Rows, after: Rows) -> dict[str, Any]:
    """On all problems, by two graders, and on those where both models show working and end by themselves."""
    pairs, lenient = (
        list(zip(_verdicts(problems, before, grade), _verdicts(problems, after, grade), strict=True))
        for grade in (correct, names_the_answer)
    )
    worked = [
        pair
        for pair, *both in zip(pairs, before, after, strict=True)
        if all(shows_working(one["response"]) and one["finish_reason"] != "length" for one in both)
    ]
    return {"all": paired(pairs), "lenient": paired(lenient), "both_worked": paired(worked)}
