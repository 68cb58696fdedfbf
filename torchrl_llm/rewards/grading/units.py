"""Reads the unit that follows a number, so that all spellings of one unit are the same.

Units are compared, and never converted.
"""

import re


def _by_first_name(entries: str) -> dict[str, str]:
    """Commas divide the entries, and spaces the names of one. Each name is mapped to its entry's first."""
    return {name: names.split()[0] for names in entries.split(", ") for name in names.split()}


UNIT = re.compile(r"(?:(?:square|sq\.?|cubic) )?(°|[ap]\.m\b|[^\W\d_]+)")

# Each entry has the names of one unit, in the singular.
_UNIT_NAMES = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre kph kmh, "
    "in inch inche, ft foot feet, yd yard, mi mile mph, mg milligram, g gram, kg kilogram kilo, lb pound, "
    "oz ounce, ml milliliter millilitre, l liter litre, gal gallon, ms millisecond, s sec second, "
    "min minute, h hr hour, day, week, month, yr year, ° deg degree, rad radian, dollar usd, cent, am, pm, "
    "hz hertz, ohm, μm micron micrometer micrometre, unit, st nd rd th"
)
_UNITS = _by_first_name(_UNIT_NAMES)
_EXPONENT = re.compile(r"(?<![^\W\d])([^\W\d_]+)\^([23]|\{-?[123]\})(?!\d)")
_POWERS = dict.fromkeys(("2", "sqr", "sq", "square", "squared"), "sqr")
_POWERS |= dict.fromkeys(("3", "cub", "cubic", "cubed"), "cub")
_JOINING_WORDS = ("a", "an", "the", "of", "in", "per", "each", "every")
# These are no units, but they change what a number and its unit mean.
_QUALIFIERS = (
    "c celsius centigrade, f fahrenheit, n north, south, e east, w west, before ago earlier, after later, "
    "january, february, march, april, may, june, july, august, september, october, november, december"
)
_LATER_WORDS = _by_first_name(_QUALIFIERS) | _POWERS


def is_unit(word: str) -> bool:
    return bool(_unit_name(word))


def _unit_name(word: str) -> str:
    word = word.casefold().replace(".", "")
    return _UNITS.get(word) or _UNITS.get(word.removesuffix("s"), "")


def unit_words(text: str) -> tuple[str, ...]:
    """The text's first word, and those after it up to one that is ordinary prose.

    Example:
        >>> from torchrl_llm.rewards.grading.units import unit_words
        >>> unit_words("kilometres per hour today"), unit_words("kph"), unit_words("apples left")
        (('km', 'h'), ('km', 'h'), ('apple',))
    """
    text = re.split(r"[^\w ./°'&-]|\d|\. [A-Z]", text)[0]
    text = re.sub(r"\b(square|sq|cubic)\.? (\w+)", lambda found: f"{found[2]} {_POWERS[found[1]]}", text)
    words: list[str] = []
    for word in UNIT.findall(re.sub(r"(?i)\b(kph|kmh|mph)\b", r"\1 h", text).casefold()):
        name = "south" if (words, word) == (["°"], "s") else _unit_name(word) or _LATER_WORDS.get(word)
        if not words:
            words.append(name or word.removesuffix("s") or word)
        elif (name or word) not in _JOINING_WORDS:
            if not name:
                break
            words.append(name)
    return tuple(words)


def without_exponents(text: str) -> str:
    """With words for the exponents of units, so that the 2 of cm^2 is not taken for a number."""

    def spelled(match: re.Match[str]) -> str:
        power = _POWERS.get(match[2].strip("{-}"), "")
        return f"{match[1]} {power}".strip() if is_unit(match[1]) else match[0]

    return _EXPONENT.sub(spelled, text)
