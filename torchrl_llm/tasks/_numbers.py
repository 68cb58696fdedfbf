"""Finds the number that a response gives as its answer, in time linear in its length."""

import re
from decimal import Decimal

from ..data._answers import after_reasoning, marked_answers

_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-\$?)?(?P<digits>\d[\d,]*(?:\.\d+)?|(?<![\w.])\.\d+)(?:/(?P<over>\d+))?"
)
_WELL_FORMED = re.compile(r"(\d{1,3}(,\d{3})+|\d*)(\.\d+)?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_CHOICES = re.compile(r"\b(?:or|and)\b|;|, ")
_NOT_A_NUMBER = re.compile(r"\\(?:sqrt|pi|pm|log|ln|neq?|[lg]eq?)\b|[<>^]")
_LONGEST_NUMBER = 1000


def _plain(text: str) -> str:
    text = text.replace("{,}", ",").replace("\\$", "$").replace("\\!", "").replace("\N{MINUS SIGN}", "-")
    return _LATEX_FRACTION.sub(r"\1/\2", text.replace("\N{EN DASH}", "-"))


def _value(match: re.Match[str]) -> Decimal | None:
    """None for what only looks like a number, such as 12,50."""
    digits = match["digits"].rstrip(",")
    if len(match[0]) > _LONGEST_NUMBER or not _WELL_FORMED.fullmatch(digits):
        return None
    value = Decimal(digits.replace(",", ""))
    if match["over"]:
        if not int(match["over"]):
            return None
        value /= Decimal(match["over"])
    return value.copy_negate() if match["minus"] else value


def last_number(text: str) -> Decimal | None:
    matches = list(_NUMBER.finditer(_plain(text)))
    return _value(matches[-1]) if matches else None


def final_number(text: str) -> Decimal | None:
    """The marked answer or else the last number, after any reasoning. None if the marks disagree."""
    text = after_reasoning(text)
    marked = marked_answers(text)
    if not marked:
        return last_number(text)
    values = {value for one in marked for choice in _CHOICES.split(one) for value in _marked_values(choice)}
    return values.pop() if len(values) == 1 else None


def _marked_values(text: str) -> list[Decimal | None]:
    result = re.sub(r"^- +", "-", _plain(text.rpartition("=")[2]).strip())
    return [None] if _NOT_A_NUMBER.search(result) else [_value(match) for match in _NUMBER.finditer(result)]


def reference_number(answer: object) -> Decimal:
    """A bare number, or a worked solution that ends in `#### N`."""
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        value = Decimal(str(answer))
    else:
        value = final_number(answer) if isinstance(answer, str) else None  # type: ignore[assignment]
    if value is None or not value.is_finite():
        raise ValueError(f"the answer {answer!r:.60} is not a number")
    return value
