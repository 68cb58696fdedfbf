"""Loads the learner's weights into a worker's policy, in the dtypes that it samples with.

A vLLM engine takes all weights in its own dtype, and they only pass through the worker's model. A model that
samples under mixed precision keeps in bf16 those that it would round at each use. Any other policy gets the
weights as they are.
"""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...modules.buckets import Bucket
from ...modules.log_probs import has_adapter
from ...modules.model.casting import autocast_weights
from ...modules.model.unwrapping import compute_dtype, plain_names
from ...modules.model.weights import StreamedWeights, copy_weights, link_weights
from ...modules.policies.base import BasePolicy
from ...modules.policies.transformers import TransformersPolicy
from ..transfer.parcel import WeightsRefused as WeightsRefused
from .messages import Load


def prepare_policy(policy: Any) -> dict[str, torch.dtype]:
    """Narrow the weights that a worker's own policy would round anyway. Return the dtypes that it wants."""
    if _passes_weights_on(policy):
        return dict.fromkeys(plain_names(policy.model.state_dict()), compute_dtype(policy.model))
    if not _is_plain(policy, TransformersPolicy):
        return {}
    names, weights = autocast_weights(policy.model), dict(policy.model.named_parameters())
    for name in names:
        weights[name].data, weights[name].grad = weights[name].data.bfloat16(), None
    if names and torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # The GPU may be the learner's too.
    return plain_names(dict.fromkeys(names, torch.bfloat16))


def _is_plain(policy: object, kind: type) -> bool:
    """A subclass that overrides `forward` may use its model in ways that are not known here."""
    return isinstance(policy, kind) and type(policy).forward is BasePolicy.forward  # type: ignore[attr-defined]


def _passes_weights_on(policy: Any) -> bool:
    """Whether weights only pass through the policy's model, on their way to a vLLM engine.

    An adapter does not: it is small and may have to be merged, so the model keeps it in full precision.
    """
    return _is_plain(policy, BasePolicy) and hasattr(policy, "engine") and not has_adapter(policy.model)


def load_weights(policy: Any, order: Load) -> None:
    """One of our policies takes them between two steps, and its requests stay in flight."""
    if isinstance(policy, BasePolicy):
        policy._update(lambda: _load(policy, policy.model, order), order.version)
    else:
        _load(policy, policy, order)


def _load(policy: Any, target: Any, order: Load) -> None:
    own = next(target.parameters(), None) if isinstance(target, nn.Module) else None
    if order.parcel is None:
        if order.version and own is not None:
            raise WeightsRefused("a new version came without weights: with policy_factory, give model= too")
        if order.version:
            warnings.warn(
                "the policy is a function or has no weights of its own, so a model that it calls is never "
                "updated in a worker. To wrap a policy that learns, subclass it and override forward",
                stacklevel=1,
            )
        return
    if not isinstance(target, nn.Module):
        raise WeightsRefused("the policy is not a module, so it cannot take weights")
    with order.parcel.opened(torch.device("cpu") if own is None else own.device) as weights:
        lent = [weights.read]

        def read(bucket: Bucket) -> Tensor:
            if not lent:  # The learner may have overwritten them with a later version.
                raise RuntimeError("a worker's model has weights only while its engine is loading them")
            return lent[0](bucket)

        try:
            _take(replace(weights, read=read), policy, target)
            if isinstance(policy, BasePolicy):
                policy._load(None)
        finally:
            lent.clear()


def _take(weights: StreamedWeights, policy: Any, target: nn.Module) -> None:
    try:
        if _passes_weights_on(policy):
            link_weights(weights, target, compute_dtype(target))
        else:
            copy_weights(weights, target)
    except RuntimeError as error:
        raise WeightsRefused(error) from error
