"""Checks of arguments, saved states and optional packages, with errors that name what is wrong."""

import difflib
import importlib.util
import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real

KEPT_CAP = 512
"""The `top_k` that applies when only `top_p` is set. It bounds the kept tokens that a row has to store."""

# The extras whose package has another name.
_PACKAGES = {
    "4bit": "bitsandbytes",
    "ifeval": "langdetect",
    "judge": "openai",
    "math": "math_verify",
    "reasoning-gym": "reasoning_gym",
    "vision": "PIL",
}
# The packages that pip knows by another name than Python does.
_NAMES_FOR_PIP = {"PIL": "pillow", "math_verify": "math-verify", "reasoning_gym": "reasoning-gym"}


def check_count(name: str, value: object, *, minimum: int = 1, optional: bool = False) -> None:
    """Require an integer of at least `minimum` or, if `optional`, None."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def check_number(name: str, value: object, *, above: float | None = None) -> None:
    """Require a finite number that is at least 0 or, with `above`, greater than that."""
    if isinstance(value, Real) and math.isfinite(value):
        number = float(value)
        if number >= 0 if above is None else number > above:
            return
    bound = "of at least 0" if above is None else f"above {above:g}"
    raise ValueError(f"{name} must be a number {bound}, not {value!r}")


def check_truncation(top_k: object, top_p: object, section: str = "") -> None:
    """Require a valid `top_k` and `top_p`. An error puts `section` before their names."""
    check_count(f"{section}top_k", top_k, optional=True)
    if isinstance(top_p, bool) or not isinstance(top_p, Real) or not 0 < float(top_p) <= 1:
        raise ValueError(f"{section}top_p must be above 0 and at most 1, not {top_p!r}")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def nearest(word: str, candidates: Iterable[str], least: float = 0.7) -> str | None:
    """The candidate that is most like the word, if one is near enough to be what was meant."""
    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=least)
    return by_folded[matches[0]] if matches else None


def suggestion(word: str, candidates: Iterable[str]) -> str:
    """The end of a message about an unknown word, which is empty if no candidate is near."""
    return "" if (found := nearest(word, candidates)) is None else f"; the nearest is {found!r}"


def check_format(owner: str, state: Mapping[str, object], supported: int) -> None:
    """Refuse a saved state whose `format` number is not the one that this release reads."""
    if state.get("format") != supported:
        raise ValueError(
            f"this {owner} state has format {state.get('format')!r}, but this release reads {supported}"
        )


def check_staleness(max_staleness: int, update_every: int, update_name: str) -> None:
    """Require that weights are sent often enough for workers to stay within `max_staleness`."""
    check_count("max_staleness", max_staleness, minimum=0)
    check_count(update_name, update_every)
    if update_every > max_staleness + 1:
        raise ValueError(
            f"{update_name}={update_every} would deadlock: the workers' weights would get {update_every - 1} "
            f"versions old, past max_staleness={max_staleness}"
        )


def require_extra(extra: str, user: str) -> None:
    """Raise an ImportError that says how to install a missing extra. `user` names what needs it."""
    package = _PACKAGES.get(extra, extra)
    # A folder of that name, such as W&B leaves behind, imports as a package without an origin.
    if getattr(importlib.util.find_spec(package), "origin", None) is None:
        name = _NAMES_FOR_PIP.get(package, package)
        raise ImportError(f'{user} needs the package {name}: run pip install "torchrl_llm[{extra}]"')
