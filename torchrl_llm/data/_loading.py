"""From any source to standard rows, each with its place for error messages."""

import os
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

from ._columns import Wanted
from ._layouts import standard_row
from ._sources import records_of
from ._values import PlainCopy

MAX_STREAM_ROWS = 1_000_000
MAX_STREAM_SIZE = 1_000_000_000


def load_responses(
    source: Any, *, prompt_column: str | None = None, answer_column: str | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """Rows to score, each after its place (such as "FILE, line 3") for error messages.

    They are read as by `load_prompts`, but each needs a `response`, whose text is kept exactly and may be
    empty. A row without a prompt gets "".
    """
    return list(placed_rows(source, Wanted(prompt_column, answer_column, responses=True), None))


def placed_rows(source: Any, wanted: Wanted, limit: int | None) -> Iterator[tuple[str, dict[str, Any]]]:
    for option, name in (("prompt_column", wanted.prompt_column), ("answer_column", wanted.answer_column)):
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise ValueError(f"{option} must be the name of a column, not {name!r}")
    may_be_endless = limit is None and not isinstance(source, Sized | os.PathLike)
    count = size = 0
    for count, (place, record) in enumerate(islice(records_of(source, wanted), limit), 1):
        try:
            copy = PlainCopy(record)
            row = standard_row(copy.value, wanted)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        size += copy.size
        if may_be_endless and (count > MAX_STREAM_ROWS or size > MAX_STREAM_SIZE):
            raise ValueError(
                f"{place}: the stream may be endless, as it has over {MAX_STREAM_ROWS:,} rows or "
                f"{MAX_STREAM_SIZE:,} characters; pass limit=, or a list"
            )
        yield place, row
    if not count:
        name = str(source) if isinstance(source, str | os.PathLike) else "the source"
        raise ValueError(f"{name} has no {'responses' if wanted.responses else 'prompts'}")
