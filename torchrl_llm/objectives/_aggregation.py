"""From the token counts of a batch's episodes to the weight of a token in each."""

import functools

import torch
from torch import Tensor

from .._checks import check_choice, check_count
from .._functions import FileFunction
from ._types import Aggregation

_DEFAULT_FIXED_LENGTH = 1024


def _episode_mean(lengths: Tensor) -> Tensor:
    return 1 / (len(lengths) * lengths)


def _token_mean(lengths: Tensor) -> Tensor:
    return torch.ones_like(lengths) / lengths.sum()


def _fixed_length(lengths: Tensor, length: int = _DEFAULT_FIXED_LENGTH) -> Tensor:
    return torch.ones_like(lengths) / (len(lengths) * length)


_BUILT_IN: dict[str, Aggregation] = {
    "episode_mean": _episode_mean,
    "token_mean": _token_mean,
    "fixed_length": _fixed_length,
}


def find_aggregation(aggregation: str | Aggregation, fixed_length: int | None) -> Aggregation:
    if fixed_length is not None:
        check_count("fixed_length", fixed_length)
        if aggregation != "fixed_length":
            raise ValueError(f"fixed_length has no effect on the aggregation {aggregation!r}")
        return functools.partial(_fixed_length, length=fixed_length)
    if callable(aggregation):
        return aggregation
    if ":" in aggregation:
        return FileFunction(aggregation)
    check_choice("aggregation", aggregation, _BUILT_IN)
    return _BUILT_IN[aggregation]


def token_weights(aggregation: Aggregation, lengths: list[int]) -> list[float]:
    """An episode without tokens is not shown to the aggregation, and gets 0."""
    counts = torch.tensor(lengths, dtype=torch.float64)
    weights, present = torch.zeros_like(counts), counts > 0
    if present.any():
        result = torch.as_tensor(aggregation(counts[present]), dtype=torch.float64)
        if result.shape != counts[present].shape or not result.isfinite().all():
            raise ValueError("an aggregation must return one finite weight for each episode")
        weights[present] = result
    return weights.tolist()
