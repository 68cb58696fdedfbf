"""The gradient of any function of the model's scores, in the memory of one micro-batch.

`GRPOLoss.backward` uses this for a subclass's own `forward`, which it cannot split. The model first scores
the rows without gradients, and `forward` runs on those numbers. That gives the gradient with respect to each
score. The model then runs again, one micro-batch at a time, and the chain rule takes it from there.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..modules.attention.passes import input_device
from ..modules.fitting import FittedBudget
from ..modules.model.patching import Context
from ..modules.model.unwrapping import adapter_switches, compute_dtype
from ..modules.scorer import LossOf, Request, Scorer

# How far the second pass's scores may be from the first's, in nats a token, without and with half precision.
# On the same weights they differ by far less, since both passes have the same micro-batches.
_LARGEST_MEAN_GAP = {False: 1e-3, True: 0.02}


@dataclass(frozen=True)
class _Call:
    requests: Sequence[Request]
    scores: list[Tensor]
    autocast: Context
    is_half_precision: bool

    def loss_of(self, chosen: list[int], scores: Sequence[Tensor]) -> Tensor:
        """A number whose gradient in the scores is the one that their leaves have gathered."""
        live, leaves = torch.cat(list(scores), 1), [self.scores[index] for index in chosen]
        if (live - torch.cat(leaves, 1)).abs().nanmean() > _LARGEST_MEAN_GAP[self.is_half_precision]:
            raise RuntimeError(
                "this loss's forward changes the model's weights, so backward cannot repeat "
                "the pass: call loss(batch), and then backward() on the sum of its loss_* outputs"
            )
        gradients = [torch.zeros_like(one) if one.grad is None else one.grad for one in leaves]
        return (live * torch.cat(gradients, 1)).sum()

    def begin(self, micro_batches: list[list[int]]) -> LossOf:
        return self.loss_of


class DeferredScores:
    """Hands out scores that are leaves of the graph, and later passes their gradients on to the model."""

    def __init__(self, model: nn.Module, budget: FittedBudget) -> None:
        self._model, self._budget = model, budget
        self._calls: list[_Call] = []
        self._settings = _settings(model)

    @property
    def has_scored(self) -> bool:
        return any(call.requests for call in self._calls)

    def can_repeat(self) -> bool:
        """Whether the model is as it will be later: no adapter switched off, no layer frozen or hooked."""
        return _settings(self._model) == self._settings

    def score(self, requests: Sequence[Request]) -> list[Tensor]:
        with torch.no_grad():
            scores = Scorer(self._model).score(requests, self._budget, entropy=True)
        leaves = [score.clone().requires_grad_() for score in scores]
        kind = input_device(self._model).type
        autocast = functools.partial(
            torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        )
        is_half_precision = torch.is_autocast_enabled(kind) or compute_dtype(self._model).itemsize < 4
        self._calls.append(_Call(requests, leaves, autocast, is_half_precision))
        return leaves

    def backward(self, scorer: Scorer) -> None:
        for call in self._calls:
            scorer.backward(call.requests, self._budget, self._model.parameters(), call.begin, call.autocast)


def _settings(model: nn.Module) -> list[object]:
    """All that affects a pass and its gradient, apart from the weights' values."""
    settings: list[object] = [parameter.requires_grad for parameter in model.parameters()]
    for module in model.modules():
        hooks = len(module._forward_hooks), len(module._forward_pre_hooks)
        settings.append((hooks, adapter_switches(module), vars(module).get("forward")))
    return settings
