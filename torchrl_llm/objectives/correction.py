"""Off-policy correction, as in decoupled PPO."""

from dataclasses import dataclass

from torch import Tensor

from .._checks import check_choice, check_number
from ._math import bounded_exp


@dataclass(frozen=True, kw_only=True)
class ImportanceCorrection:
    """The objective's old policy becomes a proximal one, and its losses are weighted by proximal / sampler.

    The proximal policy is the learner at `GRPOLoss.prepare` or, for rows not prepared, as it is now.

    Args:
        level: `"token"`, or `"episode"` for the product of an episode's ratios.
        mode: what happens to a weight outside the bounds: `"truncate"` moves it to the bound, and `"mask"`
            makes it 0.
        low, high: the bounds.
    """

    level: str = "token"
    mode: str = "truncate"
    low: float = 0.0
    high: float = 2.0

    def __post_init__(self) -> None:
        check_choice("level", self.level, ("token", "episode"))
        check_choice("mode", self.mode, ("truncate", "mask"))
        check_number("low", self.low)
        check_number("high", self.high, above=self.low)

    def _weights(self, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weight, and whether it was outside the bounds."""
        if self.level == "episode":
            log_ratio = log_ratio.sum().expand_as(log_ratio)
        ratio = bounded_exp(log_ratio)
        outside = (ratio < self.low) | (ratio > self.high)
        if self.mode == "mask":
            return ratio.masked_fill(outside, 0), outside
        return ratio.clamp(self.low, self.high), outside
