"""The objectives that `GRPOLoss` knows by name. Each is written as a user's would be."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._checks import check_number
from ._math import bounded_exp
from ._types import Result
from .objective import policy_objective


def _clipped(ratio: Tensor, advantage: Tensor, low: float, high: float, dual_clip: float | None) -> Result:
    check_number("clip_low", low)
    check_number("clip_high", high)
    plain, bounded = -ratio * advantage, -ratio.clamp(1 - low, 1 + high) * advantage
    clipped = bounded > plain
    loss = torch.where(clipped, bounded, plain)
    if dual_clip is not None:
        check_number("dual_clip", dual_clip, above=1)
        runaway = (advantage < 0) & (ratio > dual_clip)
        loss, clipped = torch.where(runaway, -dual_clip * advantage, loss), clipped | runaway
    return loss, {"clip_fraction": clipped}


def _token_clipping(name: str, aggregation: str, default_high: float) -> Callable[..., Result]:
    def objective(
        log_prob: Tensor,
        old_log_prob: Tensor,
        advantage: Tensor,
        *,
        clip_low: float = 0.2,
        clip_high: float = default_high,
        dual_clip: float | None = None,
    ) -> Result:
        return _clipped(bounded_exp(log_prob - old_log_prob), advantage, clip_low, clip_high, dual_clip)

    objective.__name__ = objective.__qualname__ = name
    return policy_objective(aggregation=aggregation, per_token=True, skip_zero_advantage=True)(objective)


grpo = _token_clipping("grpo", "episode_mean", default_high=0.2)
dapo = _token_clipping("dapo", "token_mean", default_high=0.28)
dr_grpo = _token_clipping("dr_grpo", "fixed_length", default_high=0.2)


@policy_objective(aggregation="episode_mean", skip_zero_advantage=True)
def gspo(
    log_prob: Tensor,
    old_log_prob: Tensor,
    advantage: Tensor,
    *,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
    dual_clip: float | None = None,
) -> Result:
    return _clipped(bounded_exp((log_prob - old_log_prob).mean()), advantage, clip_low, clip_high, dual_clip)


@policy_objective(aggregation="token_mean", per_token=True, skip_zero_advantage=True)
def cispo(log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, *, cap: float = 5.0) -> Result:
    check_number("cap", cap, above=0)
    ratio = bounded_exp(log_prob - old_log_prob).detach()
    return -ratio.clamp(max=cap) * advantage * log_prob, {"clip_fraction": (ratio > cap) & (advantage != 0)}


@policy_objective(aggregation="episode_mean", per_token=True, skip_zero_advantage=True)
def sapo(
    log_prob: Tensor,
    old_log_prob: Tensor,
    advantage: Tensor,
    *,
    tau_positive: float = 1.0,
    tau_negative: float = 1.05,
) -> Result:
    check_number("tau_positive", tau_positive, above=0)
    check_number("tau_negative", tau_negative, above=0)
    tau = torch.full_like(log_prob, tau_negative).masked_fill(advantage > 0, tau_positive)
    return -4 / tau * torch.sigmoid(tau * (bounded_exp(log_prob - old_log_prob) - 1)) * advantage


BUILT_IN = {objective.__name__: objective for objective in (grpo, dapo, dr_grpo, gspo, cispo, sapo)}
