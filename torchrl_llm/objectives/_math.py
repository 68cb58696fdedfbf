"""Formulas that stay finite, with their gradients, however far apart two log-probs are."""

from torch import Tensor

_LARGEST_EXPONENT = 20.0


def bounded_exp(exponent: Tensor) -> Tensor:
    """exp up to 20 and its tangent from there, so that a runaway token is still pulled back."""
    capped = exponent.clamp(max=_LARGEST_EXPONENT)
    return capped.exp() * (1 + (exponent - capped))


def k3(log_ratio: Tensor) -> Tensor:
    """Schulman's estimate of KL(q || p), from log(p / q) at tokens drawn from q."""
    capped = log_ratio.clamp(max=_LARGEST_EXPONENT)
    return capped.expm1() * (1 + (log_ratio - capped)) - capped
