"""The model that KL terms measure against."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data._turn import Turn
from ._micro_batches import Budget
from ._scorer import Request, Scorer


def has_adapter(model: Any) -> bool:
    return callable(getattr(model, "disable_adapter", None))


@dataclass(frozen=True)
class Frozen:
    """A model used without gradients. Held in this, it stays out of its owner's `parameters()`."""

    model: Any
    adapter_off: bool = False

    @torch.no_grad()
    def log_probs(self, turns: Sequence[Turn], budget: Budget) -> list[Tensor]:
        if not turns:
            return []
        with self.model.disable_adapter() if self.adapter_off else nullcontext():
            scores = Scorer(self.model).score([Request.of(turn) for turn in turns], budget)
        return [score[0].float().cpu() for score in scores]
