"""Rows as bytes, on their way between our own processes. Nothing that is stored uses this."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import cloudpickle
import torch
from tensordict import TensorDictBase

from ._plain_rows import from_plain, to_plain


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A small tensor's own pickling takes many times as long as an array's.
        if type(value) is torch.Tensor and value.dtype != torch.bfloat16:
            return torch.as_tensor, (value.numpy(force=True),)
        return super().reducer_override(value)


def pack_rows(rows: Iterable[TensorDictBase]) -> bytes:
    _Pickler(file := io.BytesIO()).dump([to_plain(row) for row in rows])
    return file.getvalue()


def unpack_rows(packed: bytes) -> list[TensorDictBase]:
    return [from_plain(row) for row in pickle.loads(packed)]
