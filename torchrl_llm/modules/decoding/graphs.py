"""Replays decode steps as CUDA graphs, so that a token costs one launch in place of more than a thousand.

A step reads only its plan's integers, the pool and the weights, which all stay at their addresses. The first
step of a shape runs as usual, the second is captured, and from then on it is replayed.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Each graph holds a batch of logits.
_MOST_GRAPHS = 8


@dataclass
class _Entry:
    integers: Tensor
    is_warm: bool = False
    graph: torch.cuda.CUDAGraph | None = None
    logits: Tensor | None = None


class Graphs:
    """The graphs of one decoder's latest shapes.

    Args:
        is_trial: raise at a host wait in the step that runs as usual. It would make a capture fail halfway,
            which CUDA does not recover from cleanly. The setting affects all threads, so it is not always on.
    """

    def __init__(self, device: torch.device, is_trial: bool = False) -> None:
        self._device, self._is_trial = device, is_trial
        self._entries: dict[Hashable, _Entry] = {}

    def clear(self) -> None:
        """Call this when a tensor that the steps read has been replaced."""
        self._entries = {}

    def load(self, shape: Hashable, integers: np.ndarray) -> Tensor:
        """Make this plan the one to `run`, and return its integers on the device."""
        given = torch.from_numpy(integers)
        entry = self._entries.pop(shape, None) or _Entry(torch.empty_like(given, device=self._device))
        self._entries = dict([*self._entries.items(), (shape, entry)][-_MOST_GRAPHS:])
        return entry.integers.copy_(given, non_blocking=True)

    def run(self, step: Callable[[], Tensor]) -> Tensor:
        """The logits of the next step. They are overwritten by the one after it."""
        *others, entry = self._entries.values()
        if not entry.is_warm:
            entry.is_warm = True
            with self._aside():
                return _without_waits(step) if self._is_trial else step()
        if entry.graph is None:
            graph, memory = (
                torch.cuda.CUDAGraph(),
                next((one.graph.pool() for one in others if one.graph), None),
            )
            # `torch.cuda.graph` would also empty the allocator's cache, at every capture.
            with self._aside():
                graph.capture_begin(memory, capture_error_mode="thread_local")
                try:
                    entry.logits = step()
                finally:
                    graph.capture_end()
            entry.graph = graph
        entry.graph.replay()
        assert entry.logits is not None
        return entry.logits

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """CUDA captures on any stream but the default one. Autocast's cache would not last for a replay."""
        own, side = torch.cuda.current_stream(self._device), _side_stream(self._device)
        dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        side.wait_stream(own)
        with torch.cuda.stream(side), torch.autocast("cuda", dtype, enabled, cache_enabled=False):
            yield
        own.wait_stream(side)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _without_waits(step: Callable[[], Tensor]) -> Tensor:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return step()
    finally:
        torch.cuda.set_sync_debug_mode(before)
