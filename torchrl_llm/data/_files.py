"""Reads the records of a prompt file."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# UTF-32's marks come first, since one of them begins like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    content = path.read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), "utf-8-sig")
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise ValueError(
            f"{path}, line {line}: the text is not valid UTF-8; save the file as UTF-8"
        ) from None


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record, with its place for error messages."""
    # Not `splitlines`, which also splits at characters that JSON strings may hold.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", read_text(path)), 1):
        place = f"{path}, line {number}"
        if line := line.strip().lstrip("\ufeff"):
            try:
                yield place, json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"{place}: not a line of JSON ({error.msg}, column {error.colno})") from None
            except RecursionError:
                raise ValueError(f"{place}: the JSON is nested too deeply") from None
