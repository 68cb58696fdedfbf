"""Loads prompts from files, the Hugging Face hub, and Python objects."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ._files import read_json_lines

_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
_ANSWER_COLUMNS = ("answer", "solution", "ground_truth")
_FILE_ENDINGS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".gz")
_HUB_ID = re.compile(r"(?P<path>\w[\w.-]*/[\w.-]+)(:(?P<name>[^@]+))?(@(?P<split>.+))?")


def load_prompts(source: Any) -> list[dict[str, Any]]:
    """Dicts with `prompt` (text or messages), `answer` where there is one, and the source's other columns.

    The prompt is the first of the columns `prompt`, `question`, `problem` and `messages`, and the answer the
    first of `answer`, `solution` and `ground_truth`, in any letter case.

    Args:
        source: a JSON Lines file; a hub data set, as `owner/name`, `owner/name:subset` or
            `owner/name:subset@split` (the default split is `train`); a `datasets.Dataset`; or any iterable
            of dicts or strings.
    """
    prompts = [_normalise(record, place) for place, record in _records(source)]
    if not prompts:
        raise ValueError(
            f"{source if isinstance(source, str | os.PathLike) else 'the source'} has no prompts"
        )
    return prompts


def _records(source: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_dir():
            raise ValueError(f"{source} is a folder: name the file of prompts in it")
        if path.exists():
            return read_json_lines(path)
        hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
        if hub_id is None or path.suffix.lower() in _FILE_ENDINGS:
            raise FileNotFoundError(f"there is no file {source}")
        return _numbered(_from_hub(hub_id), f"{source}, row")
    if isinstance(source, Mapping):
        raise TypeError(f"expected rows, not a mapping: choose one of {', '.join(map(repr, source))}")
    if not isinstance(source, Iterable):
        raise TypeError(f"expected a file, a hub id or rows, not {type(source).__name__}")
    return _numbered(source, "row")


def _numbered(records: Iterable[Any], label: str) -> Iterator[tuple[str, Any]]:
    return ((f"{label} {number}", record) for number, record in enumerate(records, 1))


def _from_hub(hub_id: re.Match[str]) -> Iterable[Any]:
    import datasets

    try:
        return datasets.load_dataset(hub_id["path"], hub_id["name"], split=hub_id["split"] or "train")
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(f"{hub_id[0]} is not a file, and did not load from the hub: {cause}") from error


def _normalise(record: Any, place: str) -> dict[str, Any]:
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, Mapping):
        raise ValueError(f"{place}: expected an object with a prompt, not {type(record).__name__}")
    columns = dict(record)
    if columns.get("media") is not None:
        raise ValueError(f"{place}: prompts with 'media' are not supported")
    if (prompt_column := _find_column(columns, _PROMPT_COLUMNS)) is None:
        raise ValueError(
            f"{place}: none of the columns {list(columns)} is one of {', '.join(_PROMPT_COLUMNS)}"
        )
    result = {"prompt": _checked_prompt(columns.pop(prompt_column), place)}
    if (answer_column := _find_column(columns, _ANSWER_COLUMNS)) is not None:
        result["answer"] = columns.pop(answer_column)
    return result | columns


def _find_column(columns: Mapping[Any, Any], names: Iterable[str]) -> Any:
    for name in names:
        if name in columns:
            return name
        for column in columns:
            if str(column).strip().lower() == name:
                return column
    return None


def _checked_prompt(prompt: Any, place: str) -> str | list[dict[str, Any]]:
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if not isinstance(prompt, list | tuple) or not prompt:
        raise ValueError(f"{place}: the prompt must be text or a list of messages, not {prompt!r:.60}")
    for message in prompt:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise ValueError(f"{place}: a message needs 'role' and 'content' as text, not {message!r:.60}")
    return [dict(message) for message in prompt]
