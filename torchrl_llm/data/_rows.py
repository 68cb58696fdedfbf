"""The row contract: key names, and moving between batches and rows. See docs/parts.md."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor

Key = str | tuple[str, ...]

PROMPT = ("tokens", "prompt")
RESPONSE = ("tokens", "response")
LOG_PROBS = ("log_probs", "response")
REF_LOG_PROBS = ("ref_log_probs", "response")
PROXIMAL_LOG_PROBS = ("proximal_log_probs", "response")
RESCORED = ("rescored_log_probs", "response")
LIKELIHOOD_MASK = ("masks", "likelihood")
TEXT = ("text", "response")
REWARD = ("next", "reward")
DONE = ("next", "done")
TRUNCATED = ("next", "truncated")

_REQUIRED: Any = object()


def rows_of(batch: TensorDictBase) -> list[TensorDictBase]:
    """The rows of a batch of any shape. Those of a lazy stack are the stack's own, not copies."""
    if isinstance(batch, list | tuple):
        return [row for part in batch for row in rows_of(part)]
    if not is_tensor_collection(batch):
        raise TypeError(f"expected a TensorDict, or a lazy stack of them, not {type(batch).__name__}")
    if batch.ndim == 0:
        return [batch]
    if batch.numel() == 0 or 0 in batch.shape:
        return []
    return [row for part in batch.unbind(0) for row in rows_of(part)]


def stack_rows(rows: Iterable[TensorDictBase]) -> TensorDictBase:
    return LazyStackedTensorDict(*rows, stack_dim=0)


def read(row: TensorDictBase, key: Key, default: Any = _REQUIRED) -> Any:
    """A row's tensor, or the Python object that it holds under the key."""
    value = row.get(key, None)
    if value is None:
        if default is _REQUIRED:
            raise KeyError(f"a row has no {key!r}")
        return default
    return value.tolist() if is_non_tensor(value) else value


def write_object(row: TensorDictBase, key: Key, value: Any) -> None:
    """Store a Python object whole: a plain `set` would turn tuples into tensors and dicts into nodes."""
    row.set(key, NonTensorData(value))


def token_ids(value: Any, name: Key) -> torch.Tensor:
    ids = torch.as_tensor(value)
    if ids.ndim != 1 or (ids.is_floating_point() and ids.numel()):
        raise ValueError(f"{name!r} must be 1-D token ids in each row, not {ids.dtype} {list(ids.shape)}")
    return ids.to("cpu", torch.long)


def refuse_media(row: TensorDictBase) -> None:
    if read(row, "media", None) is not None:
        raise ValueError("rows with 'media' are not supported: shared prefixes would merge different images")


def is_stepped(row: TensorDictBase) -> bool:
    """False for a row that TorchRL's `_step` mask leaves out, since its episode has ended."""
    return bool(read(row, "_step", True))
