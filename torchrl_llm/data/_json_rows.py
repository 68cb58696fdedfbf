"""Reads the rows of JSON Lines and JSON, each with the line that it starts on."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._columns import Wanted, folded
from ._files import line_at
from ._values import TOO_DEEP, PlainCopy

LINES_ENDINGS = (".jsonl", ".ndjson")

# Joining files leaves byte-order marks between rows.
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"duplicate key {key!r:.60} in one object; keep one of them")
    return result


_STRICT = json.JSONDecoder(object_pairs_hook=_unique_keys)
_LENIENT = json.JSONDecoder()


def parse_json(text: str, what: str) -> Any:
    try:
        return PlainCopy(_STRICT.decode(text)).value
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not valid JSON ({error.msg}, character {error.pos + 1})") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def json_rows(path: Path, text: str, wanted: Wanted) -> Iterator[tuple[str, Any]]:
    """The content decides the form, since JSON Lines are often saved as .json, and arrays as .jsonl."""
    reader = _Reader(path, text.replace("\r\n", "\n").replace("\r", "\n"))
    if reader.peek() == "[":
        yield from reader.array()
        if reader.peek():
            raise ValueError(f"{reader.place()}: more follows the array; keep one array, or one row a line")
    elif reader.peek() == "{" and (key := _key_of_rows(reader, wanted)) is not None:
        yield from reader.array_under(key)
    else:
        while reader.peek():
            yield reader.place(), reader.value()
            reader.by_lines = True


def _key_of_rows(reader: "_Reader", wanted: Wanted) -> str | None:
    """The key of the list of rows, if the file is one object that wraps them."""
    start = reader.position
    # A duplicate key is left for the second reading, which knows the line of its row.
    whole, alone = reader.value(_LENIENT), not reader.peek()
    reader.position = start
    is_row = any(map(wanted.is_required, whole))
    if not alone or (is_row and reader.by_lines):
        return None
    lists = {key: value[0] for key, value in whole.items() if isinstance(value, list) and value}
    keys = [key for key, row in lists.items() if isinstance(row, dict) and any(map(wanted.is_required, row))]
    if is_row and keys:
        raise ValueError(
            f"{reader.place()}: both the object and its list {keys[0]!r} could be the rows; "
            "save the rows alone, as an array"
        )
    if is_row:
        return None
    # Text in a list may just be the tags of a row, so it counts only where nothing else can be meant.
    keys = keys or [
        key
        for key, row in lists.items()
        if isinstance(row, dict) or len(whole) == 1 or wanted.is_required(folded(key).removesuffix("s"))
    ]
    if len(keys) > 1:
        raise ValueError(
            f"{reader.place()}: the object has several lists of rows ({', '.join(map(repr, keys)):.200}); "
            "save each in a file of its own"
        )
    return keys[0] if keys else None


class _Reader:
    """Steps over the outer brackets, and leaves the values to `json`, which reports no positions."""

    def __init__(self, path: Path, text: str) -> None:
        self.position = 0
        self.by_lines = path.suffix.lower() in LINES_ENDINGS
        self._path, self._text = str(path), text
        self._counted, self._line = 0, 1

    def peek(self) -> str:
        found = _NOT_SPACE.search(self._text, self.position)
        self.position = found.start() if found else len(self._text)
        return found[0] if found else ""

    def place(self) -> str:
        self.peek()
        self._line = line_at(self._text, self.position, self._counted, self._line)
        self._counted = self.position
        return f"{self._path}, line {self._line}"

    def value(self, decoder: json.JSONDecoder = _STRICT) -> Any:
        self.peek()
        try:
            value, self.position = decoder.raw_decode(self._text, self.position)
        except json.JSONDecodeError as error:
            raise self._syntax_error(error) from None
        except RecursionError:
            raise ValueError(f"{self.place()}: {TOO_DEEP}") from None
        except ValueError as error:
            raise ValueError(f"{self.place()}: {error}") from None
        return value

    def array(self) -> Iterator[tuple[str, Any]]:
        opening = self.place()
        self._take("[")
        while self.peek() not in ("]", ""):
            yield self.place(), self.value()
            if not self._take(",") and self.peek() not in ("]", ""):
                raise ValueError(f"{self.place()}: not valid JSON (expected ',' or ']' after a row)")
        if not self._take("]"):
            raise ValueError(f"{opening}: the array is never closed with ']'; the file may be cut off")

    def array_under(self, wanted_key: str) -> Iterator[tuple[str, Any]]:
        keys = set()
        while self._take("{") or self._take(","):
            if (key := self.value()) in keys:
                raise ValueError(f"{self.place()}: duplicate key {key!r:.60} in one object; keep one of them")
            keys.add(key)
            self._take(":")
            if key == wanted_key and self.peek() == "[":
                yield from self.array()
            else:
                self.value()

    def _take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.position += found
        return found

    def _syntax_error(self, error: json.JSONDecodeError) -> ValueError:
        cause = error.msg.removesuffix(" at")
        if self._text.startswith(("//", "/*", "#", "```"), error.pos):
            cause = "remove the comment or code fence"
        elif self._text[: error.pos].rstrip().endswith(",") and self._text.startswith(("}", "]"), error.pos):
            cause = "remove the comma before the closing bracket"
        if self.by_lines:
            # A line that is cut short fails only on the next one, so the row's own line comes first.
            where = f"line {error.lineno}, column {error.colno}"
            return ValueError(f"{self.place()}: not a line of JSON ({cause}; {where})")
        where = f"{self._path}, line {error.lineno}"
        return ValueError(f"{where}: not valid JSON ({cause}; column {error.colno})")
