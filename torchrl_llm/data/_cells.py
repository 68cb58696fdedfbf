"""Splits delimited text into cells.

`csv` can take long cells only through a setting of the whole process, and pyarrow's reader neither counts
lines nor notices an unclosed quote.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ._files import line_at
from ._values import MAX_ROW_SIZE, TOO_LARGE

MAX_COLUMNS = 100_000

# Possessive, so that an unclosed quote costs one scan.
_QUOTED = r' *+"([^"]*+(?:""[^"]*+)*+)" *+'
_QUOTING = 'quote the whole cell, and write a quote inside it as ""'


class Record(NamedTuple):
    """One row of a table. `fault` says why it could not be split, and then it has no cells."""

    line: int
    cells: list[str]
    quoted: list[bool]
    fault: str | None = None

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


def split_records(text: str, delimiter: str, position: int = 0) -> Iterator[Record]:
    """After a fault it goes on with the next line, since a title need not be well formed."""
    mark = re.escape(delimiter)
    cell_pattern = re.compile(rf'(?:{_QUOTED}|(?! *")([^{mark}\r\n]*))({mark}|\r\n?|\n|\Z)')
    line = line_at(text, position)
    while position < len(text):
        start = position
        record, position = _split_record(text, start, line, cell_pattern, delimiter)
        yield record
        line = line_at(text, position, start, line)


def _split_record(
    text: str, start: int, line: int, cell_pattern: re.Pattern[str], delimiter: str
) -> tuple[Record, int]:
    cells, quoted, position = [], [], start
    end = start + MAX_ROW_SIZE + 1
    while match := cell_pattern.match(text, position, end):
        in_quotes, bare, ending = match.groups()
        cells.append(bare if in_quotes is None else in_quotes.replace('""', '"'))
        quoted.append(in_quotes is not None)
        position = match.end()
        if position >= end or len(cells) > MAX_COLUMNS:
            fault = TOO_LARGE if position >= end else f"the row has over {MAX_COLUMNS:,} cells"
            return Record(line, [], [], fault), len(text)
        if ending != delimiter:
            return Record(line, cells, quoted), position
    line = line_at(text, position, start, line)
    if closed := re.compile(_QUOTED).match(text, position, end):
        closing_line = line_at(text, closed.end(), position, line)
        fault = f"text follows the closing quote; {_QUOTING}"
        if closing_line > line:
            fault = f"an unclosed quote, or text after the closing quote in line {closing_line}; {_QUOTING}"
    else:
        fault = f"an unclosed quote, or {TOO_LARGE}" if end < len(text) else f"an unclosed quote; {_QUOTING}"
    line_end = re.compile(r"\r\n?|\n").search(text, position)
    return Record(line, [], [], fault), line_end.end() if line_end else len(text)
