"""Weights on their way to workers on this machine. The files are raw, and go with their collector."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..modules._weights import StreamedWeights
from ._hosts import as_bytes

_ALIGNMENT = 64


@dataclass(frozen=True)
class WeightFile:
    path: Path
    entries: list[tuple[str, torch.dtype, tuple[int, ...], slice]]

    def items(self) -> Iterator[tuple[str, Tensor]]:
        content = torch.from_file(str(self.path), size=self.path.stat().st_size, dtype=torch.uint8)
        for name, dtype, shape, place in self.entries:
            yield name, content[place].view(dtype).view(shape)


class WeightFiles:
    """A file that all workers have read is written again, which spares the system finding new pages."""

    def __init__(self, folder: Path) -> None:
        self._new = (folder / f"weights-{number}" for number in itertools.count())
        self._spare: list[Path] = []

    def publish(self, weights: StreamedWeights) -> WeightFile:
        path, entries = self._spare.pop() if self._spare else next(self._new), []
        try:
            with path.open("r+b" if path.exists() else "wb") as file:
                for name, tensor in weights.items():
                    start = file.seek(-file.tell() % _ALIGNMENT, 1)
                    file.write(as_bytes(tensor).data)
                    entries.append((name, tensor.dtype, tuple(tensor.shape), slice(start, file.tell())))
        except OSError as error:
            raise OSError(f"cannot write the workers' weights to {path} (see weights_dir): {error}") from None
        return WeightFile(path, entries)

    def discard(self, parcel: WeightFile) -> None:
        self._spare.append(parcel.path)
