"""Plays an env's episodes from a reset to their ends."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from ..data._rows import DONE, rows_of, stack_rows

Policy = Callable[[TensorDictBase], TensorDictBase]


@torch.no_grad()
def play(env: EnvBase, policy: Policy, fail_after_turns: int) -> list[TensorDictBase]:
    """One row a turn, episode after episode. Episodes that have ended cost the policy nothing."""
    rows = rows_of(env.reset())
    episodes: list[list[TensorDictBase]] = [[] for _ in rows]
    running = list(range(len(rows)))
    kept_by_policy: dict[Any, Any] = {}
    for _ in range(fail_after_turns):
        with getattr(policy, "_continuing", nullcontext)(kept_by_policy):
            answered = rows_of(policy(stack_rows(rows[index] for index in running)))
        for index, row in zip(running, answered, strict=True):
            rows[index] = row
        batch = stack_rows(rows)
        if len(running) < len(rows):
            mask = torch.zeros(len(rows), dtype=torch.bool)
            batch.set("_step", mask.index_fill_(0, torch.tensor(running), True))
        stepped, following = env.step(batch), None
        if _has_step_hook(env):
            stepped, following = env._post_step_mdp_hooks(stepped, env.step_mdp(stepped))
        rows = rows_of(stepped)
        for index in running:
            episodes[index].append(rows[index].exclude("_step"))
        running = [index for index in running if not rows[index].get(DONE).item()]
        if not running:
            return [row for episode in episodes for row in episode]
        rows = rows_of(env.step_mdp(stepped) if following is None else following)
    raise RuntimeError(
        f"an episode has not ended after fail_after_turns={fail_after_turns}: add a StepCounter"
    )


def _has_step_hook(env: EnvBase) -> bool:
    """Without one, the last turn needs no `step_mdp`, which copies every row."""
    idle = [kind._post_step_mdp_hooks for kind in (Transform, Compose, TransformedEnv)]
    parts = [env]
    if isinstance(env, TransformedEnv):
        if _has_step_hook(env.base_env):
            return True
        parts += env.transform.modules()
    hooks = (getattr(part, "_post_step_mdp_hooks", None) for part in parts)
    return any(hook is not None and getattr(hook, "__func__", hook) not in idle for hook in hooks)
