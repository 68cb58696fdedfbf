"""What a worker is sent in place of the weights themselves."""

from contextlib import AbstractContextManager
from typing import Protocol

import torch

from ...modules.buckets import StreamedWeights


class WeightsRefused(Exception):
    """Raised when the policy cannot load the learner's weights. Restarting the worker would not help."""


class Parcel(Protocol):
    """A small picklable handle on one version of the weights."""

    def opened(self, device: torch.device) -> AbstractContextManager[StreamedWeights]:
        """The weights, which can be read within this context. `device` is that of the worker's model."""
