"""Collects whole groups of whole episodes, in the caller's own thread."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl._utils import seed_generator
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase, TransformedEnv

from .._checks import check_count, check_format
from ..data._rows import DONE, rows_of, stack_rows
from ..data.advantage import check_buffer


class SyncLLMCollector(BaseCollector):
    """Each iteration resets the env and plays every episode to its end, with one version of the weights.

    A batch is a 1-D lazy stack with one row a turn, episode after episode. Episodes that have ended cost the
    policy nothing.

    Args:
        env: an `LLMEnv`, usually with transforms.
        policy: a `TransformersPolicy`, or any function from a batch to that batch with responses.
        total_batches: stop after this many. By default iteration never ends.
        replay_buffer: write batches to it, and yield None instead, as TorchRL's collectors do.
        max_turns: an episode that is longer is an error. To cut episodes short, use `StepCounter`.
    """

    init_random_frames = 0
    total_frames = -1

    def __init__(
        self,
        env: EnvBase,
        policy: Callable[[TensorDictBase], TensorDictBase],
        *,
        total_batches: int | None = None,
        replay_buffer: ReplayBuffer | None = None,
        max_turns: int = 1000,
    ) -> None:
        super().__init__()
        if not isinstance(env, EnvBase) or len(env.batch_size) != 1:
            raise TypeError("env must be an LLMEnv, or one with transforms")
        check_count("total_batches", total_batches, minimum=0, optional=True)
        check_count("max_turns", max_turns)
        if replay_buffer is not None:
            check_buffer(replay_buffer, env.group_size)
        self.env, self.policy, self.replay_buffer = env, policy, replay_buffer
        self.total_batches, self.max_turns = total_batches, max_turns
        self.frames_per_batch = self.requested_frames_per_batch = env.batch_size[0]
        self._frames, self._iter = 0, -1

    @property
    def policy_version(self) -> int:
        return getattr(self.policy, "version", 0)

    def __len__(self) -> int:
        if self.total_batches is None:
            raise TypeError("a collector without total_batches has no length")
        return self.total_batches

    def iterator(self) -> Iterator[TensorDictBase | None]:
        while self.total_batches is None or self._iter + 1 < self.total_batches:
            if self.pre_collect_hook is not None:
                self.pre_collect_hook()
            batch = self._play()
            if hasattr(self.policy, "rest"):
                self.policy.rest()
            self._iter += 1
            self._frames += len(batch)
            if self.post_collect_hook is not None:
                self.post_collect_hook(batch)
            if self.replay_buffer is None:
                yield batch
            else:
                self.replay_buffer.extend(batch)
                yield None

    @torch.no_grad()
    def _play(self) -> TensorDictBase:
        rows = rows_of(self.env.reset())
        episodes: list[list[TensorDictBase]] = [[] for _ in rows]
        running = list(range(len(rows)))
        for _ in range(self.max_turns):
            answered = rows_of(self.policy(stack_rows(rows[index] for index in running)))
            for index, row in zip(running, answered, strict=True):
                rows[index] = row
            batch = stack_rows(rows)
            if len(running) < len(rows):
                batch.set(
                    "_step",
                    torch.zeros(len(rows), dtype=torch.bool).index_fill_(0, torch.tensor(running), True),
                )
            stepped = self.env.step(batch)
            following = self.env.step_mdp(stepped)
            if self.env._post_step_mdp_hooks is not None:
                stepped, following = self.env._post_step_mdp_hooks(stepped, following)
            rows = rows_of(stepped)
            for index in running:
                episodes[index].append(rows[index].exclude("_step"))
            running = [index for index in running if not rows[index].get(DONE).item()]
            if not running:
                return stack_rows(row for episode in episodes for row in episode)
            rows = rows_of(following)
        raise RuntimeError(f"an episode has not ended after max_turns={self.max_turns}: add a StepCounter")

    def _maybe_fallback_update(self, weights: Any = None, *, model_id: str | None = None) -> None:
        """Serves `update_policy_weights_`. A policy that shares the learner's model needs no weights."""
        if model_id not in (None, "policy"):
            raise KeyError(f"this collector has only the model 'policy', not {model_id!r}")
        if hasattr(self.policy, "update_weights"):
            self.policy.update_weights(weights)
        elif weights is not None:
            raise TypeError("this policy has no update_weights method to take the weights")

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self.env.set_seed(seed)
        if hasattr(self.policy, "set_seed"):
            self.policy.set_seed(seed)
        return seed if static_seed else seed_generator(seed)

    def state_dict(self) -> OrderedDict[str, Any]:
        """All that decides the coming batches, except for the model's weights."""
        layers = _layers(self.env)
        policy = self.policy.get_extra_state() if _has_state(self.policy) else None  # type: ignore[attr-defined]
        envs = [layer.state_dict() for layer in layers]
        return OrderedDict(format=1, frames=self._frames, iter=self._iter, env=envs, policy=policy)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_format("SyncLLMCollector", state_dict, 1)
        for layer, state in zip(_layers(self.env), state_dict["env"], strict=True):
            layer.load_state_dict(state)
        if state_dict["policy"] is not None:
            self.policy.set_extra_state(state_dict["policy"])  # type: ignore[attr-defined]
        self._frames, self._iter = state_dict["frames"], state_dict["iter"]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def getattr_rb(self, name: str) -> Any:
        return getattr(self.replay_buffer, name)

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        if close_env:
            self.env.close(raise_if_closed=False)
            if hasattr(self.policy, "close"):
                self.policy.close()


def _has_state(policy: object) -> bool:
    return getattr(type(policy), "get_extra_state", None) not in (None, nn.Module.get_extra_state)


def _layers(env: EnvBase) -> list[EnvBase]:
    """A `TransformedEnv` saves its transforms only, and not the env beneath them."""
    return [env, *_layers(env.base_env)] if isinstance(env, TransformedEnv) else [env]
