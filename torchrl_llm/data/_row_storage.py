"""A storage for ragged rows that can be saved, as JSON and safetensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ListStorage

from .._checks import check_format
from ._plain_rows import from_plain, to_plain


class RowStorage(ListStorage):
    def _set_item(self, cursor: int, data: TensorDictBase) -> None:
        # A copy, so that what the writer does to its batch later does not reach the stored row.
        super()._set_item(cursor, data.copy())

    def state_dict(self) -> dict[str, Any]:
        return {"format": 1, "rows": [to_plain(row) for row in self._storage]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_format("replay buffer", state_dict, 1)
        if len(state_dict["rows"]) > self.max_size:
            raise ValueError(
                f"the saved buffer has {len(state_dict['rows'])} rows, over the capacity {self.max_size}"
            )
        self._storage = [from_plain(row) for row in state_dict["rows"]]

    def dumps(self, path: str | Path) -> None:
        tensors: dict[str, list[Tensor]] = {}
        state = self.state_dict()
        text = json.dumps({**state, "rows": _encode(state["rows"], tensors)})
        folder = Path(path)
        folder.mkdir(parents=True, exist_ok=True)
        joined = {dtype: torch.cat(parts) for dtype, parts in tensors.items()}
        safetensors.torch.save_file(joined, folder / "rows.safetensors")
        (folder / "rows.json").write_text(text)

    def loads(self, path: str | Path) -> None:
        folder = Path(path)
        try:
            state = json.loads((folder / "rows.json").read_text())
            check_format("replay buffer", state, 1)
            tensors = safetensors.torch.load_file(folder / "rows.safetensors")
            rows = _decode(state["rows"], tensors)
        except (json.JSONDecodeError, safetensors.SafetensorError, KeyError, RuntimeError) as error:
            raise ValueError(f"the saved buffer in {folder} is damaged: {error}") from error
        self.load_state_dict({**state, "rows": rows})


def _encode(value: Any, tensors: dict[str, list[Tensor]]) -> Any:
    """JSON in which every object is a tag. Tensors of a dtype lie end to end, in the order they are met."""
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        tensors.setdefault(dtype, []).append(value.flatten().cpu())
        return {"tensor": [dtype, list(value.shape)]}
    if isinstance(value, dict):
        return {"dict": [[_encode(key, tensors), _encode(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a row holds a {type(value).__name__}, but only tensors and JSON's types can be saved")


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        dtype, shape = value["tensor"]
        size = torch.Size(shape).numel()
        first, tensors[dtype] = tensors[dtype][:size], tensors[dtype][size:]
        return first.view(shape).clone()
    if "tuple" in value:
        return tuple(_decode(value["tuple"], tensors))
    return dict(_decode(value["dict"], tensors))
