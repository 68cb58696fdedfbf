"""How a name, a file, a function or a class becomes an `Objective`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._checks import nearest
from .._functions import load_function
from ._built_in import BUILT_IN
from ._types import Result
from .objective import Objective


class _BoundFunction(Objective):
    def __init__(self, function: Callable[..., Result], options: Mapping[str, Any]) -> None:
        declared = function.func if isinstance(function, functools.partial) else function
        for name in ("aggregation", "per_token", "skip_zero_advantage"):
            setattr(self, name, getattr(declared, name, getattr(Objective, name)))
        self._function = functools.partial(function, **options)

    def __call__(self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Result:
        return self._function(log_prob, old_log_prob, advantage)


def bind(objective: Any, options: Mapping[str, Any], other_options: list[str]) -> Objective:
    """Options go to a function's keyword parameters, or to a class's constructor."""
    if isinstance(objective, str) and ":" in objective:
        objective = load_function(objective)
    elif isinstance(objective, str) and objective in BUILT_IN:
        objective = BUILT_IN[objective]
    elif not callable(objective):
        raise ValueError(
            f"the objective must be one of {', '.join(BUILT_IN)}, file.py:function or a function, "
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
