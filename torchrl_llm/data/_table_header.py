"""Finds a table's delimiter and its header, by the names of the columns."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path

from ._cells import Record, split_records
from ._columns import Wanted, folded

HEADER_WITHIN_ROWS = 100

_DELIMITERS = ",;\t|"
# Excel pads this line with separators when it saves the file again.
_SEP_LINE = re.compile(r'\s*"?sep=([^\r\n"])"?(?:\1| )*(?:\r\n?|\n)', re.IGNORECASE)


def find_header(path: Path, text: str, wanted: Wanted) -> tuple[str, Record]:
    declared = _SEP_LINE.match(text)
    usual = "\t" if path.suffix.lower() in (".tsv", ".tab") else ","
    delimiters = declared[1] if declared else usual + _DELIMITERS.replace(usual, "")
    start = declared.end() if declared else 0
    tops = {mark: list(islice(split_records(text, mark, start), HEADER_WITHIN_ROWS)) for mark in delimiters}
    headers = {mark: header for mark, top in tops.items() if (header := _header_among(top, wanted))}
    if not headers:
        raise _no_header(path, list(tops.values()), wanted)
    # A header of one column fits every delimiter, and then the usual one wins.
    delimiter = max(headers, key=lambda mark: _rank(headers[mark], wanted))
    header = headers[delimiter]
    place = f"{path}, line {header.line}"
    for other in delimiters.replace(delimiter, ""):
        names = (name for name, quoted in zip(header.cells, header.quoted, strict=True) if not quoted)
        mixed = (name for name in names if other in name.strip() and not wanted.is_known(name))
        if any(wanted.is_known(piece) for name in mixed for piece in name.split(other)):
            raise ValueError(
                f"{place}: the delimiter could be {delimiter!r} or {other!r}; use only one in the header, "
                "or name it in a first line such as sep=;"
            )
    [(name, count)] = Counter(map(folded, header.filled)).most_common(1)
    if count > 1:
        raise ValueError(f"{place}: duplicate column {name!r:.60}; rename or remove one of them")
    return delimiter, header


def _header_among(records: list[Record], wanted: Wanted) -> Record | None:
    candidates = [
        record
        for index, record in enumerate(records)
        if any(map(wanted.is_required, record.filled)) and _can_follow(record, records[:index], wanted)
    ]
    if candidates and len(candidates[0].filled) == 1:
        # A lone "Problem" may be the title of a table with several columns.
        return next((record for record in candidates if _known_names(record, wanted) > 1), candidates[0])
    return candidates[0] if candidates else None


def _can_follow(header: Record, above: list[Record], wanted: Wanted) -> bool:
    """Whether the rows above are a title, rather than a table in which a cell happens to say "question"."""
    if _known_names(header, wanted) > 1:
        return True
    as_wide = [
        record
        for record in above
        if len(record.filled) >= len(header.filled) and not record.cells[0].startswith("#")
    ]
    is_lone_title = len(as_wide) == 1 and len(as_wide[0].filled) == 1
    return not as_wide or is_lone_title or not above[-1].filled


def _known_names(record: Record, wanted: Wanted) -> int:
    return len({folded(cell) for cell in record.filled if wanted.is_known(cell)})


def _rank(header: Record, wanted: Wanted) -> tuple[int, int, int]:
    return _known_names(header, wanted), -header.line, len(header.cells)


def _no_header(path: Path, tops: list[list[Record]], wanted: Wanted) -> ValueError:
    used = ([record for record in top if record.filled or record.fault] for top in tops)
    firsts = [records[0] for records in used if records]
    if not firsts:
        return ValueError(f"{path}: there is no header in the first {HEADER_WITHIN_ROWS} rows")
    first = max(firsts, key=lambda record: len(record.filled))
    cause = first.fault or f"no header: {wanted.missing_from(cell.strip() for cell in first.filled)}"
    return ValueError(f"{path}, line {first.line}: {cause}")
