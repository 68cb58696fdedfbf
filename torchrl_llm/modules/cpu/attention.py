"""A whole layer's attention on a CPU in one kernel call, over a prefix tree or over a decode step's pages."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .library import call, empty, is_plain

_WIDEST_HEAD, _LARGEST_GROUP = 512, 256


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel can compute attention for these `[tokens, heads, width]` states."""
    (_, heads, width), (keys, key_heads, key_width), (values, value_heads, value_width) = (
        query.shape,
        key.shape,
        value.shape,
    )
    return (
        (keys, key_heads, key_width, heads % key_heads) == (values, value_heads, width, 0)
        and max(width, value_width) <= _WIDEST_HEAD
        and heads <= _LARGEST_GROUP * key_heads
        and all(map(is_plain, (query, key, value)))
        and _works()
    )


def attend_to_pages(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pool: Sequence[Tensor],
    spans: Tensor,
    seen: Tensor,
    scale: float,
) -> Tensor:
    """Write each row's key and value to its last page, and return its query's result over all its pages.

    Args:
        pool: the keys and the values, as `[places, key heads, 64, width]`.
        spans: `[rows, most pages, 3]` in int32, as `Plan.spans` gives them.
        seen: `[rows, 2]` in int32: the first position that the row sees, and its own.
    """
    output = query.new_empty(*query.shape[:2], value.shape[2])
    call("attend_to_pages", *_dense(query, key, value), *pool, spans, seen, float(scale), output)
    return output


class KeyRuns:
    """What each query of a tree sees.

    With the queries in depth-first order, those that see a key are neighbours. So the keys come in runs:
    consecutive keys at consecutive positions, with one range of queries. Of those keys, a query sees the ones
    from its first visible position up to its own.

    Args:
        runs: `[runs, 5]`: the first key, the number of keys, the first position, the first query, and the
            query after the last.
        queries: `[queries, 2]`: the first visible position, and the query's own.
    """

    def __init__(self, runs: np.ndarray, queries: np.ndarray) -> None:
        self._tables = [torch.from_numpy(np.ascontiguousarray(one, np.int32)) for one in (runs, queries)]

    def forward(self, scale: float, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of the scores as `[queries, heads]`."""
        rows, heads, _ = query.shape
        output = empty((rows, heads, value.shape[2]), query.dtype)
        total = query.new_empty(rows, heads, dtype=torch.float32)
        call("attend", *_dense(query, key, value), *self._tables, float(scale), output, total)
        return output, total

    def backward(
        self, scale: float, grad: Tensor, inputs: Sequence[Tensor], out: Tensor, total: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = inputs
        # Threads that share a key head each sum its gradient apart.
        keys, heads, _ = key.shape
        parts = min(4, torch.get_num_threads() // math.gcd(torch.get_num_threads(), heads))
        of_query = empty(query.shape, query.dtype)
        sums = [empty((parts, heads, keys, one.shape[2]), torch.float32).zero_() for one in (key, value)]
        given: Any = *_dense(grad, query, key, value), *self._tables, float(scale), *_dense(out, total)
        call("attend_backward", *given, of_query, *sums)
        of_key, of_value = (one.sum(0).transpose(0, 1) for one in sums)
        return of_query, of_key, of_value


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [one if one.stride(-1) == 1 else one.contiguous() for one in tensors]


@functools.cache
def _works() -> bool:
    """Whether the kernel agrees with plain operations, forward and backward. If not, a warning says so."""
    positions = np.arange(90)
    layout = KeyRuns(np.array([[0, 90, 0, 0, 90]]), np.stack([(positions - 70).clip(0), positions], 1))
    apart = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.device("cpu"), apart:
        generator = torch.Generator().manual_seed(0)
        grad, *inputs = (
            torch.randn(90, heads, 24, generator=generator, dtype=torch.float32) for heads in (2, 2, 1, 1)
        )
        output, total = layout.forward(0.2, *inputs)
        found = [output, *layout.backward(0.2, grad, inputs, output, total)]
        with torch.enable_grad():
            query, key, value = wide = [one.double().requires_grad_() for one in inputs]
            hidden = torch.ones(90, 90, dtype=torch.bool).tril().triu(-70).logical_not()[:, None]
            right = (0.2 * query @ key[:, 0].T).masked_fill(hidden, -torch.inf).softmax(-1) @ value[:, 0]
            expected = [right, *torch.autograd.grad(right, wide, grad.double())]
    if all((a - b).norm() < 1e-5 * b.norm() for a, b in zip(found, expected, strict=True)):
        return True
    warnings.warn("our attention kernel for CPUs failed a trial, so a slower way is used", stacklevel=1)
    return False
