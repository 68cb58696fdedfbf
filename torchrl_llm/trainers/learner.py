"""`Learner`: the second half of a step, in which a batch becomes optimiser steps.

The learner splits a batch into updates, clips gradients, follows the learning-rate schedule and skips
gradients that are not finite. Under torchrun it runs on rank 0, and has each rank do its share
(see `distributed`).
"""

import copy
import math
import random
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tensordict import TensorDictBase
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..data.rows import rows_of
from ..data.serialization import plain_copy
from ..modules.model.weights import Weights
from ..modules.sharding import ranks_that_add_up
from ..objectives.grpo import GRPOLoss
from .config.schema import Config, TrainConfig
from .distributed import is_leader, rank_count
from .distributed.rank_learner import PackedRows, RankLearner
from .distributed.ranks import Ranks
from .distributed.splitting import split_into_updates, spread_over_ranks
from .factories.loss import loss_class, make_scheduler, parameters_of_loss
from .interrupts import Interruptions
from .logs.token_scores import TokenScores
from .metrics import mean

_COUNTS = ("scored_tokens", "fresh_tokens", "asked", "run")
_MOST_SKIPPED_IN_A_ROW = 3
_OF_THE_RUN = re.compile(
    r"(eval|replay|reward|seconds)(/.*)?|step|accuracy|turns|episodes|refills|updates|lr|grad_norm|asked|run"
    r"|sampled_tokens|response_length|policy_age|tokens_per_second|skipped_(updates|prompts)"
    r"|(truncated|unscored|flat|flat_token|rethought|prefix_saved)_share"
    r"|(logged|advantage_share)/.*|tool_calls|tool_error_share|prefill_ratio|occupancy|decode_rows"
    r"|queue_depth|groups_in_flight|dropped_rows|failed_groups|worker_restarts"
)


def rate_factor(config: TrainConfig, step: int, horizon: int) -> float:
    """The learning rate's factor at a step, which counts from 1.

    The decay would reach 0 at `horizon + 1`. From `horizon` on, the factor keeps its last value.
    """
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    if config.decay == "constant" or horizon <= config.warmup_steps:
        return 1.0
    progress = (min(step, horizon) - 1 - config.warmup_steps) / (horizon - config.warmup_steps)
    return 1 - progress if config.decay == "linear" else (1 + math.cos(math.pi * progress)) / 2


def follow(loss: GRPOLoss, optimizer: Optimizer) -> None:
    """On torchrun's ranks other than 0: train this rank's shard as rank 0's `Learner` directs."""
    _check_sharding(loss)
    Ranks(RankLearner(loss, optimizer), Interruptions()).serve()


def _check_sharding(loss: GRPOLoss) -> None:
    if rank_count() > 1 and ranks_that_add_up(loss.model) is None:
        raise ValueError("under torchrun, the model has to come from parts.load_model or from shard_model")
    if rank_count() > 1 and (own := parameters_of_loss(loss)):
        raise ValueError(f"under torchrun, a loss cannot train parameters of its own, such as {min(own)}")


def _check_metric_names(names: Iterable[str]) -> None:
    for name in filter(_OF_THE_RUN.fullmatch, names):
        raise ValueError(f"a loss's metric cannot be named {name!r}: the run logs a metric of that name")


class Learner:
    """Trains the model on one batch after another, as `config.train` says.

    Use it in a `with` block if a run is to be saved, and under torchrun. Ctrl-C and SIGTERM then wait until a
    `Checkpointer` has ended the step, and the other ranks are released at the block's end.

    Between updates, the optimiser holds the learning rates that a scheduler or a callback has set. The factor
    of `train.warmup_steps` and `train.decay` is applied on top of those.

    Args:
        config: the run's settings.
        loss: has the model. Under torchrun, the other ranks pass theirs to `follow`.
        optimizer: any of torch's.
        scheduler: a learning-rate scheduler of that optimiser. By default, the one that `train.scheduler`
            names, if any. It is stepped at the end of each `update`.

    Example:
        >>> import torch
        >>> from torchrl_llm import GRPOLoss, LLMEnv, MCAdvantage, SyncLLMCollector, TransformersPolicy
        >>> from torchrl_llm.trainers import Learner, load_config
        >>> env = LLMEnv(["3 + 4?"], tokenizer, group_size=2)
        >>> policy = TransformersPolicy(model, tokenizer, max_new_tokens=4)
        >>> batch = MCAdvantage(2).inv(SyncLLMCollector(env, policy).next())
        >>> config = load_config(["train.epochs=2", "train.warmup_steps=4"])
        >>> learner = Learner(config, GRPOLoss(model), torch.optim.SGD(model.parameters(), lr=0.1))
        >>> metrics = learner.update(batch, step=1, version=0)
        >>> metrics["updates"], metrics["lr"]
        (2, 0.025)
    """

    def __init__(
        self, config: Config, loss: GRPOLoss, optimizer: Optimizer, *, scheduler: LRScheduler | None = None
    ) -> None:
        if not is_leader():
            raise ValueError("only rank 0 calls train or makes a Learner: the other ranks call follow")
        _check_sharding(loss)
        _check_metric_names(loss.out_keys)
        if config.loss.subclass is not None and not isinstance(loss, loss_class(config)):
            raise ValueError(f"the loss is not a {config.loss.subclass}: make it with parts.make_loss")
        trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        for name in (name for name, one in parameters_of_loss(loss).items() if one not in trained):
            warnings.warn(
                f"the loss's {name} is not trained: give the optimiser loss.parameters()", stacklevel=2
            )
        self._config, self._loss, self._optimizer = config, loss, optimizer
        self._first_rates = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
        self._scheduler = _checked_scheduler(config, optimizer, scheduler)
        self._decay_steps, self._interruptions = config.train.steps, Interruptions()
        self._rank_learner = RankLearner(loss, optimizer)
        self._ranks = Ranks(self._rank_learner, self._interruptions)
        self._prepares = (
            bool(config.loss.kl_to_ref_coeff) or config.train.epochs * config.train.updates_per_epoch > 1
        )
        self._token_scores = TokenScores()  # A `Checkpointer` puts the logger's here.
        self._rng = random.Random(config.seed)
        self._batches = self._optimizer_steps = self._skipped = self._skipped_in_a_row = 0
        self._holds_signals = False  # Until a `Checkpointer` is there to let them through again.

    def __enter__(self) -> Self:
        self._interruptions.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._ranks.dismiss()
        finally:
            self._interruptions.__exit__()

    @property
    def weights(self) -> Weights:
        """For a collector's `update_policy_weights_`. Sharded ones are gathered a bucket at a time."""
        return self._ranks.weights() if self._rank_learner.is_sharded else self._loss.model

    def update(self, batch: TensorDictBase, step: int, version: int) -> dict[str, float]:
        """Take `train.epochs` x `train.updates_per_epoch` optimiser steps, and return their mean metrics.

        Args:
            batch: rows with an `advantage`. An empty one changes no weight, and gives no metrics.
            step: counts from 1, for the warm-up and the decay.
            version: the collector's `policy_version`, which tells fresh rows from old ones.
        """
        metrics: dict[str, float] = {}
        if rows := self._prepared(rows_of(batch)):
            factor = rate_factor(self._config.train, step, self._decay_steps)
            parts = split_into_updates(rows, self._config.train, self._rng)
            results = [self._step(part, version, factor) for part in parts]
            metrics = _summary(results, self._loss._formula.objective_metrics)
            metrics |= {
                "skipped_updates": self._skipped,
                "lr": self._optimizer.param_groups[0]["lr"] * factor,
            }
            self._batches += 1
        if self._scheduler is not None:
            self._scheduler.step()
        return metrics

    def _prepared(self, rows: list[TensorDictBase]) -> list[TensorDictBase]:
        if rows and self._prepares:
            shares = spread_over_ranks(rows, self._ranks.count)
            prepared = self._ranks.call_each(
                "prepare", [(PackedRows(rows[i] for i in one),) for one in shares]
            )
            for share, results in zip(shares, prepared, strict=True):
                for index, row in zip(share, results, strict=True):
                    rows[index] = row
        return rows

    def _step(self, rows: Sequence[TensorDictBase], version: int, factor: float) -> dict[str, float]:
        shares = spread_over_ranks(rows, self._ranks.count)
        settings = self._rank_learner.loss_settings() if self._ranks.count > 1 else {}
        logged = self._token_scores.episodes
        orders = [(PackedRows(rows[i] for i in share), version, settings, logged) for share in shares]
        results, scores = zip(*self._ranks.call_each("backward", orders), strict=True)
        self._token_scores.add(scores)
        _check_metric_names(results[0].keys() - {"grad_norm", "asked", "run"})
        norm, limit = (
            math.hypot(*(result["grad_norm"] for result in results)),
            self._config.train.max_grad_norm,
        )
        if math.isfinite(norm):
            if self._holds_signals:  # Until the step is whole, there is no state to save.
                self._interruptions.hold()
            self._skipped_in_a_row, self._optimizer_steps = 0, self._optimizer_steps + 1
            scale = limit / norm if limit is not None and norm > limit else 1
            self._ranks.call("apply", scale, factor, self._rank_learner.settings())
        else:
            self._ranks.call("discard_gradient")
            self._skipped += 1
            self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise FloatingPointError(
                f"{_MOST_SKIPPED_IN_A_ROW} gradients in a row were not finite, and were not applied: "
                "try a lower train.lr, or model.precision=fp32"
            )
        return _over_ranks(results) | {"grad_norm": norm}

    def _measure(self, batch: TensorDictBase) -> dict[str, float]:
        """The loss's outputs on a batch, without a gradient."""
        shares = spread_over_ranks(rows := rows_of(batch), self._ranks.count)
        orders = [(PackedRows(rows[i] for i in share),) for share in shares]
        return _over_ranks(self._ranks.call_each("measure", orders))

    def _state(self) -> dict[str, Any]:
        """All of the learner's state but the weights and the optimiser's moments, which `_save` writes."""
        scheduler = None if self._scheduler is None else self._scheduler.state_dict()
        return {
            "rng": self._rng.getstate(),
            "skipped": self._skipped,
            "in_a_row": self._skipped_in_a_row,
            "first_rates": self._first_rates,
            "settings": copy.deepcopy(self._rank_learner.settings()),
            "scheduler": plain_copy(scheduler, "the learning-rate scheduler", also=(Counter,)),
            "loss_buffers": copy.deepcopy(self._rank_learner.loss_buffers()),
            "micro_batches": self._rank_learner.micro_batch_sizes(),
        }

    def _save(self, folder: Path) -> dict[str, Any]:
        for failure in filter(None, self._ranks.call("save", folder.absolute())):
            raise OSError(failure)
        return self._rank_learner.optimizer_state()

    def _load(self, folder: Path, state: Mapping[str, Any], optimizer_state: Mapping[str, Any]) -> None:
        """A checkpoint of format 1 has neither a scheduler nor settings of its own."""
        scheduler, settings = state.get("scheduler"), state.get("settings", [])
        if (scheduler is None) != (self._scheduler is None):
            raise ValueError(f"the run began {'with' if scheduler else 'without'} a learning-rate scheduler")
        rates = [float(group["lr"]) for group in settings]
        is_scheduled = scheduler is not None or rates != state.get("first_rates", [])
        if is_scheduled and state["first_rates"] != self._first_rates:
            raise ValueError("cannot change train.lr in a run whose rate a scheduler or a callback has set")
        self._ranks.call("load", folder.absolute(), optimizer_state)
        for group, saved in zip(self._optimizer.param_groups, settings, strict=False):
            group.update({key: value for key, value in saved.items() if key != "lr" or is_scheduled})
        if self._scheduler is not None and scheduler is not None:
            self._scheduler.load_state_dict(scheduler)
        self._rank_learner.set_loss_settings(state.get("loss_buffers", {}))
        self._ranks.call("set_micro_batch_sizes", state.get("micro_batches", []))
        self._rng.setstate(state["rng"])
        self._skipped, self._skipped_in_a_row = state["skipped"], state["in_a_row"]


def _over_ranks(results: Sequence[dict[str, float]]) -> dict[str, float]:
    """Sum the ranks' losses and token counts. The other metrics are already those of the whole batch."""
    shared = [name for name in results[0] if name.startswith("loss") or name in ("asked", "run")]
    return results[0] | {name: sum(one[name] for one in results) for name in shared}


def _checked_scheduler(config: Config, optimizer: Optimizer, given: Any) -> LRScheduler | None:
    if given is not None and config.train.scheduler is not None:
        raise ValueError("give either a scheduler or train.scheduler, not both")
    if (scheduler := make_scheduler(config, optimizer) if given is None else given) is None:
        return None
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError("ReduceLROnPlateau needs a metric: step it in a Callback's after_evaluation instead")
    if getattr(scheduler, "optimizer", None) is not optimizer:
        raise TypeError(
            f"the scheduler must be one of torch's, on the run's optimiser, not {scheduler!r:.60}"
        )
    return scheduler


def _summary(results: list[dict[str, float]], of_objective: list[str]) -> dict[str, float]:
    """The mean of each metric over the optimiser steps. A subclass of the loss may leave any of them out."""
    metrics = {}
    for name in {name for result in results for name in result} - {*_COUNTS, "log_prob_gap"}:
        # A step that skipped the model has measured nothing about it.
        always = name.startswith("loss") or name == "grad_norm" or name in of_objective
        if values := [
            one[name] for one in results if name in one and (always or one.get("scored_tokens", 1))
        ]:
            metrics[name] = mean(values)
    # After the first step the learner is no longer the sampler.
    if results[0].get("fresh_tokens") and "log_prob_gap" in results[0]:
        metrics["log_prob_gap"] = results[0]["log_prob_gap"]
    total = {
        name: int(sum(one[name] for one in results))
        for name in _COUNTS
        if all(name in one for one in results)
    }
    if total["asked"]:
        metrics["prefix_saved_share"] = 1 - total["run"] / total["asked"]
    counts = {name: count for name, count in total.items() if name == "scored_tokens"}
    return dict(sorted(metrics.items())) | counts | {"updates": len(results)}
