"""Finds the number that a response gives as its answer, in time linear in its length."""

import re
from decimal import Decimal

_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-\$?)?(?P<digits>\d[\d,]*(?:\.\d+)?|(?<![\w.])\.\d+)(?:/(?P<over>\d+))?"
)
_WELL_FORMED = re.compile(r"(\d{1,3}(,\d{3})+|\d*)(\.\d+)?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MARKED = (
    re.compile(r"<answer>([^<]*)</answer>"),
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*+\})*+)\}"),
    # A number must follow, or this is a Markdown heading.
    re.compile(r"#### *(-?\$?-?\.?\d[\d,./]*)"),
)
_LONGEST_NUMBER = 1000


def _plain(text: str) -> str:
    text = text.replace("{,}", ",").replace("\\$", "$").replace("\\!", "").replace("\N{MINUS SIGN}", "-")
    return _LATEX_FRACTION.sub(r"\1/\2", text)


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


def marked_answers(text: str) -> list[str]:
    """What stands in answer tags; failing that, in `\\boxed{}`; failing that, after `####`."""
    return next((found for pattern in _MARKED if (found := pattern.findall(text))), [])


def final_number(text: str) -> Decimal | None:
    """The marked answer or else the last number, after any reasoning. None if the marks disagree."""
    text = text.rpartition("</think>")[2]
    marked = marked_answers(text)
    if not marked:
        return last_number(text)
    values = {_value(match) for one in marked for match in _NUMBER.finditer(_plain(one.rpartition("=")[2]))}
    return values.pop() if len(values) == 1 else None


def reference_number(answer: object) -> Decimal:
    """A bare number, or a worked solution that ends in `#### N`."""
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        value = Decimal(str(answer))
    else:
        value = final_number(answer) if isinstance(answer, str) else None  # type: ignore[assignment]
    if value is None or not value.is_finite():
        raise ValueError(f"the answer {answer!r:.60} is not a number")
    return value
