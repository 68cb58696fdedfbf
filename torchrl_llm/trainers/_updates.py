"""The optimiser steps on each batch."""

import math
import random
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase

from ..data._rows import rows_of, stack_rows
from ..objectives.grpo import GRPOLoss
from ._memory import SCORING, TRAINING, UPDATING, advising
from ._metrics import Rows, episodes_of, mean
from .config import Config, TrainConfig

_COUNTS = ("scored_tokens", "fresh_tokens")
_OF_ALL_TOKENS = ("clip_fraction", "grad_norm")
_MOST_SKIPPED_IN_A_ROW = 3


def rate_factor(config: TrainConfig, step: int) -> float:
    """Steps count from 1. The decay would reach 0 one step after the last, so that no step is wasted."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
        config.decay
    ]


class Updater:
    def __init__(self, loss: GRPOLoss, optimizer: torch.optim.Optimizer, config: Config) -> None:
        self._loss, self._optimizer, self._config = loss, optimizer, config.train
        self._prepares = (
            bool(config.loss.kl_to_ref_coeff) or config.train.epochs * config.train.updates_per_epoch > 1
        )
        self._full_rates = [group["lr"] for group in optimizer.param_groups]
        self._rng = random.Random(config.seed)
        self._skipped = self._skipped_in_a_row = 0

    def __call__(self, batch: TensorDictBase, step: int) -> dict[str, float]:
        """Returns each metric's mean over the optimiser steps."""
        for group, rate in zip(self._optimizer.param_groups, self._full_rates, strict=True):
            group["lr"] = rate * rate_factor(self._config, step)
        if self._prepares:
            with advising(SCORING):
                batch = self._loss.prepare(batch)
        results = [self._step(part) for part in self._parts(rows_of(batch))]

        metrics = {}
        for name in results[0].keys() - {*_COUNTS, "log_prob_gap"}:
            # A step that skipped the model has measured nothing about it.
            always = name.startswith("loss") or name in _OF_ALL_TOKENS
            if values := [result[name] for result in results if always or result["scored_tokens"]]:
                metrics[name] = mean(values)
        # After the first step the learner is no longer the sampler.
        if results[0]["fresh_tokens"]:
            metrics["log_prob_gap"] = results[0]["log_prob_gap"]
        return dict(sorted(metrics.items())) | {
            "scored_tokens": int(sum(result["scored_tokens"] for result in results)),
            "updates": len(results),
            "skipped_updates": self._skipped,
            "lr": self._optimizer.param_groups[0]["lr"],
        }

    def _step(self, batch: TensorDictBase) -> dict[str, float]:
        with advising(TRAINING):
            result = {name: float(value) for name, value in self._loss.backward(batch).items()}
        parameters = [
            p for group in self._optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        norm, limit = torch.nn.utils.get_total_norm([p.grad for p in parameters]), self._config.max_grad_norm
        if norm.isfinite():
            self._skipped_in_a_row = 0
            if limit is not None and norm > limit:
                torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)
            with advising(UPDATING):
                self._optimizer.step()
        else:
            self._skipped += 1
            self._skipped_in_a_row += 1
        self._optimizer.zero_grad()
        if self._skipped_in_a_row == _MOST_SKIPPED_IN_A_ROW:
            raise FloatingPointError(
                f"{_MOST_SKIPPED_IN_A_ROW} gradients in a row were not finite, and were not applied: "
                "try a lower train.lr, or model.precision=fp32"
            )
        return result | {"grad_norm": float(norm)}

    def _parts(self, rows: Rows) -> Iterator[TensorDictBase]:
        """Equal shares of whole episodes. Groups stay together where they can, for their shared prompt."""
        by_group: dict[int, list[Rows]] = {}
        for episode in episodes_of(rows):
            by_group.setdefault(int(episode[0]["group_id"]), []).append(episode)
        groups = list(by_group.values())
        for _ in range(self._config.epochs):
            self._rng.shuffle(groups)
            episodes = [episode for group in groups for episode in group]
            count = min(self._config.updates_per_epoch, len(episodes))
            for index in range(count):
                share = episodes[index * len(episodes) // count : (index + 1) * len(episodes) // count]
                yield stack_rows(row for episode in share for row in episode)
