"""A storage for ragged rows that can be saved, as JSON and safetensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
from tensordict import TensorDictBase
from torchrl.data import ListStorage

from .._checks import check_format
from ._buffer_link import refuse_other_processes
from ._plain_files import read_plain, write_plain
from ._plain_rows import from_plain, to_plain


class RowStorage(ListStorage):
    def _set_item(self, cursor: int, data: TensorDictBase) -> None:
        # A copy, so that what the writer does to its batch later does not reach the stored row.
        super()._set_item(cursor, data.copy())

    def __getstate__(self) -> dict[str, Any]:
        refuse_other_processes(self)
        return super().__getstate__()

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
        write_plain(self.state_dict(), Path(path), "rows")

    def loads(self, path: str | Path) -> None:
        try:
            state = read_plain(Path(path), "rows")
        except (ValueError, safetensors.SafetensorError, KeyError, RuntimeError) as error:
            raise ValueError(f"the saved buffer in {path} is damaged: {error}") from error
        self.load_state_dict(state)
