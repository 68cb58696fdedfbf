"""Loads prompts from files, the Hugging Face hub, and Python objects."""

import os
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

from .._checks import check_count
from ._columns import Wanted
from ._layouts import standard_row
from ._sources import records_of
from ._values import PlainCopy

MAX_STREAM_ROWS = 1_000_000
MAX_STREAM_SIZE = 1_000_000_000


def load_prompts(
    source: Any,
    *,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """Dicts with `prompt` (text or messages), `answer` where there is one, and the source's other columns.

    Loading the result again gives the same result. docs/data.md lists the layouts and the limits.

    Args:
        source: a file (JSON Lines, JSON, CSV, TSV or Parquet); a hub data set, as `owner/name`,
            `owner/name:subset` or `owner/name:subset@split` (the default split is `train`); a `Dataset`,
            `IterableDataset` or `DataFrame`; or any iterable of dicts or strings.
        prompt_column: by default the first of `prompt`, `question`, `problem` and `messages`, in any letter
            case. `a.b` names the field `b` of the column `a`.
        answer_column: by default the first of `answer`, `solution`, `ground_truth` and
            `reward_model.ground_truth`, or else the assistant's turn that ends `messages`.
        limit: take only so many rows, from the start. An endless stream needs it.

    Raises:
        ValueError: the source is broken or ambiguous. The message gives the place and the cause.

    Example:
        >>> load_prompts([{"Question": "3 + 4?", "solution": "7", "level": 1}])
        [{'prompt': '3 + 4?', 'answer': '7', 'level': 1}]
    """
    check_count("limit", limit, optional=True)
    return [row for _, row in _rows(source, Wanted(prompt_column, answer_column, responses=False), limit)]


def load_responses(
    source: Any, *, prompt_column: str | None = None, answer_column: str | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """Rows to score, each after its place (such as "FILE, line 3") for error messages.

    They are read as by `load_prompts`, but each needs a `response`, whose text is kept exactly and may be
    empty. A row without a prompt gets "".
    """
    return list(_rows(source, Wanted(prompt_column, answer_column, responses=True), None))


def _rows(source: Any, wanted: Wanted, limit: int | None) -> Iterator[tuple[str, dict[str, Any]]]:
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
            fix = "pass a list" if wanted.responses else "pass limit=, or a list"
            raise ValueError(
                f"{place}: the stream may be endless, as it has over {MAX_STREAM_ROWS:,} rows or "
                f"{MAX_STREAM_SIZE:,} characters; {fix}"
            )
        yield place, row
    if not count:
        name = str(source) if isinstance(source, str | os.PathLike) else "the source"
        raise ValueError(f"{name} has no {'responses' if wanted.responses else 'prompts'}")
