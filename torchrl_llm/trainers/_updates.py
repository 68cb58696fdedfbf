"""The optimiser steps on one batch."""

import random
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase

from ..data._rows import rows_of, stack_rows
from ..objectives.grpo import GRPOLoss
from ._metrics import Rows, episodes_of, mean
from .config import TrainConfig

_COUNTS = ("scored_tokens", "fresh_tokens")
_OF_ALL_TOKENS = ("clip_fraction", "grad_norm")


def update(
    loss: GRPOLoss,
    optimizer: torch.optim.Optimizer,
    batch: TensorDictBase,
    config: TrainConfig,
    rng: random.Random,
) -> dict[str, float]:
    """Returns each metric's mean over the optimiser steps."""
    if config.epochs * config.updates_per_epoch > 1:
        batch = loss.prepare(batch)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    results = []
    for part in _parts(rows_of(batch), config, rng):
        result = {name: float(value) for name, value in loss.backward(part).items()}
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if not norm.isfinite():
            raise FloatingPointError(
                "the gradient is not finite, so it was not applied: try a lower train.lr"
            )
        if config.max_grad_norm is not None and norm > config.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, config.max_grad_norm, norm)
        optimizer.step()
        optimizer.zero_grad()
        results.append(result | {"grad_norm": float(norm)})

    metrics = {}
    for name in results[0].keys() - {*_COUNTS, "log_prob_gap"}:
        # A step that skipped the model has measured nothing about it.
        always = name.startswith("loss") or name in _OF_ALL_TOKENS
        if values := [result[name] for result in results if always or result["scored_tokens"]]:
            metrics[name] = mean(values)
    # After the first step the learner is no longer the sampler.
    if results[0]["fresh_tokens"]:
        metrics["log_prob_gap"] = results[0]["log_prob_gap"]
    scored = int(sum(result["scored_tokens"] for result in results))
    return {**dict(sorted(metrics.items())), "scored_tokens": scored, "updates": len(results)}


def _parts(rows: Rows, config: TrainConfig, rng: random.Random) -> Iterator[TensorDictBase]:
    """Equal shares of whole episodes. Groups stay together as far as they can, for their shared prompt."""
    by_group: dict[int, list[Rows]] = {}
    for episode in episodes_of(rows):
        by_group.setdefault(int(episode[0]["group_id"]), []).append(episode)
    groups = list(by_group.values())
    for _ in range(config.epochs):
        rng.shuffle(groups)
        episodes = [episode for group in groups for episode in group]
        count = min(config.updates_per_epoch, len(episodes))
        for index in range(count):
            share = episodes[index * len(episodes) // count : (index + 1) * len(episodes) // count]
            yield stack_rows(row for episode in share for row in episode)
