"""Loads prompts from files, the Hugging Face hub, and Python objects."""

from typing import Any

from .._checks import check_count
from ._columns import Wanted
from ._loading import placed_rows


def load_prompts(
    source: Any,
    *,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """Dicts with `prompt` (text or messages), `answer` where there is one, and the source's other columns.

    Loading the result again gives the same result. docs/prompt-files.md lists the layouts and the limits.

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
    return [
        row for _, row in placed_rows(source, Wanted(prompt_column, answer_column, responses=False), limit)
    ]
