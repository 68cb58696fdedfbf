"""What an objective is, and how a name, a file or a function becomes one."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._checks import nearest
from .._functions import load_function
from ._aggregation import Aggregation

Result = Tensor | tuple[Tensor, Mapping[str, Tensor]]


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


class _BoundFunction(Objective):
    def __init__(self, function: Callable[..., Result], options: Mapping[str, Any]) -> None:
        declared = function.func if isinstance(function, functools.partial) else function
        for name in ("aggregation", "per_token", "skip_zero_advantage"):
            setattr(self, name, getattr(declared, name, getattr(Objective, name)))
        self._function = functools.partial(function, **options)

    def __call__(self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Result:
        return self._function(log_prob, old_log_prob, advantage)


def _bind(
    objective: Any, options: Mapping[str, Any], built_in: Mapping[str, Any], other_options: list[str]
) -> Objective:
    """Options go to a function's keyword parameters, or to a class's constructor."""
    if isinstance(objective, str) and ":" in objective:
        objective = load_function(objective)
    elif isinstance(objective, str) and objective in built_in:
        objective = built_in[objective]
    elif not callable(objective):
        raise ValueError(
            f"the objective must be one of {', '.join(built_in)}, file.py:function or a function, "
            f"not {objective!r}"
        )
    name = getattr(objective, "__name__", type(objective).__name__)
    signature = inspect.signature(objective)
    tensors = () if isinstance(objective, type) else (None, None, None)
    accepted = list(signature.parameters)[len(tensors) :]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for option in options.keys() - accepted:
            raise TypeError(
                f"{option!r} is an option neither of GRPOLoss nor of the objective {name} "
                f"({', '.join(accepted) or 'it has none'}); "
                f"the nearest is {nearest(option, accepted + other_options)!r}"
            )
    try:
        signature.bind(*tensors, **options)
    except TypeError as error:
        raise TypeError(
            f"the objective {name} must take (log_prob, old_log_prob, advantage): {error}"
        ) from None
    return _BoundFunction(objective(**options), {}) if not tensors else _BoundFunction(objective, options)
