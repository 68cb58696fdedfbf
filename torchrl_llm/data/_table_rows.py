"""Reads the rows of CSV and TSV. Every cell stays text."""

import re
from collections.abc import Iterator
from pathlib import Path

from ._cells import Record, split_records
from ._columns import RESPONSE, Wanted, folded
from ._table_header import find_header

_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)


def table_rows(path: Path, text: str, wanted: Wanted) -> Iterator[tuple[str, dict[str, str]]]:
    if not text.strip():
        return
    delimiter, header = find_header(path, text, wanted)
    names = [cell.strip() for cell in header.cells]
    width = max(index for index, name in enumerate(names, 1) if name)
    exact = [wanted.responses and folded(name) == RESPONSE for name in names]

    def body() -> Iterator[Record]:
        for record in split_records(text, delimiter):
            # Where responses are the only column, "" is an empty response and not a blank row.
            is_response = exact == [True] and (record.cells != [""] or record.quoted == [True])
            if record.line > header.line and (record.filled or record.fault or is_response):
                yield record

    # Spaces are layout only if the header and every row have them. Otherwise they belong to the cell.
    spaced = any(name.startswith(" ") for name in header.cells[1:width])
    spaced = spaced and all(_is_spaced(record, width) for record in body())
    trailing = header.cells[-1].endswith(" ") and all(map(_ends_in_space, body()))
    record = header
    for record in body():
        place = f"{path}, line {record.line}"
        if [cell.strip().lstrip("\ufeff") for cell in record.cells] == names and len(header.filled) > 1:
            continue  # The header again, where files were joined.
        cells = _unpadded(record, spaced, trailing)
        if fault := record.fault or _misfit(cells, names, width, delimiter):
            raise ValueError(f"{place}: {fault}")
        row = {
            name: cell if is_exact else cell.replace("\r\n", "\n").replace("\r", "\n")
            for name, cell, is_exact in zip(names, cells, exact, strict=False)
            if name
        }
        yield place, row
    if _is_totals(record):
        raise ValueError(f"{path}, line {record.line}: the last row looks like a row of totals; remove it")


def _is_totals(record: Record) -> bool:
    label, *sums = record.filled or [""]
    return bool(sums and _TOTAL.fullmatch(label)) and not any(map(str.isalpha, "".join(sums)))


def _is_spaced(record: Record, width: int) -> bool:
    pairs = zip(record.cells[1:width], record.quoted[1:width], strict=True)
    return all(quoted or not cell or cell.startswith(" ") for cell, quoted in pairs)


def _ends_in_space(record: Record) -> bool:
    return not record.cells or record.quoted[-1] or record.cells[-1].endswith(" ")


def _unpadded(record: Record, spaced: bool, trailing: bool) -> list[str]:
    cells = list(record.cells)
    if spaced:
        for index in range(1, len(cells)):
            if not record.quoted[index]:
                cells[index] = cells[index].lstrip(" ")
    if trailing and cells and not record.quoted[-1]:
        cells[-1] = cells[-1].rstrip(" ")
    return cells


def _misfit(cells: list[str], names: list[str], width: int, delimiter: str) -> str | None:
    """Why the cells don't fit the header, if they don't."""
    counts = f"a ragged row (cells: {len(cells)}, columns in the header: {len(names)})"
    if len(cells) < width:
        return f"{counts}; add the missing cells, or quote a cell that has line breaks"
    if extra := cells[len(names) :]:
        # Empty cells at the end are harmless, unless a sentence was split at its comma to get there.
        split_sentence = len(names) == 1 or any(cell.startswith(" ") for cell in cells[1:width])
        if split_sentence or any(cell.strip() for cell in extra):
            return f"{counts}; quote a cell that contains {delimiter!r}"
    for index, (name, cell) in enumerate(zip(names, cells, strict=False)):
        # pandas and R write row numbers in a first column without a name.
        if not name and cell.strip() and not (index == 0 and cell.strip().isdigit()):
            return (
                f"column {index + 1} has the value {cell!r:.40} but no name; name it in the header, "
                f"or quote a cell that contains {delimiter!r}"
            )
    return None
