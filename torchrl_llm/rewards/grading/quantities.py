r"""Reads numbers exactly, however they are written and however large or small they are.

`1,250`, `1.25e3`, `1.25 \times 10^{3}`, `\frac{2500}{2}` and `1.25 thousand` are one value. What only looks
like a number, such as `12,50` or the 3 in `\sqrt{3}`, is none. Values are fractions, so no tolerance makes
two small numbers equal. The functions take text that `notation.tidy` has rewritten, except for `last_number`.
"""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction

from .notation import tidy, trimmed, without_fonts
from .units import UNIT, is_unit, unit_words, without_exponents

LONGEST_NUMBER = 1000

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_DIGITS = r"(?:\d++(?:,\d++)*+(?:\.\d++)?|(?<![\w.])\.\d++)"
_POWER = r"10 ?(?:\^|\*\*) ?(?:\{ ?[-+]? ?\d++ ?\}|\([-+]?\d++\)|[-+]?\d++)"
_NUMBER = re.compile(
    rf"""(?P<minus>(?<![\w)}}])-|(?:\b[Nn]egative|(?:^|(?<=\bis[ ]))[Mm]inus)[ ])?
    (?:(?:(?P<whole>\d++)[ ]?)?\\frac\{{[ ]?(?P<top>-?{_DIGITS})[ ]?\}}\{{[ ]?(?P<bottom>-?{_DIGITS})[ ]?\}}
      |(?P<mixed>\d++[ ]\d++/\d++)
      |(?P<start>\d*+\.\d*+)\\(?:overline|bar)\{{(?P<period>\d++)\}}
      |(?={_POWER.replace(" ", "[ ]")})
      |(?P<digits>{_DIGITS})(?:/(?P<over>\d++(?:,\d{{3}}(?!\d))*+(?:\.\d++)?))?)
    (?P<power>\.?[eE][-+]?\d++|(?:[ ]?(?:\\times|\\cdot|[xX*])[ ]?|(?<![\d}}])){_POWER.replace(" ", "[ ]")})?
    (?:[ ]?(?P<scale>(?i:{"|".join(_SCALES)}))\b)?
    (?P<percent>[ ]?(?:%|per[ ]?cent\b))?""",
    re.VERBOSE,
)
_VALID_DIGITS = re.compile(r"-?([1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3}|\d*)(\.\d+)?")

_WORDS = re.compile(r"(?:[^\W\d_]|[ ./°'&-])*")
_OPERATIONS = re.compile(r"\b(?:pi|sqrt|log|ln|exp|sin|cos|tan|squared|cubed|factorial)\b")
_LONE_LETTER = re.compile(r"(?<![\w.'/])(?!a [a-z]{2})[a-zX-Z](?![\w.']|-[a-z]{2})|/[a-z]\b(?<![sh])")
# With one of these beside it, a number is only a piece of an expression.
_PIECE_BEFORE = re.compile(r"(?:\^ ?[{(]?-?|sqrt ?[{(]?|[^\W_]_\{?|\}\{|\\frac\{|\d:|\\pm ?|±|\\pi ?/ ?)$")
_BOUND_BEFORE = re.compile(r"\bthan $")
_PIECE_AFTER = re.compile(r" ?(?:\^|\\(?:pi|sqrt)(?![a-z]))|\}\{")
_VARIABLES = ("ab", "bc", "ac", "abc", "mn", "xy", "xz", "yz", "xyz", "pi")
_CHOICES = re.compile(r"\b(?:or|and)\b|;|, ")
_COUNTING = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_SPELLED = {word: Fraction(value) for value, word in enumerate(_COUNTING.split())}
_SPELLED |= {"half": Fraction(1, 2), "quarter": Fraction(1, 4)}
EQUALS = re.compile(r"(?<![<>!])=|\\approx|≈")


@dataclass(frozen=True)
class Quantity:
    """A number as it was written.

    Attributes:
        value: what stands before any percent sign.
        is_percentage: a percent sign, or the word, follows it.
        unit: the words after it, with one name for a unit that has several: `("km", "h")`. It may be empty.
        last_place: the worth of its last digit, if it is a decimal long enough to stand for a rounded value.
    """

    value: Fraction
    is_percentage: bool = False
    unit: tuple[str, ...] = ()
    last_place: Fraction | None = None

    def __str__(self) -> str:
        return f"{self.value}{'%' * self.is_percentage}"

    def equals(self, other: "Quantity") -> bool:
        """A percent sign may be left out, so 35% equals both 35 and 0.35. So may a unit, or its end."""
        if any(one != another for one, another in zip(self.unit, other.unit, strict=False)):
            return False
        pairs = [(self, other)]
        if self.is_percentage != other.is_percentage:
            pairs.append((self.as_share(), other.as_share()))
        return any(a.value == b.value or a._stands_for(b.value) or b._stands_for(a.value) for a, b in pairs)

    def as_share(self) -> "Quantity":
        """0.35 for 35%. Any other number is returned as it is."""
        if not self.is_percentage:
            return self
        return Quantity(self.value / 100, False, self.unit, self.last_place and self.last_place / 100)

    def is_rounded_from(self, value: Fraction) -> bool:
        """Whether this is a long decimal, and the value rounded or cut off at its last place."""
        if self.last_place is None or self.value * value <= 0:
            return False
        return -self.last_place / 2 <= abs(value) - abs(self.value) < self.last_place

    def _stands_for(self, value: Fraction) -> bool:
        """Only a value whose decimals never end has to be rounded."""
        return self.is_rounded_from(value) and pow(10, value.denominator.bit_length(), value.denominator) > 0


def read_quantity(text: str, algebra: bool = False) -> Quantity | None:
    """The number that is all of the text, but for a unit. With `algebra`, `2m` is a product, and not metres.

    Example:
        >>> from torchrl_llm.rewards.grading.quantities import read_quantity
        >>> read_quantity("2.5e-1 metres").value, read_quantity("3x")
        (Fraction(1, 4), None)
    """
    if len(text) > LONGEST_NUMBER:
        return None
    algebra = algebra and not re.search(r"[\d}] ?\\text\{", text)  # Upright letters are a unit.
    text = re.sub(
        r"^\+ ?|(?<=^-) | (?=/ ?\d)|(?<=\d/) |(?<=\d /) ", "", without_exponents(trimmed(without_fonts(text)))
    )
    text = re.sub(r"^-?[1-9]\d{0,2}(?: \d{3})+(?![\d/])", lambda digits: digits[0].replace(" ", ""), text)
    match = _NUMBER.match(text)
    if not match or (found := _in_context(match, algebra)) is None:
        return None
    if not (rest := text[match.end() :].strip()) or (found.unit and _WORDS.fullmatch(rest)):
        return None if _OPERATIONS.search(rest) or (algebra and re.match(r"\w \w\b", rest)) else found
    word = UNIT.match(rest)
    if (
        word
        and len(word[1]) > 2
        and word[1] not in _VARIABLES
        and _are_words(rest)
        and not _CHOICES.search(rest)
    ):
        return replace(found, unit=unit_words(rest))
    return None


def stated_quantity(text: str) -> Quantity | None:
    """The one number that a marked answer states, also in a sentence or after `=`. A choice states none."""
    if (whole := read_quantity(text)) is not None or len(text) > LONGEST_NUMBER:
        return whole
    found = []
    for choice in _CHOICES.split(without_exponents(without_fonts(text))):
        side = EQUALS.split(choice)[-1].strip()
        if (quantity := read_quantity(side)) is not None:
            found.append(quantity)
        elif matches := list(_NUMBER.finditer(side)):
            match, quantity = matches[0], _in_context(matches[0])
            rest = side[: match.start()] + " " + side[match.end() :]
            if re.search(r"\bnot\b", side[: match.start()]):
                return None
            if quantity is None or not _are_words(re.sub(r"[][:,*()\"]|(?<=\w)!", " ", rest), quantity.unit):
                return None
            found.append(quantity)
        elif found and _spells_another(side, found[0]):  # As in "18 and a half".
            return None
    return found[0] if found and all(one.value == found[0].value for one in found) else None


def _spells_another(text: str, quantity: Quantity) -> bool:
    value = _SPELLED.get(text.casefold().removeprefix("a ").rstrip("."))
    return value is not None and not quantity.equals(Quantity(value))


def exact_half(text: str) -> Quantity | None:
    r"""The fraction in `\frac{1}{3} \approx 0.33`, if the decimal is indeed that fraction rounded."""
    *others, last = EQUALS.split(text)
    if not others or not (places := re.search(r"\.(\d+)", last)) or not re.search("/|frac", others[-1]):
        return None
    exact, rounded = read_quantity(others[-1].strip()), read_quantity(last.strip())
    return (
        exact if exact and rounded and abs(exact.value - rounded.value) * 10 ** len(places[1]) < 1 else None
    )


def last_number(text: str) -> Quantity | None:
    """The last number in running text, unless it is a piece of an expression.

    Example:
        >>> from torchrl_llm.rewards.grading.quantities import last_number
        >>> last_number("3 boxes cost $1,250.50.").value, last_number("It is 2^3.")
        (Fraction(2501, 2), None)
    """
    if (digit := re.search(r"[\d¼-¾⅐-⅞]", text[::-1])) is None:
        return None
    end = len(text) - digit.start()
    near = without_exponents(
        without_fonts(tidy(text[max(0, end - 2 * LONGEST_NUMBER) : end + 40].replace("\n", " ¶ ")))
    )
    matches = list(_NUMBER.finditer(near))
    return _in_context(matches[-1]) if matches else None


def with_exact_numbers(text: str) -> str:
    """Tidy text in which each decimal and each `1e3` is an integer times a power of ten."""

    def exact(match: re.Match[str]) -> str:
        mantissa, _, exponent = match[0].lower().partition("e")
        whole, _, places = mantissa.partition(".")
        if not places and not exponent:
            return match[0]
        return rf"({int(whole + places)}\cdot 10^{{{int(exponent or 0) - len(places)}}})"

    return re.sub(r"(?:\d++(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d++)?", exact, text)


def _are_words(text: str, unit: tuple[str, ...] = ()) -> bool:
    has_variable = not unit and _LONE_LETTER.search(text)
    return bool(_WORDS.fullmatch(text)) and not has_variable and not _OPERATIONS.search(text)


def _in_context(match: re.Match[str], algebra: bool = False) -> Quantity | None:
    """A match's quantity, with its unit if that is a known one. None if it is a piece of something else."""
    before, after = match.string[max(0, match.start() - 8) : match.start()], match.string[match.end() :]
    if len(match[0]) > LONGEST_NUMBER or _PIECE_BEFORE.search(before) or _PIECE_AFTER.match(after):
        return None
    if _BOUND_BEFORE.search(before):
        return None
    word = UNIT.match(after.lstrip())
    unit = unit_words(after) if word and is_unit(word[1]) else ()
    if attached := re.match(r"[a-zA-Z]{1,3}(?![a-zA-Z])", after):
        is_variable = len(attached[0]) == 1 or attached[0] in _VARIABLES
        if (algebra and (is_variable or not unit)) or (is_variable and not unit):
            return None
    elif word and word[1] == "in" and re.match(r" in (?!(?:sqr|cub)\b)\w", after):  # As in "5 in all".
        unit = ()
    try:
        value, last_place = _value(match)
    except (ValueError, ZeroDivisionError):
        return None
    return Quantity(-value if match["minus"] else value, bool(match["percent"]), unit, last_place)


def _value(match: re.Match[str]) -> tuple[Fraction, Fraction | None]:
    """A match's value without its sign, and its `last_place`. Raises a ValueError for what is no number."""
    last_place = None
    if match["top"]:
        value = int(match["whole"] or 0) + _decimal(match["top"]) / _decimal(match["bottom"])
    elif match["mixed"]:
        whole, top, bottom = map(int, re.split("[ /]", match["mixed"]))
        if top >= bottom:
            raise ValueError("not a mixed number")
        value = whole + Fraction(top, bottom)
    elif period := match["period"]:
        shift = 10 ** len(match["start"].partition(".")[2])
        value = _decimal(match["start"] + "0") + Fraction(int(period), shift * (10 ** len(period) - 1))
    elif match["digits"]:
        value = _decimal(match["digits"]) / _decimal(match["over"] or "1")
        places = len(match["digits"].partition(".")[2])
        if not match["over"] and places >= 6 and value * 10**places >= 1000:
            last_place = Fraction(1, 10**places)
    else:
        value = Fraction(1)
    written = re.findall(r"[-+]?\d+", (match["power"] or "0").replace(" ", ""))[-1]
    if abs(exponent := int(written) + _SCALES.get((match["scale"] or "").lower(), 0)) > 10 * LONGEST_NUMBER:
        raise ValueError("too large to work out")
    scale = Fraction(10) ** exponent
    return value * scale, last_place and last_place * scale


def _decimal(digits: str) -> Fraction:
    if not _VALID_DIGITS.fullmatch(digits):
        raise ValueError("its commas do not group thousands")
    return Fraction(Decimal(digits.replace(",", "")))
