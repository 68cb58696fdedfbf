"""`StreamedWeights`: a model's weights as a series of buckets, each of which is made when it is asked for.

A bucket is one tensor of bytes that holds several weights end to end. Whatever moves weights, between ranks,
devices or processes, moves a bucket at a time. So small weights share a transfer, and nobody holds a second
copy of the model.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, distributed, nn

from .model.unwrapping import unsharded

# A bucket is this share of the whole, within these limits. A larger weight has a bucket to itself.
_SHARE, _LEAST_BYTES, _MOST_BYTES = 1 / 32, 1 << 20, 256 << 20
_ALIGNMENT = 64


class Entry(NamedTuple):
    """A weight as it travels. Its dtype may be narrower than the one that it is stored in."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Bucket = tuple[Entry, ...]
"""What a bucket holds, in order."""


def size_of(bucket: Sequence[Entry]) -> int:
    """In bytes, with the padding that aligns each weight."""
    return sum(entry.nbytes + -entry.nbytes % _ALIGNMENT for entry in bucket)


def into_buckets(entries: Sequence[Entry]) -> list[Bucket]:
    """Divide weights into buckets, and keep their order."""
    limit = min(max(int(size_of(entries) * _SHARE), _LEAST_BYTES), _MOST_BYTES)
    buckets: list[list[Entry]] = []
    room = 0
    for entry in entries:
        if not buckets or size_of([entry]) > room:
            buckets.append([])
            room = limit
        buckets[-1].append(entry)
        room -= size_of([entry])
    return [tuple(bucket) for bucket in buckets]


def unpack(bucket: Bucket, content: Tensor) -> dict[str, Tensor]:
    """The weights in a bucket's bytes, as views. Leading dimensions of `content` stay in front."""
    weights, start = {}, 0
    for entry in bucket:
        own = content[..., start : start + entry.nbytes].view(entry.dtype)
        weights[entry.name] = own.view((*content.shape[:-1], *entry.shape))
        start += size_of([entry])
    return weights


@torch.no_grad()
def pack(bucket: Bucket, weights: Mapping[str, Tensor]) -> Tensor:
    """A bucket's bytes, on its weights' device. If any are sharded, all ranks must call this together."""
    content = torch.zeros(size_of(bucket), dtype=torch.uint8, device=weights[bucket[0].name].device)
    gathered = _gather_rows([entry for entry in bucket if _is_cut_into_rows(weights[entry.name])], weights)
    for name, place in unpack(bucket, content).items():
        if name not in gathered:
            place.copy_(unsharded(weights[name].detach()))
            continue
        for rows, shard in zip(place.split(gathered[name].shape[1]), gathered[name], strict=False):
            rows.copy_(shard[: len(rows)])
    return content


def _is_cut_into_rows(tensor: Any) -> bool:
    """Whether it is sharded as FSDP does it: each rank has the same number of rows, until those run out."""
    if not hasattr(tensor, "placements") or not tensor.numel():
        return False
    from torch.distributed.tensor import Shard

    return tensor.placements == (Shard(0),) and tensor.device_mesh.size() == distributed.get_world_size()


def _gather_rows(entries: Sequence[Entry], weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each weight as `[ranks, rows of a rank, ...]`, cast before one exchange gathers them all."""
    if not entries:
        return {}
    first = weights[entries[0].name]
    ranks = first.device_mesh.size()
    shards = tuple(one._replace(shape=(-(-one.shape[0] // ranks), *one.shape[1:])) for one in entries)
    own = torch.zeros(size_of(shards), dtype=torch.uint8, device=first.device)
    for name, place in unpack(shards, own).items():
        rows = weights[name].to_local()
        place[: len(rows)].copy_(rows)
    whole = own.new_empty(ranks * len(own))
    distributed.all_gather_into_tensor(whole, own, first.device_mesh.get_group())
    return unpack(shards, whole.view(ranks, -1))


@dataclass(frozen=True)
class StreamedWeights:
    """Named weights that are packed, gathered or received a bucket at a time, in any order.

    Attributes:
        buckets: what each holds. A tied weight comes under one of its names.
        read: makes a bucket's bytes, anew at each call.
        device: where those bytes are.
        model: the sharded model that the weights are from, if it is at hand. Only its structure is read.
    """

    buckets: Sequence[Bucket]
    read: Callable[[Bucket], Tensor]
    device: torch.device
    model: nn.Module | None = None

    @classmethod
    def of(cls, weights: Mapping[str, Tensor]) -> Self:
        """These tensors, with the values that they have when a bucket is read."""
        entries = [Entry(name, tuple(one.shape), one.dtype) for name, one in weights.items()]
        device = next((one.device for one in weights.values()), torch.device("cpu"))
        return cls(into_buckets(entries), lambda bucket: pack(bucket, weights), device)

    @property
    def entries(self) -> list[Entry]:
        return [entry for bucket in self.buckets for entry in bucket]

    def items(self, device: torch.device | None = None) -> Iterator[tuple[str, Tensor]]:
        for bucket in self.buckets:
            yield from unpack(bucket, self.read(bucket).to(device)).items()

    def narrowed(self, dtypes: Mapping[str, torch.dtype]) -> Self:
        """The same weights, with those that `dtypes` names rounded to it, wherever that saves bytes."""

        def narrow(entry: Entry) -> Entry:
            dtype = dtypes.get(entry.name, entry.dtype)
            is_smaller = entry.dtype.is_floating_point and dtype.itemsize < entry.dtype.itemsize
            return entry._replace(dtype=dtype) if is_smaller else entry

        entries = [narrow(entry) for entry in self.entries]
        return self if entries == self.entries else replace(self, buckets=into_buckets(entries))
