"""GSM8K: grade-school word problems with a number as the answer (Cobbe et al. 2021).

The reward is 1 for the right number, plus 0.1 if that right answer ends with a single `#### N`.
"""

from collections.abc import Mapping
from typing import Any

from ..rewards.grading.grader import Grader
from ..rewards.grading.notation import items_of, tidy
from ..rewards.grading.quantities import Quantity, last_number, read_quantity, stated_quantity
from .task import Task, follows_format, texts_to_grade


class _NumberGrader(Grader):
    """Every reference is a number, so one that is a sentence stands for its last number."""

    def unmarked_reference(self, text: str) -> str:
        return text if self.is_numeric(text) else str(last_number(text) or text)

    def reference_quantity(self, text: str) -> Quantity | None:
        return stated_quantity(text)

    def is_numeric(self, text: str) -> bool:
        """Whether it is a number, or a list of bare numbers."""
        items = items_of(text := tidy(text))[1]
        return stated_quantity(text) is not None or all(map(read_quantity, items))


_GRADER = _NumberGrader()


def correct(response: str, answer: Any) -> bool:
    """Whether the response's final number equals the reference's."""
    return _GRADER.is_right(response, answer)


def format_bonus(
    well_formed: bool,
    finish_reason: str | None,
    response: str | None = None,
    answer: Any = None,
    final_answer: str | None = None,
) -> bool:
    """Whether the response is right and follows the format. Without `response`, only the format counts."""
    return follows_format(well_formed, finish_reason) and all(
        correct(text, answer) for text in texts_to_grade(response, final_answer)
    )


def _check(prompt: Mapping[str, Any]) -> None:
    answer = prompt.get("answer")
    if not any(_GRADER.is_numeric(one.text) for one in _GRADER.accepted(answer)):
        raise ValueError(f"the answer {answer!r:.60} is not a number")


TASK = Task(
    sources={"train": "openai/gsm8k:main@train", "eval": "openai/gsm8k:main@test"},
    rewards={"correct": correct, "format": format_bonus},
    weights={"format": 0.1},
    correct=correct,
    check=_check,
    thinking="hashes",
)
