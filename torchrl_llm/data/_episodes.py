"""Finds the episodes among rows."""

from collections import Counter
from collections.abc import Sequence

from tensordict import TensorDictBase

from ._rows import DONE, PROMPT, RESPONSE, read


def turn_of(row: TensorDictBase) -> int | None:
    turn = read(row, "turn", None)
    return None if turn is None else int(turn)


def ends_episode(row: TensorDictBase) -> bool:
    return bool(read(row, DONE, True))


def _tokens(row: TensorDictBase) -> tuple[tuple[int, ...], ...]:
    return tuple(
        tuple(ids.tolist()) for key in (PROMPT, RESPONSE) if (ids := read(row, key, None)) is not None
    )


def find_episodes(rows: Sequence[TensorDictBase]) -> list[list[int]]:
    """The indices of each episode's rows, by turn. An episode that was drawn twice counts as two."""
    episodes: dict[object, list[int]] = {}
    seen: Counter[object] = Counter()
    for index, row in enumerate(rows):
        if (episode_id := read(row, "episode_id", None)) is None:
            episodes[index] = [index]
            continue
        # Without turn numbers, a repeat is told by its tokens.
        turn = turn_of(row)
        place = int(episode_id), _tokens(row) if turn is None else turn
        episodes.setdefault((int(episode_id), seen[place]), []).append(index)
        seen[place] += 1
    return [sorted(indices, key=lambda index: turn_of(rows[index]) or 0) for indices in episodes.values()]


def find_groups(rows: Sequence[TensorDictBase]) -> list[list[list[int]]]:
    """Each group's episodes, as `find_episodes` gives them."""
    groups: dict[int, list[list[int]]] = {}
    for episode in find_episodes(rows):
        groups.setdefault(int(rows[episode[0]]["group_id"]), []).append(episode)
    return list(groups.values())


def is_whole(rows: Sequence[TensorDictBase]) -> bool:
    """Whether these rows, in the order of their turns, are all of one episode."""
    if read(rows[0], "episode_id", None) is None:
        return True
    return ends_episode(rows[-1]) and all(turn_of(row) in (None, place) for place, row in enumerate(rows))
