"""Finds the episodes among rows."""

from collections import Counter
from collections.abc import Sequence

from tensordict import TensorDictBase

from ._rows import DONE, read


def turn_of(row: TensorDictBase) -> int | None:
    turn = read(row, "turn", None)
    return None if turn is None else int(turn)


def ends_episode(row: TensorDictBase) -> bool:
    return bool(read(row, DONE, True))


def find_episodes(rows: Sequence[TensorDictBase]) -> list[list[int]]:
    """The indices of each episode's rows, by turn. An episode that was drawn twice counts as two."""
    episodes: dict[object, list[int]] = {}
    seen: Counter[object] = Counter()
    for index, row in enumerate(rows):
        if (episode_id := read(row, "episode_id", None)) is None:
            episodes[index] = [index]
            continue
        turn = turn_of(row)
        place = (int(episode_id), turn)
        episodes.setdefault((int(episode_id), seen[place]), []).append(index)
        # Without turn numbers, a repeat can only be told by the end of the episode before it.
        seen[place] += turn is not None or bool(read(row, DONE, False))
    return [sorted(indices, key=lambda index: turn_of(rows[index]) or 0) for indices in episodes.values()]


def is_whole(rows: Sequence[TensorDictBase]) -> bool:
    """Whether these rows, in the order of their turns, are all of one episode."""
    if read(rows[0], "episode_id", None) is None:
        return True
    return ends_episode(rows[-1]) and all(turn_of(row) in (None, place) for place, row in enumerate(rows))
