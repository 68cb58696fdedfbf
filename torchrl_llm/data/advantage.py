"""`MCAdvantage`: compares the episodes of one prompt with each other, as their rows enter a replay buffer.

Rows can arrive in any order and in any number of writes. The transform holds them back until their group is
complete. estimators.py has the formulas.
"""

import math
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import Transform

from ..utils.checks import check_choice, check_count
from .buffer_compat import calling_buffer, check_capacity, link
from .estimators import BUILT_IN, Episode, Estimator, RewardWeights, check_weights
from .rows import PROMPT, REWARD, Key, images_of_row, is_whole, read, rows_of, stack_rows, turn_of
from .serialization import rows_of_state, state_of_rows

# Rewards that are stored more coarsely than this may have lost differences that a user cares about.
_COARSE = 0.05

_Episode = list[TensorDictBase]

# Buffers run their transforms outside their own lock. One on the instance would keep it from pickling.
_lock = threading.RLock()


@dataclass
class _Group:
    """The rows of one group that have arrived so far."""

    source: object = None
    episodes: dict[object, _Episode] = field(default_factory=dict)

    def copy(self) -> "_Group":
        return _Group(self.source, {key: list(rows) for key, rows in self.episodes.items()})

    def add(self, row: TensorDictBase, group_id: int) -> None:
        episode_id, turn = read(row, "episode_id", None), turn_of(row)
        key = ("row", len(self.episodes)) if episode_id is None else int(episode_id)
        episode = self.episodes.setdefault(key, [])
        source = _source(row, is_first=not episode if turn is None else turn == 0)
        if self.source is None:
            self.source = source
        elif source is not None and source != self.source:
            raise ValueError(
                f"group_id {group_id} is on two different prompts: "
                "envs that share a buffer need different seeds"
            )
        if turn is not None and any(turn_of(other) == turn for other in episode):
            raise ValueError(
                f"turn {turn} of episode {key} came twice: envs that share a buffer need different seeds"
            )
        episode.append(row)
        episode.sort(key=lambda one: turn_of(one) or 0)


class MCAdvantage(Transform):
    """Holds rows back until their group is complete, then releases them with an `advantage`.

    A group is the `grpo_size` episodes with one `group_id`. An episode's return is the sum of its turns'
    rewards, each of shape [1, 1]. A row's `advantage` is [1, 1], or [response tokens] if the estimator gives
    one for each token. An unscored episode (a NaN reward) gets 0 and does not affect the others.

    Args:
        grpo_size: episodes in a group.
        estimator: `"zscore"`, `"centered"`, `"leave_one_out"`, `"batch_scaled"`, `"maxrl"`, `"gdpo"`, or a
            function (also as `"file.py:function"`) from a group's scored returns, a float64 [episodes]
            tensor, to their advantages. For each episode it gives one number, or one for each turn or each
            response token. Its further parameters without a default get what they name: `lengths`,
            `truncated`, `correct` or a reward's name (each [episodes]), `reward_parts` and `reward_weights`
            (dicts of those), `turn_rewards` and `episodes` (lists of [turns] tensors, and of rows), `prompt`,
            `answer`, `info`, or a column.
        batch_estimator: a second stage, from all advantages of the groups that one write completes, as a 1-D
            tensor, to new ones. It asks by name too, also for `returns` and `groups`, and gets one entry for
            each advantage.
        reward_weights: the weights with which the env pays its rewards, by name, for `"gdpo"` and for
            functions that ask for them. The default is 1. For a mixture, give a dict for each task's name.
        drop_flat_groups: don't store zero-variance groups, whose scored returns are all equal.
        drop_truncated: don't store truncated episodes. Their returns still count in their group.
        max_held_groups: past this many incomplete groups, the oldest is dropped, with a warning.
        reward_key, advantage_key: where rewards are read, and advantages written.

    Attributes:
        counts: totals of `groups` completed, `flat_groups`, `evicted_groups`, and `truncated_episodes`.

    Example:
        >>> from tensordict import TensorDict, lazy_stack
        >>> from torchrl.data import LazyStackStorage, ReplayBuffer
        >>> from torchrl_llm import MCAdvantage
        >>> buffer = ReplayBuffer(storage=LazyStackStorage(8), transform=MCAdvantage(2, estimator="centered"))
        >>> rows = [TensorDict(group_id=7, next={"reward": [[reward]]}) for reward in (1.0, 0.0)]
        >>> _ = buffer.extend(lazy_stack(rows))
        >>> buffer[:]["advantage"].flatten().tolist()
        [0.5, -0.5]
    """

    def __init__(
        self,
        grpo_size: int,
        *,
        estimator: str | Callable[..., Any] = "zscore",
        batch_estimator: str | Callable[..., Any] | None = None,
        reward_weights: RewardWeights | None = None,
        drop_flat_groups: bool = False,
        drop_truncated: bool = False,
        max_held_groups: int = 4096,
        reward_key: Key = REWARD,
        advantage_key: Key = "advantage",
    ) -> None:
        super().__init__()
        if grpo_size == 1 and estimator != "none":
            raise ValueError("grpo_size must be at least 2: a lone episode has no others to be compared with")
        check_count("grpo_size", grpo_size, minimum=2 - (estimator == "none"))
        check_count("max_held_groups", max_held_groups)
        stages: list[Any] = [estimator]
        if not callable(estimator) and ":" not in str(estimator):
            check_choice("estimator", estimator, BUILT_IN)
            stages = list(BUILT_IN[estimator])
        stages += [] if batch_estimator is None else [batch_estimator]
        if reward_weights is not None:
            check_weights(reward_weights)
            if not may_use_weights(estimator, batch_estimator):
                raise ValueError(f"reward_weights has no effect on the estimator {estimator}")
        self._reward_weights = reward_weights or {}
        self._estimator = Estimator(stages[0], "estimator")
        self._batch_estimators = [Estimator(stage, "batch estimator") for stage in stages[1:]]
        self.grpo_size, self.max_held_groups = grpo_size, max_held_groups
        self.drop_flat_groups, self.drop_truncated = drop_flat_groups, drop_truncated
        self.reward_key, self.advantage_key = reward_key, advantage_key
        self.counts = dict.fromkeys(("groups", "flat_groups", "evicted_groups", "truncated_episodes"), 0)
        self._held: dict[int, _Group] = {}

    @property
    def held_rows(self) -> int:
        with _lock:
            return sum(len(rows) for group in self._held.values() for rows in group.episodes.values())

    def clear(self) -> None:
        """Drop the rows of incomplete groups. The buffer's `empty()` does this too."""
        with _lock:
            self._held.clear()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A buffer calls this on what it samples, where nothing is left to do."""
        if any(read(row, self.advantage_key, None) is None for row in rows_of(tensordict)):
            raise ValueError(
                "MCAdvantage acts when rows are written: use buffer.extend, or call its inv(batch)"
            )
        return tensordict

    def _inv_call(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        buffer, added = calling_buffer(self)
        if buffer is not None:
            check_capacity(buffer, self.grpo_size)
            link(buffer, self)
            if added is not None:
                buffer.add(added)  # `link` has just replaced `add`, so the call under way is made again.
                return None
        if tensordict is None:
            return None
        with _lock:
            # All that can fail comes before any change, so that a refused write loses nothing.
            touched = self._with_rows(rows_of(tensordict))
            complete = {key: group for key, group in touched.items() if self._is_complete(key, group)}
            groups = [list(group.episodes.values()) for group in complete.values()]
            if buffer is not None and groups:
                check_capacity(buffer, max(sum(map(len, group)) for group in groups))
            released = self._release(groups)
            self._held |= touched
            for key in complete:
                del self._held[key]
            self._evict()
        return stack_rows(released) if released else None

    def _with_rows(self, rows: list[TensorDictBase]) -> dict[int, _Group]:
        touched: dict[int, _Group] = {}
        for row in rows:
            if read(row, self.reward_key).numel() != 1:
                raise ValueError(f"{self.reward_key!r} must hold one number a row")
            key = int(read(row, "group_id"))
            if key not in touched:
                touched[key] = self._held.get(key, _Group()).copy()
            touched[key].add(row, key)  # `inv` has copied it.
        return touched

    def _is_complete(self, key: int, group: _Group) -> bool:
        if len(group.episodes) > self.grpo_size:
            raise ValueError(
                f"group {key} has {len(group.episodes)} episodes, but grpo_size is {self.grpo_size}"
            )
        return len(group.episodes) == self.grpo_size and all(map(is_whole, group.episodes.values()))

    def _release(self, complete: list[list[_Episode]]) -> list[TensorDictBase]:
        groups = [
            [Episode(rows, self.reward_key, self._reward_weights) for rows in group] for group in complete
        ]
        if any(math.isinf(episode.total) for group in groups for episode in group):
            raise ValueError("a reward is infinite: use NaN for an episode that could not be scored")
        scored = [[episode for episode in group if not math.isnan(episode.total)] for group in groups]
        for episodes in scored:
            if len(episodes) > 1:
                self._allow_for_rounding(episodes)
                self._estimator.of_group(episodes)
        if len(of_batch := [episode for episodes in scored for episode in episodes]) > 1:
            for stage in self._batch_estimators:
                stage.of_batch(of_batch)
            for lone in (episodes[0] for episodes in scored if len(episodes) == 1):
                lone.advantages.zero_()

        released = []
        for group, episodes in zip(groups, scored, strict=True):
            is_flat = len({episode.total for episode in episodes}) < 2
            self.counts["groups"] += 1
            self.counts["flat_groups"] += is_flat
            for episode in group:
                self.counts["truncated_episodes"] += episode.is_truncated
                if not (is_flat and self.drop_flat_groups) and not (
                    episode.is_truncated and self.drop_truncated
                ):
                    pairs = zip(episode.rows, episode.advantage_of_each_row(), strict=True)
                    released += [row.set(self.advantage_key, advantage) for row, advantage in pairs]
        return released

    def _allow_for_rounding(self, episodes: list[Episode]) -> None:
        """Make returns equal that only rounding tells apart, and warn if it may have hidden a difference."""
        if not (reward := episodes[0].rows[0].get(self.reward_key)).is_floating_point():
            return
        spacing = torch.finfo(reward.dtype).eps * max(
            abs(one) for own in episodes for one in own.turn_rewards
        )
        returns = [episode.total for episode in episodes]
        if spacing > _COARSE and max(returns) - min(returns) < 16 * spacing:
            warnings.warn(
                f"a group's rewards are so large that {reward.dtype} may have rounded them together: "
                "subtract a constant from them",
                stacklevel=1,
            )
        # In fp32, turns that earn 1.1 and 2.2 do not add up to 3.3, and normalising would magnify the gap.
        sums = [sum(map(abs, one.turn_rewards)) for one in episodes if sum(map(bool, one.turn_rewards)) > 1]
        if sums and max(returns) - min(returns) <= torch.finfo(reward.dtype).eps * max(sums):
            for episode in episodes:
                episode.total = returns[0]

    def _check_names(self, rewards_and_columns: list[str]) -> None:
        """Refuse an estimator that asks for an unknown name. A run calls this before it samples."""
        for stage in (self._estimator, *self._batch_estimators):
            stage.check(rewards_and_columns)

    def _evict(self) -> None:
        while len(self._held) > self.max_held_groups:
            del self._held[next(iter(self._held))]
            if not self.counts["evicted_groups"]:
                warnings.warn(
                    f"more than {self.max_held_groups} groups are incomplete, so the oldest are dropped: "
                    f"rollouts are being abandoned, or the env's group_size is not {self.grpo_size}",
                    stacklevel=2,
                )
            self.counts["evicted_groups"] += 1

    def get_extra_state(self) -> dict[str, Any]:
        with _lock:
            episodes = [rows for group in self._held.values() for rows in group.episodes.values()]
            return state_of_rows([row for rows in episodes for row in rows]) | {"counts": dict(self.counts)}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        rows = rows_of_state("MCAdvantage", state)
        if (buffer := calling_buffer(self)[0]) is not None:
            link(buffer, self)
        with _lock:
            self._held = {}
            self._held = self._with_rows(rows)
            self.counts = dict(state["counts"])


def may_use_weights(estimator: object, batch_estimator: object) -> bool:
    """Whether `reward_weights` can matter: to GDPO, or to a function of the user's."""
    return estimator == "gdpo" or callable(estimator) or ":" in str(estimator) or batch_estimator is not None


def _source(row: TensorDictBase, is_first: bool) -> object:
    """Identifies the row's prompt: its `prompt_id` or, in a first turn, its tokens. Otherwise None."""
    if (prompt_id := read(row, "prompt_id", None)) is not None:
        return int(prompt_id)
    prompt = read(row, PROMPT, None)
    return (*prompt.tolist(), *images_of_row(row)) if is_first and prompt is not None else None
