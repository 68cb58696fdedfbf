"""What an objective is."""

from collections.abc import Callable

from torch import Tensor

from ._types import Aggregation, Result


class Objective:
    """The loss of each response token of one episode. Subclass this, or write a plain function.

    Attributes:
        aggregation: the default way from token losses to the batch's loss.
        per_token: promises that a token's loss depends on that token alone. The objective may then be shown
            one turn at a time, which saves a pass and allows partial episodes.
        skip_zero_advantage: promises that zero advantages give zero losses and metrics. Such rows then skip
            the model, unless another term needs them.
    """

    aggregation: str | Aggregation = "episode_mean"
    per_token: bool = False
    skip_zero_advantage: bool = False

    def __call__(self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Result:
        """From three [tokens] tensors to the [tokens] losses, alone or with a dict of [tokens] metrics."""
        raise NotImplementedError


def policy_objective(
    *,
    aggregation: str | Aggregation = "episode_mean",
    per_token: bool = False,
    skip_zero_advantage: bool = False,
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Give a plain function the attributes of an `Objective`. The function itself is not wrapped."""

    def declare(function: Callable[..., Result]) -> Callable[..., Result]:
        vars(function).update(
            aggregation=aggregation, per_token=per_token, skip_zero_advantage=skip_zero_advantage
        )
        return function

    return declare
