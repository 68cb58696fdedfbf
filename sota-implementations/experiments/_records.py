"""The files in which an experiment keeps what each of its stages has found, and what that has cost."""

import json
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from torchrl_llm.utils.files import write_whole


def read_record(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text()) if file.exists() else {}


def write_lines(file: Path, lines: list[dict[str, Any]]) -> None:
    write_whole(file, "".join(json.dumps(line) + "\n" for line in lines))


def write_records(file: Path, records: Mapping[str, Any]) -> None:
    """One JSON object, with a line for each record."""
    lines = [f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items()]
    write_whole(file, "{\n" + ",\n".join(lines) + "\n}\n")


def gather_records(file: Path, root: Path) -> dict[str, Any]:
    """Those in the file, and those of every folder, so that the cost of dropped settings is kept too."""
    return read_record(file) | {one.parent.name: read_record(one) for one in root.rglob("record.json")}


def shown_name(name: str) -> str:
    """A model's name in the results, without the folders that it lies in."""
    return Path(name).name if Path(name).exists() else name


@contextmanager
def recording(folder: Path, **settings: Any) -> Iterator[dict[str, Any]]:
    """The folder's record, with a clock that is saved as it runs, so that a killed run counts too."""
    file, began, stop = folder / "record.json", time.monotonic(), threading.Event()
    record = {"seconds": 0} | read_record(file) | settings | {"threads": torch.get_num_threads()}
    earlier = record["seconds"]

    def save() -> None:
        write_whole(file, json.dumps(record | {"seconds": round(earlier + time.monotonic() - began)}))

    def tick() -> None:
        while not stop.wait(10):
            save()

    save()
    (clock := threading.Thread(target=tick)).start()
    try:
        yield record
    finally:
        stop.set()
        clock.join()
        save()
