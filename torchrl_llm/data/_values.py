"""Copies a row into plain Python values, within limits on its size and depth."""

from collections.abc import Mapping
from typing import Any

MAX_ROW_SIZE = 20_000_000
MAX_DEPTH = 100
TOO_LARGE = f"the row is too large (over {MAX_ROW_SIZE:,} characters)"
TOO_DEEP = f"the row is nested too deeply (over {MAX_DEPTH} levels)"

# Every value counts as some characters, so that a row of many small ones is bounded too.
_VALUE_SIZE = 4
_SCALARS = frozenset({int, float, bool, type(None)})


class PlainCopy:
    """`value` is the copy, and `size` its size in characters. Objects of unknown types are kept."""

    __slots__ = ("size", "value")

    def __init__(self, original: Any) -> None:
        self.size = 0
        self.value = self._copy(original, 1)
        self._grow(0)

    def _copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str or kind is bytes:
            self.size += len(value)
            return value
        if kind in _SCALARS:
            return value
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if kind is dict or isinstance(value, Mapping):
            self._grow(len(value))
            return {key: self._copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list) or kind is tuple:
            self._grow(len(value))
            items = [self._copy(item, depth + 1) for item in value]
            return tuple(items) if kind is tuple else items
        # Arrays, tensors and their scalars, without importing their libraries.
        return self._copy(value.tolist(), depth + 1) if hasattr(kind, "tolist") else value

    def _grow(self, values: int) -> None:
        self.size += values * _VALUE_SIZE
        if self.size > MAX_ROW_SIZE:
            raise ValueError(TOO_LARGE)
