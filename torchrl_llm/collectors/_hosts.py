"""Where workers run, and how weights reach them."""

from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor

from ..modules._weights import StreamedWeights

_SHARD_BYTES = 256 << 20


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


def shards_of(weights: StreamedWeights) -> Iterator[dict[str, Tensor]]:
    """On the CPU, a piece at a time, so that the sender never holds a second copy of a model."""
    shard: dict[str, Tensor] = {}
    size, memory = 0, set()
    for name, tensor in weights.items():
        tensor = tensor.cpu().contiguous()
        # safetensors refuses tensors that share memory, as a state dict's tied weights do.
        shard[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in memory else tensor
        memory.add(shard[name].untyped_storage().data_ptr())
        if (size := size + tensor.nbytes) >= _SHARD_BYTES:
            yield shard
            shard, size, memory = {}, 0, set()
    if shard:
        yield shard
