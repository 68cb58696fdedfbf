"""Notices when the sampler and the learner are no longer the same policy."""

import torch
from torch import nn

from ..modules._precision import compute_dtype

# Well above what rounding gives: about 1e-6 in fp32, and 1e-2 in bf16.
_FP32_GAP, _HALF_GAP = 1e-3, 0.15


class GapGuard:
    def __init__(self, model: nn.Module) -> None:
        self._dtype = str(compute_dtype(model)).removeprefix("torch.")
        self._limit = _FP32_GAP if compute_dtype(model) in (torch.float32, torch.float64) else _HALF_GAP

    def warning(self, gap: float | None) -> str | None:
        """At the first large gap, and again whenever it has doubled."""
        if gap is None or not gap > self._limit:
            return None
        self._limit = 2 * gap
        return (
            f"log_prob_gap is {gap:.2g}, far above what {self._dtype} explains, so the sampler is "
            "not the policy being trained. Likely causes: the sampler missed a weight update, or its server "
            "was restarted; a server runs without --logprobs-mode processed_logprobs, in another dtype, or "
            "quantised; or it implements this architecture differently."
        )
