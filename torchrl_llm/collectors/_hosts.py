"""Where workers run, and how weights reach them."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..modules._weights import StreamedWeights

OF_PROCESSES = ("threads", "gpus", "weights_dir")
"""The collector's options that only local processes have."""


class WorkerLost(Exception):
    pass


class Link(Protocol):
    def send(self, order: object) -> None:
        """Returns at once. An order to a lost worker is dropped."""

    def receive(self) -> Any:
        """Waits for a message, or raises `WorkerLost`."""

    def close(self) -> None: ...


class Host(Protocol):
    def launch(self, index: int) -> Link: ...

    def publish(self, weights: StreamedWeights) -> Any:
        """A parcel that every worker can read."""

    def discard(self, parcel: Any) -> None: ...

    def close(self) -> None: ...


def as_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()
