"""Loads the learner's weights into a worker's policy."""

from typing import Any

from torch import nn

from ...modules.model.weights import StreamedWeights, copy_weights
from ...modules.policies.base import BasePolicy
from .messages import Load


class WeightsRefused(Exception):
    """Raised when the policy cannot load the learner's weights. Restarting the worker would not help."""


def load_weights(policy: Any, order: Load) -> None:
    """One of our policies takes them between two steps, and its requests stay in flight."""

    def load() -> None:
        _copy(order, policy.model)
        if order.parcel is not None:
            policy._load(None)

    if isinstance(policy, BasePolicy):
        policy._update(load, order.version)
    else:
        _copy(order, policy)


def _copy(order: Load, target: Any) -> None:
    if order.parcel is None:
        if order.version and isinstance(target, nn.Module) and list(target.parameters()):
            raise WeightsRefused("a new version came without weights: with policy_factory, give model= too")
        return
    if not isinstance(target, nn.Module):
        raise WeightsRefused("the policy is not a module, so it cannot take weights")
    try:
        copy_weights(StreamedWeights(order.parcel.items), target)
    except RuntimeError as error:
        raise WeightsRefused(error) from error
