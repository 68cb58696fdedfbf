"""The small operations of a transformer's layer, each as one kernel forward and one backward.

In plain torch each is up to ten passes over its input, and keeps several copies of it for the backward pass.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .library import as_rows, call, empty
from .linear import with_recipe

ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}
"""Each is x sigmoid(a x + b x^3), with these a and b."""

_MOST_PARTS, _FEWEST_ROWS = 64, 32


def rms_norm(states: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
    """(weight + offset) states / sqrt(mean(states^2) + epsilon), over the last dimension."""
    if not torch.is_grad_enabled():
        return _normalised(offset, epsilon, states, weight)
    make = functools.partial(_normalised, offset, epsilon)
    return with_recipe(_Norm.apply(states, weight, offset, epsilon), make, states, weight)


def _normalised(offset: float, epsilon: float, states: Tensor, weight: Tensor) -> Tensor:
    rows, out = (
        as_rows(states),
        empty(states.shape, torch.promote_types(states.dtype, weight.dtype)),
    )
    call("rms_norm", rows, weight.contiguous(), offset, epsilon, out.view(rows.shape))
    return out


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
        ctx.save_for_backward(states, weight)
        ctx.numbers = offset, epsilon
        return _normalised(offset, epsilon, states, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        states, weight = ctx.saved_tensors
        rows, of_states = as_rows(states), empty(states.shape, states.dtype)
        parts = rows.new_zeros(
            min(_MOST_PARTS, 1 + len(rows) // _FEWEST_ROWS), len(weight), dtype=torch.float32
        )
        given = as_rows(grad), rows, weight.contiguous(), *ctx.numbers
        call("rms_norm_backward", *given, of_states.view(rows.shape), parts)
        return of_states, parts.sum(0), None, None


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """activation(gate) up, for tensors of one shape and dtype."""
    if not torch.is_grad_enabled():
        return _gated(activation, gate, up)
    return with_recipe(_Gate.apply(gate, up, activation), functools.partial(_gated, activation), gate, up)


def _gated(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    rows, out = as_rows(gate), empty(gate.shape, gate.dtype)
    call("gated", rows, as_rows(up), *ACTIVATIONS[activation], out.view(rows.shape))
    return out


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _gated(activation, gate, up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        of_gate, of_up = empty(gate.shape, gate.dtype), empty(up.shape, up.dtype)
        given, results = map(as_rows, (grad, gate, up)), map(as_rows, (of_gate, of_up))
        call("gated_backward", *given, *ACTIVATIONS[ctx.activation], *results)
        return of_gate, of_up, None


def rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding that pairs each entry with the one half a width further on.

    `states` is `[rows, heads, tokens, width]`. The tables are `[rows or 1, tokens, width]`, and get no
    gradient.
    """
    return _Rotation.apply(states, cos, sin) if torch.is_grad_enabled() else _rotated(states, cos, sin, False)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    rows, heads, tokens, width = states.shape
    # Attention wants each token's heads together.
    out = (
        empty((rows, tokens, heads, width), torch.promote_types(states.dtype, cos.dtype))
        .transpose(1, 2)
        .detach()
    )
    given = (one if one.stride(-1) == 1 else one.contiguous() for one in (states, cos, sin))
    call("rotate", *given, is_backward, out)
    return out


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(states, cos, sin, False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, True), None, None
