"""Saves rows and other state to disk, and sends rows between processes.

Rows are ragged and hold Python objects, so TorchRL's tensor storages and their checkpoints don't fit them.
This module has three things in their place:

- `write_plain` and `read_plain` store nested Python values and tensors as a JSON file and a safetensors file.
  Nothing is pickled, so opening a checkpoint runs no code.
- `pack_rows` and `unpack_rows` pickle rows quickly, for messages between this package's own processes.
- `RowStorage` is a replay buffer's storage for rows, which it saves with `write_plain`.
"""

import base64
import contextlib
import copy
import datetime
import io
import json
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import safetensors
import safetensors.torch
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import ListStorage

from ..utils.checks import check_format
from .buffer_compat import refuse_other_processes
from .entries import wrap
from .images.processing import ProcessedImage
from .images.refs import ImageRef
from .kept import is_truncated
from .rows import images_of_row, is_trained

# Types that a data set's columns may hold and JSON lacks, as tag: (type, to text, from text).
# A datetime is also a date, so it comes first.
_AS_TEXT: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
}


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file that follows the user's umask. The library alone would make it private."""
    path.touch()
    mode = path.stat().st_mode
    safetensors.torch.save_file(tensors, path)
    with contextlib.suppress(PermissionError):  # Some mounted file systems have no modes.
        path.chmod(mode)


def write_plain(state: Mapping[str, Any], folder: Path, name: str) -> None:
    """Write `state` to `<name>.json` and `<name>.safetensors` in the folder.

    Each image is stored once. A value of an unknown type is saved as its `repr`, with a warning.

    Example:
        >>> from pathlib import Path
        >>> import torch
        >>> from torchrl_llm.data.serialization import read_plain, write_plain
        >>> write_plain({"ids": torch.tensor([1, 2]), "seen": {3: (4, b"5")}}, Path("saved"), "state")
        >>> read_plain(Path("saved"), "state")
        {'ids': tensor([1, 2]), 'seen': {3: (4, b'5')}}
    """
    encoder = _Encoder()
    text = json.dumps({key: encoder.encode(value) for key, value in state.items()})
    folder.mkdir(parents=True, exist_ok=True)
    joined = {dtype: torch.cat(parts) for dtype, parts in encoder.tensors.items()}
    write_tensors(joined, folder / f"{name}.safetensors")
    (folder / f"{name}.json").write_text(text)


def read_plain(folder: Path, name: str) -> dict[str, Any]:
    """Read what `write_plain` wrote. Tensors come back on the CPU."""
    encoded = json.loads((folder / f"{name}.json").read_text())
    decoder = _Decoder(safetensors.torch.load_file(folder / f"{name}.safetensors"))
    return {key: decoder.decode(value) for key, value in encoded.items()}


def plain_copy(state: Any, owner: str, also: tuple[type, ...] = ()) -> Any:
    """A deep copy of a state, which is refused if `read_plain` would not give it back as it is.

    Args:
        also: further kinds of dict, which may come back as plain ones.
    """
    leaves: tuple[type, ...] = (type(None), str, int, float, Tensor, np.generic, ImageRef, ProcessedImage)
    leaves += tuple(kind for kind, _, _ in _AS_TEXT.values())
    waiting = [state]
    while waiting:
        if type(value := waiting.pop()) in (dict, OrderedDict, *also):
            waiting += [*value, *value.values()]
        elif type(value) in (list, tuple, set):
            waiting += value
        elif isinstance(value, np.ndarray):
            waiting += value.flat if value.dtype == object else ()
        # A sharded tensor can be read only by all ranks together.
        elif not isinstance(value, leaves) or hasattr(value, "device_mesh"):
            raise TypeError(
                f"the state of {owner} holds a {type(value).__name__}, but a checkpoint takes only numbers, "
                "text, whole tensors and arrays, in plain dicts, lists, tuples and sets"
            )
    return copy.deepcopy(state)


class _Encoder:
    """Converts values to JSON, in which each object is `{type tag: content}`.

    A tensor leaves only its dtype and shape in the JSON. Its data is appended to `tensors[dtype]`. An image
    is written where it first occurs, and is a number from then on.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, list[Tensor]] = {}
        self._images: dict[ImageRef | ProcessedImage, int] = {}

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            self.tensors.setdefault(dtype, []).append(value.detach().flatten().cpu())
            return {"tensor": [dtype, list(value.shape)]}
        if isinstance(value, dict):
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple | set | frozenset):
            items = list(map(self.encode, value))
            return (
                items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else "set": items}
            )
        if isinstance(value, np.ndarray | np.generic):
            return {"array": [value.dtype.str, self.encode(value.tolist())]}
        if isinstance(value, ImageRef | ProcessedImage):
            return {"same_image": self._images[value]} if value in self._images else self._image(value)
        for tag, (kind, to_text, _) in _AS_TEXT.items():
            if isinstance(value, kind):
                return {tag: to_text(value)}
        warnings.warn(
            f"a {type(value).__name__} cannot be saved without pickling, and is saved as text", stacklevel=1
        )
        return repr(value)

    def _image(self, image: ImageRef | ProcessedImage) -> dict[str, Any]:
        if isinstance(image, ImageRef):
            data = torch.frombuffer(bytearray(image.read()), dtype=torch.uint8)
            encoded = {"image": [image.digest, self.encode(data)]}
        else:
            encoded = {"processed_image": [self.encode(image.source), list(image.ids), image.settings]}
        self._images[image] = len(self._images)
        return encoded


class _Decoder:
    """Undoes `_Encoder`. Each tensor is taken off the front of `tensors[dtype]`, in the order of writing."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self._images: list[ImageRef | ProcessedImage] = []

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag == "tensor":
            dtype, shape = content
            size = torch.Size(shape).numel()
            first, self._tensors[dtype] = self._tensors[dtype][:size], self._tensors[dtype][size:]
            return first.view(shape).clone()
        if tag == "array":
            return np.array(self.decode(content[1]), dtype=content[0])[()]
        if tag in ("image", "processed_image"):
            first, *others = self.decode(content)
            is_file = tag == "image"
            self._images.append(
                ImageRef(first, _data=others[0].numpy().tobytes())
                if is_file
                else ProcessedImage.of(first, *others)
            )
            return self._images[-1]
        if tag == "same_image":
            return self._images[content]
        if tag in _AS_TEXT:
            return _AS_TEXT[tag][2](content)
        containers: dict[str, Any] = {"tuple": tuple, "set": set, "dict": dict}
        return containers[tag](self.decode(content))


PlainRow = dict[str, dict[str, Any]]


def to_plain(row: TensorDictBase) -> PlainRow:
    """Convert a row to nested dicts of its tensors (copied), its Python objects and its sub-TensorDicts."""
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
    """Undo `to_plain`."""
    objects = {key: wrap(value) for key, value in plain["objects"].items()}
    nodes = {key: from_plain(value) for key, value in plain["nodes"].items()}
    return TensorDict(plain["tensors"] | objects | nodes)


def state_of_rows(rows: Sequence[TensorDictBase]) -> dict[str, Any]:
    """The state of something that holds rows.

    A release that knows only format 1 would score truncated rows over the whole vocabulary, score rows
    without their images, and train those that are not to be trained. So a state that has such a row is of
    format 2, which is the same in all else.
    """
    is_newer = any(is_truncated(row) or images_of_row(row) or not is_trained(row) for row in rows)
    return {"format": 2 if is_newer else 1, "rows": [to_plain(row) for row in rows]}


def rows_of_state(owner: str, state: Mapping[str, Any]) -> list[TensorDictBase]:
    """Undo `state_of_rows`. `owner` is for the error."""
    if state.get("format") != 1:
        check_format(owner, state, 2)
    return [from_plain(row) for row in state["rows"]]


class _ArrayPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Pickling a small tensor takes many times as long as pickling a NumPy array, which has no bf16.
        if type(value) is torch.Tensor and value.dtype != torch.bfloat16:
            return torch.as_tensor, (value.numpy(force=True),)
        return super().reducer_override(value)


def pack_rows(rows: Iterable[TensorDictBase]) -> bytes:
    """Pickle rows for another process."""
    _ArrayPickler(file := io.BytesIO()).dump([to_plain(row) for row in rows])
    return file.getvalue()


def unpack_rows(packed: bytes) -> list[TensorDictBase]:
    """Undo `pack_rows`. This unpickles, so it is only for bytes from this package's own processes."""
    return [from_plain(row) for row in pickle.loads(packed)]


class RowStorage(ListStorage):
    """A replay buffer's storage that keeps each row as a TensorDict, and saves them without pickling."""

    def _set_item(self, cursor: int, data: TensorDictBase) -> None:
        # A copy, so that what the writer does to its batch later does not reach the stored row.
        super()._set_item(cursor, data.copy())

    def __getstate__(self) -> dict[str, Any]:
        refuse_other_processes(self)
        return super().__getstate__()

    def state_dict(self) -> dict[str, Any]:
        return state_of_rows(self._storage)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if len(rows := rows_of_state("replay buffer", state_dict)) > self.max_size:
            raise ValueError(f"the saved buffer has {len(rows)} rows, over the capacity {self.max_size}")
        self._storage = rows

    def dumps(self, path: str | Path) -> None:
        write_plain(self.state_dict(), Path(path), "rows")

    def loads(self, path: str | Path) -> None:
        try:
            state = read_plain(Path(path), "rows")
        except (ValueError, safetensors.SafetensorError, KeyError, RuntimeError) as error:
            raise ValueError(f"the saved buffer in {path} is damaged: {error}") from error
        self.load_state_dict(state)
