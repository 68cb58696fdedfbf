"""A replay buffer set up for Selective Sample Replay."""

from collections.abc import Sequence

from tensordict import TensorDictBase
from torchrl.data import RoundRobinWriter, TensorDictReplayBuffer
from torchrl.envs import Transform

from .._checks import check_count
from ._row_storage import RowStorage
from ._rows import Key, stack_rows
from .ssr_sampler import SSRSampler


class SSRReplayBuffer(TensorDictReplayBuffer):
    """Ragged rows behind an `SSRSampler`. Sampled rows are copies, with `replayed` and `age` added.

    Replayed rows keep the log-probs that they were sampled with, so their importance ratio is real.

    Args:
        capacity: in rows. The oldest are overwritten, and an episode goes with its first lost row.
        batch_size: in episodes.
        transform: usually `MCAdvantage`. Without it, rows must already have an `advantage`.
        alpha, keep_fresh, max_age, clear_every, advantage_key, seed: see `SSRSampler`.
        delayed_init: TorchRL's, which its `RayReplayBuffer` passes on.
    """

    def __init__(
        self,
        capacity: int = 4096,
        *,
        batch_size: int | None = None,
        transform: Transform | None = None,
        alpha: float = 1.0,
        keep_fresh: bool = True,
        max_age: int | None = None,
        clear_every: int | None = None,
        advantage_key: Key = "advantage",
        seed: int | None = None,
        delayed_init: bool | None = None,
    ) -> None:
        check_count("capacity", capacity)
        check_count("batch_size", batch_size, optional=True)
        super().__init__(
            storage=RowStorage(capacity),
            sampler=SSRSampler(
                alpha=alpha,
                keep_fresh=keep_fresh,
                max_age=max_age,
                clear_every=clear_every,
                advantage_key=advantage_key,
                seed=seed,
            ),
            writer=RoundRobinWriter(),
            collate_fn=_stack_copies,
            transform=transform,
            batch_size=batch_size,
            delayed_init=delayed_init,
        )


def _stack_copies(rows: Sequence[TensorDictBase]) -> TensorDictBase:
    return stack_rows(row.copy() for row in rows)
