"""Countdown: write an expression that reaches a target from three or four numbers, using each once.

The puzzles are generated from a fixed seed, by combining random numbers, so each has a solution.
"""

import functools
import json
import random
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from ..rewards.answers import after_reasoning, marked_answers
from ..rewards.grading.quantities import last_number
from ..utils.arithmetic import evaluate, plain_expression
from .task import Prompts, Task, follows_format, texts_to_grade

_HELD_OUT = 512
_TRAINING = 8192
_LATEX = {"\\times": "*", "\\cdot": "*", "\\div": "/"}
_LAYOUT = re.compile(r"\\(?:left|right|[][(),;! ])|[$`]")
# With these, a box becomes a pair of brackets, and a fraction a division.
_BRACES = {r"\\boxed\{": "((", r"\\[dt]?frac\{": "((", r"\}\{": ")/(", r"\}": "))"}
_EXPRESSION = re.compile(r"[(\d][\d+\-*/(). ]*")


def _puzzle(rng: random.Random) -> tuple[list[int], int]:
    """Random numbers, and a target that one way of combining them reaches."""
    numbers = [rng.randint(1, 50) for _ in range(rng.choice([3, 4]))]
    values = list(numbers)
    while len(values) > 1:
        low, high = sorted(values.pop(rng.randrange(len(values))) for _ in range(2))
        quotients = [high // low] if low and high % low == 0 else []
        values.append(rng.choice([high + low, high - low, high * low, *quotients]))
    return numbers, values[0]


def _generate(split: str) -> Prompts:
    rng = random.Random(0)
    puzzles: dict[tuple[int, ...], dict[str, Any]] = {}
    while len(puzzles) < _HELD_OUT + _TRAINING:
        numbers, target = _puzzle(rng)
        if 10 <= target <= 100:
            question = (
                f"Write an expression that equals {target}. Use each of the numbers "
                f"{', '.join(map(str, numbers))} exactly once, with + - * / and brackets."
            )
            puzzles.setdefault(
                (target, *sorted(numbers)), {"prompt": question, "answer": target, "numbers": numbers}
            )
    prompts = list(puzzles.values())
    return prompts[:_HELD_OUT] if split == "eval" else prompts[_HELD_OUT:]


def _numbers(value: Any) -> list[int]:
    """Read the column `numbers`, which is a list or its JSON, as a sorted list."""
    try:
        numbers = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        numbers = None
    if not isinstance(numbers, list) or not numbers or not all(type(n) is int and n >= 0 for n in numbers):
        raise ValueError(f"its column 'numbers' must be a list of whole numbers, not {value!r:.60}")
    return sorted(numbers)


def _target(answer: Any) -> Fraction:
    if (number := last_number(str(answer))) is None:
        raise ValueError(f"the answer {answer!r:.60} is not a number")
    return number.value


def _without_latex(text: str) -> str:
    for latex, plain in _LATEX.items():
        text = text.replace(latex, plain)
    text = _LAYOUT.sub("", text).strip()
    if text.startswith("\\boxed{") and text.endswith("}") and text.count("\\boxed") == 1:
        text = text.removeprefix("\\boxed{")[:-1]  # It may hold both sides of an equation.
    if "frac{" in text or "boxed{" in text:
        for pattern, plain in _BRACES.items():
            text = re.sub(pattern, plain, text)
    return plain_expression(text)


def _size(text: str) -> tuple[int, int]:
    """Of an equation's sides, the expression is the one with the most numbers, or else the longest."""
    return len(re.findall(r"\d+", text)), len(text)


def _solves(expression: str, numbers: list[int], target: Any) -> bool:
    try:
        value = evaluate(expression)
    except ValueError:
        return False
    allowed = not re.search(r"\*\*|//|[%.]", expression)
    return allowed and sorted(map(int, re.findall(r"\d+", expression))) == numbers and value == target


def correct(response: str, answer: Any, numbers: Any) -> bool:
    """Whether the response's expression uses each number once, with + - * /, and equals the target.

    That is the marked expression or, without marks, the longest on the last line. `= target` may follow it.

    Example:
        >>> from torchrl_llm.tasks.countdown import correct
        >>> correct("<answer>(7 - 3) * 6 = 24</answer>", 24, [3, 6, 7]), correct("4 * 6", 24, [3, 6, 7])
        (True, False)
    """
    final = after_reasoning(response)
    given = {max(_without_latex(marked).split("="), key=_size) for marked in marked_answers(final)}
    if not given:
        last_line = _without_latex(final.strip().rpartition("\n")[2])
        given = {max(_EXPRESSION.findall(last_line), key=len, default="").rstrip(". ")}
    return all(_solves(expression, _numbers(numbers), _target(answer)) for expression in given)


def format_bonus(
    well_formed: bool,
    finish_reason: str | None,
    response: str | None = None,
    answer: Any = None,
    numbers: Any = None,
    final_answer: str | None = None,
) -> bool:
    """Whether the response is right and follows the format. Without `response`, only the format counts."""
    return follows_format(well_formed, finish_reason) and all(
        correct(text, answer, numbers) for text in texts_to_grade(response, final_answer)
    )


def _check(prompt: Mapping[str, Any]) -> None:
    _numbers(prompt.get("numbers"))
    _target(prompt.get("answer"))


TASK = Task(
    sources={split: functools.partial(_generate, split) for split in ("train", "eval")},
    rewards={"correct": correct, "format": format_bonus},
    weights={"format": 0.1},
    correct=correct,
    check=_check,
    thinking="tags",
    grade_references=False,
)
