"""A decode step's attention on a CPU, where one kernel call reads the pages as they lie in the pool."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..attention.interface import Mask, Scores
from ..attention.tree_attention import attend_to_runs
from ..cpu.attention import LANES_IN_DECODING, KeyRuns
from .pages import PAGE, Path


class PageRuns:
    """The runs of keys of some rows' pages, for as long as the rows and the pages' places stay the same."""

    def __init__(self, paths: Sequence[Path]) -> None:
        spans = [[(page.place, end, page.start) for page, end in path.spans()] for path in paths]
        # In this order, the readers of a page are neighbours, and those that leave it sooner come first.
        self._order = np.array(sorted(range(len(paths)), key=spans.__getitem__))
        readers: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for query, row in enumerate(self._order):
            for place, end, start in spans[row]:
                readers.setdefault((place, start), []).append((query, end))
        runs = []
        for (place, start), own in readers.items():
            reached = start
            for query, end in own:
                if end > reached:
                    runs.append((place, reached - start, end - reached, reached, query, own[-1][0] + 1))
                    reached = end
        self._runs = np.array(runs)
        self._of_step: dict[tuple[Mask, int], KeyRuns] = {}

    def begin_step(self, positions: Tensor) -> None:
        self._positions, self._of_step = positions, {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Mask, scores: Scores) -> Tensor:
        """`keys` and `values` are the pool's, `[places, key heads, PAGE, width]`."""
        places, heads = keys.shape[:2]
        if (runs := self._of_step.get((mask, heads))) is None:
            positions = self._positions.numpy()[self._order]
            first_seen = mask.first_seen(int(positions.max()) + 1, query.device)[positions]
            first_keys = self._runs[:, 0] * heads * PAGE + self._runs[:, 1]
            tables = (
                np.column_stack([first_keys, self._runs[:, 2:]]),
                np.stack([self._order, first_seen, positions], 1),
            )
            runs = self._of_step[mask, heads] = KeyRuns(*tables, LANES_IN_DECODING)
        # Seen as `[keys, key heads, width]`, in which only the first head's keys of each place are asked for.
        count = (places - 1) * heads * PAGE + PAGE
        key, value = (
            one.as_strided((count, heads, one.shape[3]), (one.shape[3], PAGE * one.shape[3], 1))
            for one in (keys, values)
        )
        return attend_to_runs(query, key, value, runs, scores)
