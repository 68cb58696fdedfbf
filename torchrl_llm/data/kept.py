"""The sets of tokens that top-k and top-p left to the sampler, read from a row and checked.

A truncated row is scored over the very sets that it was drawn from. They cannot be worked out again from the
learner's logits: once the weights have moved, those would give other sets, which may lack the sampled token.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tensordict import TensorDictBase

from .rows import KEPT_COUNTS, KEPT_TOKENS, Turn, read

PADDING = -1
"""Fills up the ids of a row in a dense batch."""


def is_truncated(row: TensorDictBase) -> bool:
    """Whether the row's tokens were drawn from less than the whole vocabulary."""
    if read(row, "top_k", 0) > 0 or read(row, "top_p", 1) < 1:
        return True
    # In a dense batch, plain rows have these keys too, with nothing but padding.
    counts, ids = read(row, KEPT_COUNTS, None), read(row, KEPT_TOKENS, None)
    return bool((counts is not None and counts.any()) or (ids is not None and (ids != PADDING).any()))


@dataclass(frozen=True, eq=False)
class KeptSets:
    """One set of ids for each of some tokens. No set is empty.

    Attributes:
        ids: all the sets, end to end.
        counts: `[tokens]`, the size of each.

    Example:
        >>> import numpy as np
        >>> from torchrl_llm.data.kept import KeptSets
        >>> sets = KeptSets(ids=np.array([7, 3, 5, 3, 7]), counts=np.array([2, 1, 2]))
        >>> sets.take(np.array([2, 1])).ids.tolist(), bool(sets.hashes[0] == sets.hashes[2])
        ([3, 7, 5], True)
    """

    ids: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, turn: Turn) -> "KeptSets | None":
        """The sets of a turn's response tokens, or None if it was not truncated."""
        if not turn.response_length or not is_truncated(turn.row):
            return None
        ids, counts = read(turn.row, KEPT_TOKENS, None), turn.per_response_token(KEPT_COUNTS)
        if ids is None or counts is None:
            raise ValueError(
                f"a row was sampled with top_k or top_p, but has no "
                f"{KEPT_TOKENS if ids is None else KEPT_COUNTS!r}, so the distribution of its tokens is "
                "unknown: a variant with for_training=False, as in evaluation, does not store what it kept"
            )
        if ids.ndim != 1 or ids.is_floating_point() or counts.is_floating_point():
            raise ValueError(f"a row's {KEPT_TOKENS!r} and {KEPT_COUNTS!r} must be 1-D integers")
        stored, sizes = ids.cpu().numpy(), counts.long().numpy()
        if sizes.min() < 1:
            raise ValueError(f"a row's {KEPT_COUNTS!r} has {sizes.min()}, but a draw is among 1 or more")
        if (total := sizes.sum()) > len(stored) or (stored[total:] != PADDING).any():
            raise ValueError(
                f"a row's kept sets don't add up: {KEPT_COUNTS!r} comes to {total}, "
                f"but {KEPT_TOKENS!r} has {len(stored)} ids"
            )
        sets = cls(stored[:total], sizes)
        sets._check(turn.tokens[turn.prompt_length :])
        return sets

    def _check(self, sampled: np.ndarray) -> None:
        if len(outside := self.ids[(self.ids < 0) | (self.ids > np.iinfo(np.int32).max)]):
            raise ValueError(f"a row's {KEPT_TOKENS!r} has {outside[0]}, which is outside any vocabulary")
        pairs = np.sort(self.owners() << 32 | self.ids)
        if len(twice := pairs[1:][pairs[1:] == pairs[:-1]]):
            place, token = divmod(twice[0], 1 << 32)
            raise ValueError(f"the kept set of a row's response token {place} has the id {token} twice")
        is_kept = np.logical_or.reduceat(self.ids == sampled.repeat(self.counts), self._starts)
        if not is_kept[place := is_kept.argmin()]:
            raise ValueError(
                f"a row's response token {place}, the id {sampled[place]}, is not in its kept set, so it was "
                f"not drawn from that: whatever edits a response must edit {KEPT_TOKENS[0]!r} too"
            )

    @classmethod
    def joined(cls, parts: Sequence["KeptSets"]) -> "KeptSets":
        return cls(np.concatenate([one.ids for one in parts]), np.concatenate([one.counts for one in parts]))

    def __len__(self) -> int:
        return len(self.counts)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return self.counts.cumsum() - self.counts

    def owners(self) -> np.ndarray:
        """For each of the `ids`, the index of the token whose set it is in."""
        return np.arange(len(self)).repeat(self.counts)

    def take(self, tokens: np.ndarray) -> "KeptSets":
        """The sets of the tokens with these indices."""
        counts = self.counts[tokens]
        shifts = self._starts[tokens] - (counts.cumsum() - counts)
        return KeptSets(self.ids[shifts.repeat(counts) + np.arange(counts.sum())], counts)

    @functools.cached_property
    def hashes(self) -> np.ndarray:
        """`[tokens]` of 64 bits, which are equal for sets that have the same ids in any order."""
        return np.add.reduceat(scrambled(self.ids.astype(np.uint64) + np.uint64(1)), self._starts)


def scrambled(values: np.ndarray) -> np.ndarray:
    """A hash of each uint64, with the constants of SplitMix64. Sums over different values then differ."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ (values >> np.uint64(30))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))
