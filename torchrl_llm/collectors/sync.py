"""The on-policy collector: it samples a batch in the caller's own thread, whenever it is asked for one.

Sampling and training take turns, so the policy can share the learner's model. TorchRL's `Collector` cuts
batches at a number of frames. This one ends a batch when every episode has ended, because GRPO compares the
returns of whole groups.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import nn
from torchrl._utils import seed_generator
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from ..envs.independence import why_not_independent
from ..modules.policies.requests import Usage
from .base import GroupCollector
from .episodes import play
from .samplers import Policy, open_sampler


class SyncLLMCollector(GroupCollector):
    """Resets the env and plays every episode to its end, once for each batch.

    A batch is a 1-D lazy stack with one row for each turn, episode after episode. Each row has the env's
    observation, the policy's response and the step's outcome under `"next"`. One version of the weights
    samples the whole batch, and the policy is not called on episodes that have ended.

    Call `update_policy_weights_()` after training on a batch. It raises `policy_version`, and sends the
    weights if the policy keeps a copy of its own.

    Args:
        env: an `LLMEnv`, usually with transforms.
        policy: a `TransformersPolicy`, a `VLLMPolicy`, or any function that takes a batch and returns it with
            responses.
        total_batches: stop after this many batches. By default, iteration never ends.
        replay_buffer: write each batch to this buffer and yield None, as TorchRL's collectors do.
        fail_after_turns: raise an error if an episode has not ended after this many turns. To truncate long
            episodes instead, add a `StepCounter` to the env.
        lockstep: every turn waits for the whole batch, so that a seed gives the same bits each time. If
            False, an episode moves on when its own turn, tool or reward is done. The rows keep their order
            and their ids, but which are decoded together depends on timing, and that changes the last bits. A
            transform of your own must then have the attribute `independent_episodes = True`, which says that
            its step can take any of the episodes, from several threads at once.

    Example:
        >>> from torchrl_llm import LLMEnv, SyncLLMCollector, TransformersPolicy
        >>> env = LLMEnv(["1 + 1?", "2 + 2?"], tokenizer, group_size=3, prompts_per_batch=2, shuffle=False)
        >>> policy = TransformersPolicy(model, tokenizer, max_new_tokens=4)
        >>> collector = SyncLLMCollector(env, policy, total_batches=2)
        >>> for batch in collector:
        ...     print(batch["prompt_id"].tolist(), batch["policy_version"].tolist())
        ...     collector.update_policy_weights_()
        [0, 0, 0, 1, 1, 1] [0, 0, 0, 0, 0, 0]
        [0, 0, 0, 1, 1, 1] [1, 1, 1, 1, 1, 1]
        >>> collector.shutdown()
    """

    def __init__(
        self,
        env: EnvBase,
        policy: Policy,
        *,
        total_batches: int | None = None,
        replay_buffer: ReplayBuffer | None = None,
        fail_after_turns: int = 1000,
        lockstep: bool = True,
    ) -> None:
        super().__init__(env, total_batches, replay_buffer, fail_after_turns)
        if not isinstance(lockstep, bool):
            raise TypeError(f"lockstep must be True or False, not {lockstep!r}")
        self.policy, self.lockstep = policy, lockstep
        self._usage = Usage()  # Of the last batch.
        self._check_env()

    def _check_env(self) -> None:
        if not self.lockstep and (reason := why_not_independent(self.env)):
            raise ValueError(f"lockstep=False steps each episode by itself, but {reason}")

    @property
    def policy_version(self) -> int:
        """How many weight updates the policy has had. A policy without a `version` stays at 0."""
        return getattr(self.policy, "version", 0)

    def _rows(self) -> list[TensorDictBase]:
        self._check_env()  # It may have been given more transforms.
        with open_sampler(self.policy, self.lockstep) as sampler:
            rows = play(self.env, sampler, self.fail_after_turns, self.lockstep)
        self._usage = sampler.usage
        if hasattr(self.policy, "rest"):
            self.policy.rest()
        return rows

    def _update(self, weights: Any) -> None:
        """Pass the weights on to the policy. None means that it is to use its model's current weights."""
        if hasattr(self.policy, "update_weights"):
            self.policy.update_weights(weights)
        elif weights is not None:
            raise TypeError("this policy has no update_weights method to take the weights")

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env and the policy. Return a seed for the next collector, or `seed` if `static_seed`."""
        self.env.set_seed(seed)
        if hasattr(self.policy, "set_seed"):
            self.policy.set_seed(seed)
        return seed if static_seed else seed_generator(seed)

    def state_dict(self) -> OrderedDict[str, Any]:
        """The state of the env and of the policy's generator: with the weights, it fixes the next batches."""
        policy = self.policy.get_extra_state() if _has_state(self.policy) else None  # type: ignore[attr-defined]
        return OrderedDict(super().state_dict(), policy=policy)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a `state_dict` of a sync collector."""
        if "tickets" in state_dict:
            raise ValueError("this is an async collector's state, whose prompts in flight would be lost")
        super().load_state_dict(state_dict)
        if state_dict["policy"] is not None:
            self.policy.set_extra_state(state_dict["policy"])  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        """Close the policy and, unless `close_env` is False, the env. The other arguments are TorchRL's."""
        try:
            if close_env:
                self.env.close(raise_if_closed=False)
        finally:
            if hasattr(self.policy, "close"):
                self.policy.close()


def _has_state(policy: object) -> bool:
    """Whether the policy defines `get_extra_state`. The one that every `nn.Module` inherits only raises."""
    return getattr(type(policy), "get_extra_state", None) not in (None, nn.Module.get_extra_state)
