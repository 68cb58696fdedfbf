"""Weighted draws from many slots, without a pass over all of them."""

import numpy as np

_BLOCK = 256


class SumTable:
    """Weights in blocks, each with its sum. A draw looks at the sums, and then at one block."""

    def __init__(self) -> None:
        self._weights = np.zeros((0, _BLOCK))
        self._sums = np.zeros(0)

    def set(self, slot: int, weight: float) -> None:
        block, place = divmod(slot, _BLOCK)
        if block >= len(self._sums):
            more = 2 * block + 1 - len(self._sums)
            self._weights, self._sums = (
                np.pad(self._weights, ((0, more), (0, 0))),
                np.pad(self._sums, (0, more)),
            )
        self._weights[block, place] = weight
        # Summed anew, since adding differences would let rounding errors pile up.
        self._sums[block] = self._weights[block].sum()

    def any(self) -> bool:
        return bool(self._sums.any())

    def draw(self, count: int, generator: np.random.Generator) -> list[int]:
        """With replacement, in proportion to the weights."""
        uniforms = generator.random((2, count))
        cumulative = self._sums.cumsum()
        blocks = cumulative.searchsorted(uniforms[0] * cumulative[-1], side="right")
        within = self._weights[blocks].cumsum(1)
        places = (within <= uniforms[1][:, None] * within[:, -1:]).sum(1)
        return (blocks * _BLOCK + places).tolist()
