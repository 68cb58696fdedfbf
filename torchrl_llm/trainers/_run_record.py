"""A run's `run.json`, which holds the folder's format. This module loads without torch."""

import json
from pathlib import Path
from typing import Any

FORMAT = 1

_FOR_RESUMING = {"id": str, "started_in": str, "decay_steps": int, "fingerprints": dict, "resumes": list}


def check_run(run: Path) -> dict[str, Any]:
    """The record of a folder in a format that this release reads."""
    path = run / "run.json"
    if not path.is_file():
        reason = f"there is no {path}" if run.exists() else "it does not exist"
        raise FileNotFoundError(f"{run} is not a run folder: {reason}")
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(record, dict) or type(number := record.get("format")) is not int:
        raise ValueError(f"{path} is damaged: 'format' is missing or wrong")
    if not 1 <= number <= FORMAT:
        raise ValueError(f"{path} has format {number}, but this release reads up to {FORMAT}: upgrade it")
    return record


def read_record(run: Path) -> dict[str, Any]:
    """With all that resuming needs."""
    record = check_run(run)
    if not (run / "config.yaml").is_file():
        raise FileNotFoundError(f"{run} is not a run folder: there is no {run / 'config.yaml'}")
    for name, kind in _FOR_RESUMING.items():
        if not isinstance(record.get(name), kind):
            raise ValueError(f"{run / 'run.json'} is damaged: {name!r} is missing or wrong")
    return record
