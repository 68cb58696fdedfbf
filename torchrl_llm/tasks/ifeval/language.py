"""Detects a response's language with langdetect, seeded so that a text always gets the same verdict."""

import functools
from pathlib import Path
from typing import Any

from ...utils.checks import require_extra

# langdetect reads no further, but would first run its patterns over the whole text.
_CHARACTERS_READ = 10_000


def known_languages() -> list[str]:
    return sorted({*_factory().get_lang_list(), "zh"})


def is_written_in(text: str, language: str) -> bool:
    detected = _detect(text[:_CHARACTERS_READ])
    # Chinese is detected as "zh-cn" or "zh-tw".
    return language in (detected, detected.partition("-")[0])


# Cached, since each of the task's rewards asks about the same response.
@functools.lru_cache(maxsize=16)
def _detect(text: str) -> str:
    detector = _factory().create()
    from langdetect import LangDetectException

    detector.append(text)
    try:
        return detector.detect()
    except LangDetectException:  # The text has no letters of a known language.
        return "unknown"


@functools.cache
def _factory() -> Any:
    require_extra("ifeval", "checking instructions")
    from langdetect.detector_factory import PROFILES_DIRECTORY, DetectorFactory

    # A factory of our own takes a seed without changing that of langdetect's other users.
    factory = DetectorFactory()
    factory.set_seed(0)
    # Sorted, since the order of languages is the order of a floating-point sum.
    profiles = sorted(Path(PROFILES_DIRECTORY).glob("[a-z]*"))
    factory.load_json_profile([path.read_text(encoding="utf-8") for path in profiles])
    return factory
