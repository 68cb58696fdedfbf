"""From the returns of a group's scored episodes to their advantages, in float64."""

from collections.abc import Callable

from torch import Tensor

Estimator = Callable[[Tensor], Tensor]

EPSILON = 1e-6


def is_flat(returns: Tensor) -> bool:
    return bool((returns == returns[:1]).all())


def centered(returns: Tensor) -> Tensor:
    # Measured from the first return, so that equal returns give exactly 0 however their mean rounds.
    shifted = returns - returns[0]
    return shifted - shifted.mean()


def zscore(returns: Tensor) -> Tensor:
    return centered(returns) / (returns.std() + EPSILON)


def leave_one_out(returns: Tensor) -> Tensor:
    return centered(returns) * len(returns) / (len(returns) - 1)


ESTIMATORS: dict[str, Estimator] = {
    "zscore": zscore,
    "centered": centered,
    "leave_one_out": leave_one_out,
    "batch_scaled": centered,  # `MCAdvantage` then divides by the deviation of all that it releases at once.
}
