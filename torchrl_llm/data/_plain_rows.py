"""Rows as built-in containers and tensors, which `torch.load` reads with `weights_only`."""

from typing import Any

from tensordict import NonTensorData, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor

PlainRow = dict[str, dict[str, Any]]


def to_plain(row: TensorDictBase) -> PlainRow:
    plain: PlainRow = {"tensors": {}, "objects": {}, "nodes": {}}
    for key, value in row.items():
        if is_non_tensor(value):
            plain["objects"][key] = value.tolist()
        elif is_tensor_collection(value):
            plain["nodes"][key] = to_plain(value)
        else:
            plain["tensors"][key] = value.detach().clone()
    return plain


def from_plain(plain: PlainRow) -> TensorDictBase:
    objects = {key: NonTensorData(value) for key, value in plain["objects"].items()}
    nodes = {key: from_plain(value) for key, value in plain["nodes"].items()}
    return TensorDict(plain["tensors"] | objects | nodes)
