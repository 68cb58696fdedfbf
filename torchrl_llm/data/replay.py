"""Selective Sample Replay (VL-Rethinker, arXiv 2504.08837), as a TorchRL sampler and a buffer around it.

As a model improves, more of its groups are zero-variance: all their episodes get the same reward, so their
advantages are 0 and they give no gradient. Replay fills their places in the batch with earlier episodes,
drawn in proportion to the size of their advantage.

`SSRReplayBuffer` is ready to use. `SSRSampler` is the rule itself, for a buffer that you assemble.
"""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import RoundRobinWriter, TensorDictReplayBuffer
from torchrl.data.replay_buffers import Sampler, Storage
from torchrl.envs import Transform

from ..utils.checks import check_count, check_format, check_number
from .buffer_compat import refuse_other_processes
from .rows import Key, find_episodes, is_whole, read, stack_rows
from .serialization import RowStorage

_BLOCK = 256


class SSRReplayBuffer(TensorDictReplayBuffer):
    """A replay buffer of ragged rows, whose `sample()` draws whole episodes with an `SSRSampler`.

    It reads each row's `advantage` and, where present, `episode_id`, `turn`, `("next", "done")` and
    `policy_version`. A sample is a lazy stack of copies, with two scalars added: `replayed`, and `age` in
    policy versions. Replayed rows keep the log-probs that they were sampled with, so the loss's importance
    ratio accounts for their age.

    Args:
        capacity: in rows. The oldest are overwritten, and an episode that loses a row is not drawn again.
        batch_size: in episodes.
        transform: usually `MCAdvantage`. Without it, rows must already have an `advantage`.
        alpha, keep_fresh, max_age, clear_every, advantage_key, seed: see `SSRSampler`.
        delayed_init: TorchRL's option, which its `RayReplayBuffer` passes on.

    Example:
        The second batch has an episode without an advantage, and a replayed one takes its place.

        >>> from tensordict import TensorDict, lazy_stack
        >>> from torchrl_llm import SSRReplayBuffer
        >>> buffer = SSRReplayBuffer(batch_size=2, seed=0)
        >>> for version, advantages in enumerate([(1.0, -1.0), (0.5, 0.0)]):
        ...     rows = [TensorDict(advantage=[[one]], policy_version=version) for one in advantages]
        ...     _ = buffer.extend(lazy_stack(rows))
        ...     batch = buffer.sample()
        ...     print(batch["advantage"].flatten().abs().tolist(), batch["age"].tolist())
        [1.0, 1.0] [0, 0]
        [0.5, 1.0] [0, 1]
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


@dataclass(frozen=True)
class _Episode:
    """An episode's slots in the storage, its mean absolute advantage, and its oldest policy version."""

    slots: tuple[int, ...]
    magnitude: float
    version: int


class SSRSampler(Sampler):
    """Draws the newly written episodes that have an advantage, and fills the batch up with earlier ones.

    `batch_size` counts episodes, not rows. An episode is fresh if it was written since the last draw. A batch
    has every fresh episode whose advantage is not 0, even if those exceed `batch_size`. The rest are drawn
    from earlier episodes, with replacement, in proportion to `|advantage|^alpha`. If there is nothing with an
    advantage to draw, the batch is the fresh episodes, whose gradient is 0.

    It needs one row in each slot of the storage, with the keys that `SSRReplayBuffer` lists. Its `info` has
    two `[rows]` tensors: `replayed`, and `age` in policy versions.

    Args:
        alpha: the priority's exponent. 0 draws uniformly. An episode whose advantage is 0 is never replayed.
        keep_fresh: if False, the whole batch is drawn by priority, from fresh and earlier episodes alike.
        max_age: never replay an episode that is more than this many policy versions old.
        clear_every: forget all earlier episodes after every this many draws.
        seed: of the sampler's own generator. By default it is drawn from torch's.
        advantage_key: where rows have their advantage. With one value a token, the mean magnitude counts.

    Attributes:
        policy_version: the version that ages are measured from. If None, the newest that was written.

    Example:
        >>> from tensordict import TensorDict, lazy_stack
        >>> from torchrl.data import ListStorage, ReplayBuffer
        >>> from torchrl_llm import SSRSampler
        >>> buffer = ReplayBuffer(storage=ListStorage(8), sampler=SSRSampler(seed=0), collate_fn=lazy_stack)
        >>> _ = buffer.extend([TensorDict(advantage=[[one]]) for one in (2.0, 0.0)])
        >>> buffer.sample(2)["advantage"].flatten().tolist()  # There is nothing earlier to replay yet.
        [2.0]
        >>> batch, info = buffer.sample(2, return_info=True)
        >>> batch["advantage"].flatten().tolist(), info["replayed"].tolist()
        ([2.0, 2.0], [True, True])
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        keep_fresh: bool = True,
        max_age: int | None = None,
        clear_every: int | None = None,
        seed: int | None = None,
        advantage_key: Key = "advantage",
    ) -> None:
        check_number("alpha", alpha)
        check_count("max_age", max_age, minimum=0, optional=True)
        check_count("clear_every", clear_every, optional=True)
        check_count("seed", seed, minimum=0, optional=True)
        self.alpha, self.keep_fresh, self.max_age, self.clear_every = alpha, keep_fresh, max_age, clear_every
        self.advantage_key = advantage_key
        self.policy_version: int | None = None
        self._generator = np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)
        self._empty()

    def _empty(self) -> None:
        self._draws = self._newest_version = 0
        self._unread: dict[int, None] = {}  # Slots in the order of writing.
        self._forget_all()

    def _forget_all(self) -> None:
        self._table = SumTable()  # An episode's priority is stored at its first slot.
        self._episode_at: dict[int, _Episode] = {}
        self._of_version: dict[int, set[_Episode]] = {}

    def add(self, index: int) -> None:
        self.extend(torch.as_tensor(index))

    def extend(self, index: Tensor) -> None:
        """Note that these slots were written. An episode that had one of them is forgotten."""
        has_lost_rows = False
        for slot in torch.as_tensor(index).flatten().tolist():
            has_lost_rows |= slot in self._unread
            if slot in self._episode_at:
                self._forget(self._episode_at[slot])
            self._unread.pop(slot, None)
            self._unread[slot] = None
        if has_lost_rows:
            warnings.warn(
                "fresh rows were overwritten before any draw, and will not be trained on: raise the replay "
                "buffer's capacity, which counts each turn of an episode",
                stacklevel=1,
            )

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the slots of a batch's rows, episode after episode, and their `replayed` and `age`."""
        check_count("batch_size", batch_size)
        if not len(storage):
            raise RuntimeError("cannot draw a batch from an empty buffer")
        fresh = self._read_fresh(storage)
        for episode in fresh:
            self._newest_version = max(self._newest_version, episode.version)
            for slot in episode.slots:
                del self._unread[slot]
        useful = [episode for episode in fresh if episode.magnitude]
        version = self._expire()
        kept = useful if self.keep_fresh else []
        for episode in [] if self.keep_fresh else useful:
            self._remember(episode)
        missing = batch_size - len(kept) if self._table.any() else 0
        drawn = self._table.draw(missing, self._generator) if missing > 0 else []
        episodes = kept + [self._episode_at[slot] for slot in drawn] or fresh
        if not episodes:
            raise RuntimeError(
                "nothing to draw: no whole episode is fresh, and no earlier one may be replayed"
            )
        for episode in kept:
            self._remember(episode)
        self._draws += 1
        if self.clear_every is not None and self._draws % self.clear_every == 0:
            self._forget_all()

        is_fresh = set(fresh)
        rows = [(slot, one not in is_fresh, version - one.version) for one in episodes for slot in one.slots]
        slots, replayed, age = torch.tensor(rows).T.contiguous()
        return slots, {"replayed": replayed.bool(), "age": age}

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        """Non-zero if a draw would succeed. The buffer's `can_sample` calls this."""
        self._expire()
        return len(self._episode_at) or len(self._read_fresh(storage))

    def _expire(self) -> int:
        """Forget the episodes that are too old, and return the current version."""
        version = self._newest_version if self.policy_version is None else self.policy_version
        if self.max_age is not None:
            for old in [old for old in self._of_version if version - old > self.max_age]:
                for episode in list(self._of_version[old]):
                    self._forget(episode)
        return version

    def _read_fresh(self, storage: Storage) -> list[_Episode]:
        """The complete episodes among the unread rows. Rows of an unfinished episode stay unread."""
        slots = list(self._unread)
        rows = [storage.get(slot) for slot in slots]
        return [
            self._describe(tuple(slots[i] for i in indices), [rows[i] for i in indices])
            for indices in find_episodes(rows)
            if is_whole([rows[i] for i in indices])
        ]

    def _describe(self, slots: tuple[int, ...], rows: list[TensorDictBase]) -> _Episode:
        if any(row.ndim for row in rows):
            raise ValueError("SSRSampler needs one row in each slot: write 1-D batches, or use MCAdvantage")
        advantages = torch.cat([read(row, self.advantage_key).flatten() for row in rows])
        magnitude = float(advantages.abs().mean()) if len(advantages) else 0.0
        if not math.isfinite(magnitude):
            raise ValueError(f"a row's {self.advantage_key!r} is not finite")
        if self.max_age is not None and read(rows[0], "policy_version", None) is None:
            raise KeyError("max_age needs a 'policy_version' in each row")
        return _Episode(slots, magnitude, min(int(read(row, "policy_version", 0)) for row in rows))

    def _remember(self, episode: _Episode) -> None:
        """Make an episode available for replay."""
        self._episode_at.update(dict.fromkeys(episode.slots, episode))
        self._of_version.setdefault(episode.version, set()).add(episode)
        # Bounded, so that a large alpha makes no priority 0 or infinite.
        exponent = min(600.0, max(-600.0, self.alpha * math.log(episode.magnitude)))
        self._table.set(episode.slots[0], math.exp(exponent))

    def _forget(self, episode: _Episode) -> None:
        for slot in episode.slots:
            del self._episode_at[slot]
        self._of_version[episode.version].remove(episode)
        if not self._of_version[episode.version]:
            del self._of_version[episode.version]
        self._table.set(episode.slots[0], 0.0)

    def __getstate__(self) -> dict[str, Any]:
        refuse_other_processes(self)
        return super().__getstate__()

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": 1,
            "episodes": sorted(
                {(one.slots, one.magnitude, one.version) for one in self._episode_at.values()}
            ),
            "unread": list(self._unread),
            "draws": self._draws,
            "newest_version": self._newest_version,
            "policy_version": self.policy_version,
            "generator": json.dumps(self._generator.bit_generator.state),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_format("SSRSampler", state_dict, 1)
        self._forget_all()
        for slots, magnitude, version in state_dict["episodes"]:
            self._remember(_Episode(tuple(slots), magnitude, version))
        self._unread = dict.fromkeys(state_dict["unread"])
        self._draws, self._newest_version = state_dict["draws"], state_dict["newest_version"]
        self.policy_version = state_dict["policy_version"]
        self._generator.bit_generator.state = json.loads(state_dict["generator"])

    def dumps(self, path: str | Path) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        (Path(path) / "sampler.json").write_text(json.dumps(self.state_dict()))

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(json.loads((Path(path) / "sampler.json").read_text()))


class SumTable:
    """Draws slots in proportion to their weights: first a block of slots by its sum, then a slot in it."""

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
        """Draw `count` slots, with replacement."""
        uniforms = generator.random((2, count))
        cumulative = self._sums.cumsum()
        blocks = cumulative.searchsorted(uniforms[0] * cumulative[-1], side="right")
        within = self._weights[blocks].cumsum(1)
        places = (within <= uniforms[1][:, None] * within[:, -1:]).sum(1)
        return (blocks * _BLOCK + places).tolist()


def _stack_copies(rows: Sequence[TensorDictBase]) -> TensorDictBase:
    return stack_rows(row.copy() for row in rows)
