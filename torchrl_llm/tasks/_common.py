"""Scorers and checks that several tasks use."""

from collections.abc import Mapping
from typing import Any

Prompts = list[dict[str, Any]]


def follows_format(well_formed: bool, finish_reason: str | None) -> bool:
    """It gives one answer in the format that was asked for, and ends by itself."""
    return well_formed and finish_reason != "length"


def require_answer(prompt: Mapping[str, Any]) -> None:
    if prompt.get("answer") is None or not str(prompt["answer"]).strip():
        raise ValueError("it has no answer: name the column with data.answer_column, or give your own reward")
