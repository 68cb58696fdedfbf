"""Grade-school word problems (Cobbe et al. 2021)."""

from typing import Any

from ._numbers import final_number, marked_answers, reference_number
from .task import Task


def correct(response: str, answer: Any) -> bool:
    return final_number(response) == reference_number(answer)


def well_formed(response: str, finish_reason: str | None) -> bool:
    """It marks one answer, and ends by itself."""
    return finish_reason != "length" and len(marked_answers(response.rpartition("</think>")[2])) == 1


TASK = Task(
    sources={"train": "openai/gsm8k:main@train", "eval": "openai/gsm8k:main@test"},
    rewards={"correct": correct, "format": well_formed},
    weights={"format": 0.1},
    correct=correct,
    check=lambda prompt: reference_number(prompt.get("answer")),
    template="{prompt}\n\nWork it out step by step, then give the number on a last line, after ####.",
)
