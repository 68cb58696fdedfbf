"""What a run leaves on disk. docs/training.md describes the format."""

import contextlib
import itertools
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from .config import Config

FORMAT = 1


def check_unused(location: str) -> None:
    path = Path(location).expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"run.dir {location} is already in use, and a run is never overwritten")


class _Dumper(yaml.SafeDumper):
    """Quotes all text, so that none is read back as a number."""

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        node = super().represent_mapping(tag, mapping, flow_style)
        for _, value in node.value:
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if isinstance(item, yaml.ScalarNode) and item.tag.endswith(":str"):
                    item.style = '"'
        return node


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.path = _claim(config)
        versions = {name: version(name) for name in ("torchrl_llm", "torch", "torchrl", "transformers")}
        with (self.path / "run.json").open("x") as file:
            json.dump({"format": FORMAT, "versions": versions}, file, indent=2)
        text = yaml.dump(asdict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        (self.path / "config.yaml").write_text(text, encoding="utf-8")

    def log(self, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN: a value that does not exist is null.
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")

    def discard(self) -> None:
        """Free the folder of a run that failed before its first step, for the corrected command."""
        for name in ("run.json", "config.yaml", "metrics.jsonl"):
            (self.path / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def save_model(self, write: Callable[[Path], object], tokenizer: Any) -> Path:
        """`model/` appears whole or not at all."""
        unfinished = self.path / "model.unfinished"
        write(unfinished)
        tokenizer.save_pretrained(unfinished)
        return unfinished.rename(self.path / "model")


def _claim(config: Config) -> Path:
    if config.run.dir is not None:
        check_unused(config.run.dir)
        path = Path(config.run.dir).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        return path
    name = f"{config.task}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        try:
            path.mkdir(parents=True)
            return path
        except FileExistsError:
            if not path.parent.is_dir():
                raise
    raise AssertionError
