"""Divides a batch into units, and gives each its weight within the whole batch."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import distributed

from ..data._episodes import find_episodes, is_whole
from ._aggregation import Aggregation, token_weights
from ._terms import Sums, Unit
from ._training_rows import TrainingRow


def make_units(
    rows: Sequence[TrainingRow],
    aggregation: Aggregation,
    whole_episodes: bool,
    process_group: "distributed.ProcessGroup | None",
) -> list[Unit]:
    episodes = [
        [rows[index] for index in indices] for indices in find_episodes([row.turn.row for row in rows])
    ]
    lengths = [sum(row.length for row in episode) for episode in episodes]
    marked = sum(int(row.likelihood.sum()) for row in rows if row.likelihood is not None)

    counts, rank = [(lengths, marked)], 0
    if process_group is not None:
        counts, rank = counts * distributed.get_world_size(process_group), distributed.get_rank(process_group)
        distributed.all_gather_object(counts, (lengths, marked), process_group)
    weights = token_weights(aggregation, [length for of_rank, _ in counts for length in of_rank])
    first = sum(len(of_rank) for of_rank, _ in counts[:rank])
    likelihood_weight = 1 / max(1, sum(of_rank for _, of_rank in counts))

    units = []
    for index, episode in enumerate(episodes):
        if whole_episodes and not is_whole([row.turn.row for row in episode]):
            raise ValueError(
                f"the batch has only some turns of episode {int(episode[0].turn.row['episode_id'])}, but "
                "this loss looks at whole episodes: draw whole ones, or declare the objective per_token=True"
            )
        parts = [episode] if whole_episodes else [[row] for row in episode]
        units += [Unit(part, weights[first + index], likelihood_weight) for part in parts]
    return units


def with_other_ranks(
    parts: Sequence[Sums], tokens: int, process_group: "distributed.ProcessGroup"
) -> tuple[list[Sums], int]:
    """Add the sums behind the other ranks' metrics, and their tokens. Their losses stay theirs."""
    totals: dict[str, float] = defaultdict(float)
    for part in parts:
        for name, value in part.items():
            if not name.startswith("loss"):
                totals[name] += float(value.detach())
    of_ranks = [(totals, tokens)] * distributed.get_world_size(process_group)
    distributed.all_gather_object(of_ranks, (totals, tokens), process_group)
    del of_ranks[distributed.get_rank(process_group)]
    others = [{name: torch.tensor(value) for name, value in sums.items()} for sums, _ in of_ranks]
    return [*parts, *others], tokens + sum(count for _, count in of_ranks)
