r"""MATH: competition problems with an answer in LaTeX (Hendrycks et al. 2021).

The reward is 1 for an answer that is equivalent to the reference, plus 0.1 if that right answer is in a
single `\boxed{}` and is not cut off. Numbers are compared exactly, and math-verify compares the rest.
"""

import functools
import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

from ..rewards.grading.grader import Expected, Grader
from ..rewards.grading.notation import items_of, tidy, without_fonts
from ..rewards.grading.quantities import (
    EQUALS,
    Quantity,
    last_number,
    read_quantity,
    stated_quantity,
    with_exact_numbers,
)
from ..rewards.grading.units import is_unit
from ..utils.checks import require_extra
from .task import Task, follows_format, require_answer, texts_to_grade

# Parsing LaTeX takes more than linear time, so only this much of a response is parsed.
_LONGEST_ANSWER = 500
_LONGEST_UNMARKED = 80
_SECONDS = 5
# math-verify takes a difference for 0 if it vanishes at this many decimal places.
_DIGITS = 400

_WORD = re.compile(r"(?<![\\a-zA-Z{])(?!sqrt)(?:[a-zA-Z]{4,}|[A-Z][a-z]{2}|is|so)(?![a-zA-Z])")
_CHINESE = re.compile(r"[\u4e00-\u9fff]")
_LETTER = re.compile(r"\\text\{[^{}]*\}|\\[a-zA-Z]+|[a-zA-Z]{4,}|([a-zA-Z])")
_IN_A_BASE = re.compile(r"\d[\dA-F.]*_\{?(\d+)\}?")
_NAME = re.compile(r"\\text\{[^\W\d_]{2}[^\d{}]*\}|(?=.*(?:[^\W\d_]{4}|[A-Z][a-z]{2}))(?:[^\W\d_]|[ '-])+")
_EITHER_E = re.compile(r"(?<![\d.])(\d+)e(?=[-+][1-9](?!\d))")
_EULERS_E = re.compile(r"(?<![a-zA-Z])e(?![a-zA-Z]|[-+]?\d)|(?<![\da-zA-Z])e[-+]")
_ANNOUNCED = re.compile(r"(?i)\banswer\**(?: is\b:?|:)\**\s*")
_FORMULA = r"\$\$[^$]+\$\$|(?<!\\)\$(?:\\\$|[^$\n])+\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]"
_FORMULAS = re.compile(rf"(?:{_FORMULA})(?:(?:,? (?:and|or) |, )(?:{_FORMULA}))*", re.DOTALL)
_TRAILING_UNIT = re.compile(
    r"(?<=[\w})]) ?(?:\\text\{(?! ?[ei] ?\})[^\d{}]*\}|(?<=[ \d}])(?P<bare>[a-z]{2,}))(?:\^\{?[23]\}?)?$"
)


class _MathGrader(Grader):
    lists_are_sets = True

    def accepted(self, answer: Any) -> list[Expected]:
        """A reference such as 2e+1 may be 20, or have Euler's number in it."""
        found = super().accepted(answer)
        either = [one for one in found if isinstance(answer, str) and _EITHER_E.search(one.text)]
        return found + [replace(one, text=_EITHER_E.sub(r"\1 e", one.text)) for one in either]

    def unmarked_reference(self, text: str) -> str:
        is_solution = len(_WORD.findall(text)) >= 3 and "\\text" not in text
        return (self.unmarked_answer(text) or str(last_number(text) or text)) if is_solution else text

    def unmarked_answer(self, text: str) -> str | None:
        """What follows "the answer is", or the last formula. A later number has precedence over a formula."""
        *before, text = _ANNOUNCED.split(text[-_LONGEST_ANSWER:].strip())
        if before:
            first = _FORMULAS.match(text)
            text = first[0] if first else re.split(r"\n|\.\s|,? (?:because|since|which)\b|, not\b", text)[0]
        formulas = list(_FORMULAS.finditer(text))
        if formulas and not re.search(r"\d", text[formulas[-1].end() :]):
            return formulas[-1][0] + "%" * bool(re.match(r" ?(?:\\?%|percent)", text[formulas[-1].end() :]))
        if len(text) > _LONGEST_UNMARKED:
            return str(number) if (number := last_number(text)) else ""
        is_bare = not _WORD.search(text) and "\n" not in text
        return (
            text if is_bare or (before and (self.is_name(text) or self.given_quantity(tidy(text)))) else None
        )

    def is_name(self, text: str) -> bool:
        return bool(_NAME.fullmatch(tidy(text).rstrip(".")))

    def reference_quantity(self, text: str) -> Quantity | None:
        return read_quantity(text, algebra=True)

    def given_quantity(self, text: str) -> Quantity | None:
        if _WORD.search(without_fonts(text)) or _CHINESE.search(text):
            return stated_quantity(text)
        *working, result = EQUALS.split(text)
        is_list = len(items_of("=".join(working))[1]) > 1
        return None if is_list else read_quantity(result.strip(), algebra=True)

    def _same(self, given: str, expected: str, in_any_order: bool = False) -> bool:
        if not self.is_name(expected):
            given, expected = _with_capitals_apart(given, expected)
        # Some files put a space between all factors, and `2 h` would then be two hours.
        is_alike = re.sub(r" (?=[a-zA-Z])", "", given) == re.sub(r" (?=[a-zA-Z])", "", expected)
        return is_alike or super()._same(given, expected, in_any_order)

    def are_equivalent(self, given: str, expected: str) -> bool:
        # To math-verify a word is a product of letters, so that Lima would be Mali.
        if max(len(given), len(expected)) > _LONGEST_ANSWER or self.is_name(expected):
            return False
        # It also takes [2, 1] for (2, 1), and would try to write out 1e99999999.
        if {items_of(given)[0], items_of(expected)[0]} == {"()", "[]"} or re.search(r"\d[eE]-?\d{5}", given):
            return False
        bases = [found[1] for one in (given, expected) if (found := _IN_A_BASE.fullmatch(one))]
        if len(set(bases)) > 1:  # It passes over a number's base.
            return False
        if _EULERS_E.search(expected):
            given = _EITHER_E.sub(r"\1 e", given)
        return _are_equivalent(given, expected)


def _with_capitals_apart(given: str, expected: str) -> tuple[str, str]:
    """Letter case is ignored from here on. So if a reference has both R and r, R becomes an unused letter."""
    letters = set(_LETTER.findall(expected))
    capitals = sorted(letter for letter in letters if letter.isupper() and letter.lower() in letters)
    if not capitals:
        return given, expected
    used = "".join(_LETTER.findall(f"{given} {expected}")).lower()
    names = dict(
        zip(capitals, (letter for letter in "QWJZYXVUKP" if letter.lower() not in used), strict=False)
    )
    given, expected = (_LETTER.sub(lambda one: names.get(one[1], one[0]), text) for text in (given, expected))
    return given, expected


@functools.lru_cache(maxsize=1024)  # The format bonus asks again, and a group's answers repeat.
def _are_equivalent(given: str, expected: str) -> bool:
    from math_verify import verify

    for decimal, other in ((given, expected), (expected, given)):
        number = read_quantity(decimal, algebra=True)
        if number and number.last_place and (value := _endless_decimal(other)) is not None:
            return number.is_rounded_from(value)
    return verify(
        _parsed(expected),
        _parsed(given),
        numeric_precision=_DIGITS,
        allow_set_relation_comp=True,
        timeout_seconds=_seconds(),
    )


def _parsed(text: str) -> list[Any]:
    """math-verify's reading of tidy text, in which no decimal is left for it to round."""
    from math_verify import LatexExtractionConfig, parse

    if number := read_quantity(text, algebra=True):
        value = number.as_share().value
        if abs(value.numerator.bit_length() - value.denominator.bit_length()) < 3 * _DIGITS:
            text = rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
    for _ in range(2):
        if (unit := _TRAILING_UNIT.search(text)) and (not unit["bare"] or is_unit(unit["bare"])):
            text = text[: unit.start()].strip()
    text = with_exact_numbers(re.sub(r"^\\text\{[^{}]*\}$", lambda whole: without_fonts(whole[0]), text))
    text = re.sub(r"(?<=\d)i\b", " i", text)  # Only standing alone is it taken for the imaginary unit.
    config = LatexExtractionConfig(boxed_match_priority=0)
    # Its own removal of units also takes variables, so that 2c would be 2.
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    boxed = "\\boxed{" + text.replace("°", "") + "}"
    return parse(boxed, [config], extraction_mode="first_match", parsing_timeout=_seconds())


def _endless_decimal(text: str) -> Fraction | None:
    """The value of an expression to 60 digits, if it is a real number whose decimals go on past them."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    try:
        expression = _parsed(text)[0]
        digits = Decimal(timeout(_seconds())(lambda: str(expression.evalf(60)))())
    except (Exception, TimeoutException):  # It has variables, or is no expression.
        return None
    is_endless = len("".join(map(str, digits.as_tuple().digits)).rstrip("0")) > 50
    return Fraction(digits) if is_endless and abs(digits.adjusted()) < _DIGITS else None


def _seconds() -> int | None:
    """math-verify's timeouts use signals, which only a main thread may set."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None


def correct(response: str, answer: Any) -> bool:
    r"""Whether the marked answers equal the reference. Without marks, the response's last formula counts.

    Example:
        >>> from torchrl_llm.tasks.math import correct
        >>> correct(r"\boxed{2.5 \times 10^{12}}", "2.5e12"), correct(r"\boxed{10^{-8}}", "0")
        (True, False)
    """
    return _MathGrader().is_right(response, answer)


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
    require_extra("math", "the task math")
    require_answer(prompt)


TASK = Task(
    sources={
        "train": "DigitalLearningGmbH/MATH-lighteval:default@train",
        "eval": "HuggingFaceH4/MATH-500@test",
    },
    rewards={"correct": correct, "format": format_bonus},
    weights={"format": 0.1},
    correct=correct,
    check=_check,
    thinking="boxed",
)
