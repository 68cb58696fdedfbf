"""Mixed precision, as a property of a model, so that all who use the model compute alike."""

from typing import TypeVar

import torch
from torch import nn

from ._weights import inner_model

Model = TypeVar("Model", bound=nn.Module)

_MARK = "_torchrl_llm_mixed_precision"


def use_mixed_precision(model: Model) -> Model:
    """From now on, this package runs the model under bf16 autocast, with its output head in fp32.

    The weights keep their dtype, so fp32 ones serve as master weights. Copies of the model inherit this,
    and the model's own `forward` and `generate` are not affected.
    """
    setattr(inner_model(model), _MARK, True)
    return model


def is_mixed(model: nn.Module) -> bool:
    return getattr(inner_model(model), _MARK, False)


def compute_dtype(model: nn.Module) -> torch.dtype:
    return torch.bfloat16 if is_mixed(model) else inner_model(model).dtype
