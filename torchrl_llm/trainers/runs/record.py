"""Reads an earlier run's config, and says what may change in it. This module loads without torch."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.implied import with_implied_top_k
from ..config.loading import _KEY_TYPES, read_config
from ..config.mixture import own_keys, set_value, split_key, value_of
from ..config.schema import Config
from ..config.validation import validate
from .code import CODE_KEYS, check_code, entries_of, find_code, keys_like, rebased_path, without_folder

FORMAT = 2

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
    """The content of `run.json`, checked to have all that resuming needs."""
    record = check_run(run)
    if not (run / "config.yaml").is_file():
        raise FileNotFoundError(f"{run} is not a run folder: there is no {run / 'config.yaml'}")
    for name, kind in _FOR_RESUMING.items():
        if not isinstance(record.get(name), kind):
            raise ValueError(f"{run / 'run.json'} is damaged: {name!r} is missing or wrong")
    return record


def command_of(record: Mapping[str, Any]) -> str:
    """Whether `train` or `sft` began the run."""
    return record.get("command", "train")


# The content behind these is checked by its fingerprint.
_LOCATIONS = ("model.name", "teacher.name", "data.train", "data.eval", "sft.data", "sft.eval_data")
_FREE = re.compile(
    r"(run|log|checkpoint|workers|ray|vllm)\..*|.*micro_batch.*|.*device|.*timeout|max_staleness|callbacks"
    r"|train\.(steps|lr|max_grad_norm)|model\.(compile|cpu_kernels|activation_checkpointing|trust_remote_code)"
    r"|rollout\.(backend|lockstep|cuda_graphs|agent_host)|lora\.export|scoring\.workers"
    r"|judge\.(base_url|api_key_env|concurrency)|teacher\.(url|trust_remote_code)"
    r"|eval\.(every|samples|temperature|top_k|top_p)|sft\.(epochs|steps|lr)|sample\..*"
)


def recorded_kernels(config: Config) -> str | None:
    """The CPU kernels of the run that this config resumes, unless it now asks for others."""
    if not config.run.resume or config.run.dir is None:
        return None
    run = Path(config.run.dir).expanduser()
    kernels = check_run(run).get("cpu_kernels") if (run / "config.yaml").is_file() else None
    is_same = isinstance(kernels, dict) and kernels.get("asked") == config.model.cpu_kernels
    return kernels.get("chosen") if kernels and is_same else None


def run_of(source: Path) -> Path:
    """The run that a folder is, or of which it is a checkpoint."""
    parent = source.resolve().parent
    return parent.parent if parent.name == "checkpoints" and not (source / "run.json").exists() else source


def saved_config(run: Path, changes: Sequence[str] = ()) -> Config:
    """A run's `config.yaml` with these overrides. The files that it names need not exist."""
    return read_config(changes, (run / "config.yaml").absolute())


def load_run(run: str | Path, changes: Sequence[str] = ()) -> Config:
    """The config that resumes a run. Its relative paths still lead where they did when it began."""
    run = Path(run).expanduser()
    record = read_record(run)
    origin = run.resolve() / record["started_in"]
    if odd := [change for change in changes if "=" not in change or change.lstrip("+").startswith("run.")]:
        raise ValueError(f"after a run, expected key=value for a key outside run, not {odd[0]!r}")
    config = saved_config(run, changes)
    config.run.dir, config.run.resume = str(run), True
    given = {change.lstrip("+").partition("=")[0] for change in changes}
    for key in (key for key in keys_like(config, (*_LOCATIONS, *CODE_KEYS)) if key not in given):
        if (value := value_of(config, key)) is None:
            continue
        if split_key(key)[1] in _LOCATIONS:
            set_value(config, key, rebased_path(value, origin))
        else:
            entries = [find_code(key, entry, origin, record) for entry in entries_of(key, value)]
            set_value(config, key, entries if isinstance(value, list) else ",".join(entries))
    validate(config)
    return config


def allowed_changes(run: Path, config: Config) -> dict[str, Any]:
    """How the config differs from the run's, as [before, after] by key. Raises for what may not change."""
    record, config = read_record(run), with_implied_top_k(config)
    saved = saved_config(run)
    if config.images.enabled is None:  # A run records what it has found.
        saved.images.enabled = None
    # A copy in a folder has no revision.
    models = {"model.revision": config.model.name, "teacher.revision": config.teacher.name}
    locations = [*_LOCATIONS, *(key for key, name in models.items() if os.path.isdir(name or ""))]
    if None in (saved.teacher.name, config.teacher.name) or saved.teacher.url or config.teacher.url:
        locations.remove("teacher.name")  # There are no weights to compare.
    if list(saved.mixture) != list(config.mixture):
        before, after = (", ".join(one.mixture) or "none" for one in (saved, config))
        raise ValueError(
            f"cannot change the mixture's tasks (from {before} to {after}) in the middle of a run"
        )
    keys = [*(key for key in _KEY_TYPES if key != "mixture"), *own_keys(saved), *own_keys(config)]
    pairs = {key: [value_of(saved, key), value_of(config, key)] for key in keys}
    changes = {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and not key.startswith("run.")}
    refused = [
        f"{key} (from {before!r:.60} to {after!r:.60})"
        for key, (before, after) in changes.items()
        if not _FREE.fullmatch(plain := split_key(key)[1])
        and plain not in locations
        and _meaning(plain, before) != _meaning(plain, after)
    ]
    if (saved.eval.every == 0) != (config.eval.every == 0):
        refused.append("eval.every to or from 0, which decides whether prompts are held out")
    if refused:
        raise ValueError(f"cannot change {', '.join(refused)} in the middle of a run")
    check_code(config, saved, record)
    return changes


def _meaning(key: str, value: Any) -> Any:
    """A value as it is compared on resume. A `file.py:name` loses its folder, since the file may move."""
    if key not in CODE_KEYS or value is None:
        return value
    return list(map(without_folder, entries_of(key, value)))
