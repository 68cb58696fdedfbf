"""The model that KL terms measure against."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data._turn import Turn
from ._micro_batches import Budget
from ._scorer import Request, Scorer
from ._sharding import is_sharded

# A pass borrows its model, and the threads of an async worker share one reference.
_lock = threading.RLock()


def has_adapter(model: Any) -> bool:
    return callable(getattr(model, "disable_adapter", None))


@dataclass(frozen=True)
class Frozen:
    """A model used without gradients. Held in this, it stays out of its owner's `parameters()`."""

    model: Any
    adapter_off: bool = False

    @torch.no_grad()
    def log_probs(self, turns: Sequence[Turn], budget: Budget) -> list[Tensor]:
        if not turns and not is_sharded(self.model):
            return []
        with _lock, _adapter_off(self.model) if self.adapter_off else nullcontext():
            scores = Scorer(self.model).score([Request.of(turn) for turn in turns], budget)
        return [score[0].float().cpu() for score in scores]


@contextmanager
def _adapter_off(model: Any) -> Iterator[None]:
    # Turning the adapter on again, PEFT also unfreezes those of its parameters that the user froze.
    trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        with model.disable_adapter():
            yield
    finally:
        for parameter, requires_grad in trained:
            parameter.requires_grad_(requires_grad)
