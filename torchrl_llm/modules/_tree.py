"""Token sequences as a prefix tree, in which every distinct prefix appears once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Branch:
    """The way from a root to a leaf. Its first `shared` nodes belong to earlier branches."""

    path: np.ndarray
    shared: int

    @property
    def own(self) -> int:
        return len(self.path) - self.shared


def sort_by_prefix(sequences: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """The lexicographic order, and how many tokens each sequence shares with the one before it there."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u4").tobytes())
    shared = []
    previous = np.empty(0, dtype=np.int64)
    for index in order:
        sequence = sequences[index]
        length = min(len(previous), len(sequence))
        differences = np.flatnonzero(previous[:length] != sequence[:length])
        shared.append(int(differences[0]) if len(differences) else length)
        previous = sequence
    return order, shared


class PrefixTree:
    """Nodes in depth-first order.

    Attributes:
        tokens, positions: each node's token id, and its distance from the root.
        paths: the nodes of each input sequence.
        branches: one for each leaf. Every node is the own node of exactly one.
    """

    def __init__(self, sequences: Sequence[np.ndarray]) -> None:
        path = np.empty(0, dtype=np.int64)
        self.paths = [path] * len(sequences)
        self.branches: list[Branch] = []
        tokens, positions, size = [], [], 0
        for index, shared in zip(*sort_by_prefix(sequences), strict=True):
            sequence = sequences[index]
            tokens.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            extends_last = self.branches and shared == len(path)
            path = np.concatenate([path[:shared], np.arange(size, size + len(sequence) - shared)])
            size += len(sequence) - shared
            self.paths[index] = path
            self.branches.append(Branch(path, self.branches.pop().shared if extends_last else shared))
        self.tokens = np.concatenate(tokens)
        self.positions = np.concatenate(positions)
