"""The kernels that compute one tile of attention, forward and backward, in memory linear in its tokens.

Each returns the log-sum-exp of every query's scores beside its output, so that tiles can be merged. Its
backward pass is given the merged output and log-sum-exp, and then yields the tile's exact share of each
gradient. torch's public functions give no usable log-sum-exp, so its operators are called directly.

Queries, keys and values are `[tokens, heads, width]`, and a log-sum-exp is `[tokens, heads]`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..cpu.attention import KeyRuns
from .interface import Scores
from .tiles import Tile

_aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]

_BLOCK_SCORES_ON_CPU, _BLOCK_SCORES = 1 << 21, 1 << 26
_FEWEST_BLOCK_QUERIES = 32


class Kernel:
    """Plain tensor operations on a block of queries at a time. This takes any tile of one branch or subtree.

    The subclasses are fused kernels, which have no soft cap and need one width that is a multiple of 8.
    """

    name = "blockwise attention"

    def __init__(self, tile: Tile, scores: Scores) -> None:
        self.tile, self.scale, self._softcap = tile, scores.scale, scores.softcap

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output = query.new_empty(*query.shape[:2], value.shape[2])
        total = query.new_empty(query.shape[:2], dtype=wide(query.dtype))
        for block, keys, scores, _ in self._blocks(query, key):
            top = scores.amax(-1, keepdim=True)
            sums = scores.sub_(top).exp_().sum(-1, keepdim=True)
            weighted = scores.to(value.dtype) @ value[:keys].transpose(0, 1)
            output[block] = _ungrouped(weighted / sums, query.shape[1])
            total[block] = _ungrouped(top + sums.log(), query.shape[1]).squeeze(2)
        return output, total

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, total: Tensor
    ) -> Gradients:
        dtype, groups = total.dtype, key.shape[1]
        of_query = torch.empty_like(query)
        of_key, of_value = (torch.zeros_like(one, dtype=dtype) for one in (key, value))
        for block, keys, scores, slope in self._blocks(query, key, with_slope=True):
            weights = scores.sub_(_grouped(total[block, :, None], groups)).exp_()
            own = _grouped(grad[block], groups)
            of_value[:keys] += (weights.to(own.dtype).mT @ own).transpose(0, 1)
            mean = _grouped((grad[block].to(dtype) * out[block]).sum(-1, keepdim=True), groups)
            of_scores = weights.mul_((own @ value[:keys].permute(1, 2, 0)).to(dtype).sub_(mean))
            of_scores = of_scores.mul_(slope).to(query.dtype)
            of_query[block] = _ungrouped(of_scores @ key[:keys].transpose(0, 1), query.shape[1])
            of_key[:keys] += (of_scores.mT @ _grouped(query[block], groups)).transpose(0, 1)
        return of_query, of_key, of_value

    def _blocks(
        self, query: Tensor, key: Tensor, with_slope: bool = False
    ) -> Iterator[tuple[slice, int, Tensor, Tensor | float]]:
        """Yield each block's queries, its number of keys, its scores, and their slope in the products."""
        budget = _BLOCK_SCORES_ON_CPU if query.is_cpu else _BLOCK_SCORES
        size = max(_FEWEST_BLOCK_QUERIES, budget // (len(key) * query.shape[1]))
        for start in range(0, len(query), size):
            block = slice(start, min(start + size, len(query)))
            keys = min(block.stop, len(key)) if self.tile.causal else len(key)
            products = _grouped(query[block], key.shape[1]) @ key[:keys].permute(1, 2, 0)
            scores = products.to(wide(query.dtype))
            slope: Tensor | float = self.scale
            if self._softcap is not None:
                scores.mul_(self.scale / self._softcap).tanh_()
                if with_slope:
                    slope = scores.square().mul_(-self.scale).add_(self.scale)
            scores.mul_(self._softcap or self.scale)
            if (hidden := self.tile.hidden(block, keys, query.device)) is not None:
                scores.unflatten(1, (-1, len(hidden))).masked_fill_(hidden, -torch.inf)
            yield block, keys, scores, slope


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _grouped(states: Tensor, groups: int) -> Tensor:
    """[tokens, heads, width] -> [key heads, heads of each x tokens, width]."""
    return states.transpose(0, 1).reshape(groups, -1, states.shape[2])


def _ungrouped(states: Tensor, heads: int) -> Tensor:
    return states.reshape(heads, -1, states.shape[2]).transpose(0, 1)


def _batched(*tensors: Tensor) -> list[Tensor]:
    return [one.transpose(0, 1)[None] for one in tensors]


def _unbatched(*tensors: Tensor) -> Any:
    return tuple(one[0].transpose(0, 1) for one in tensors)


class CpuFlash(Kernel):
    name = "flash attention for CPUs"

    def _options(self, query: Tensor, key: Tensor) -> dict[str, Any]:
        bias = None
        if self.tile.spans is not None:
            hidden: Any = self.tile.hidden(slice(0, len(query)), len(key), query.device)
            bias = torch.zeros_like(hidden, dtype=query.dtype).masked_fill_(hidden, -torch.inf)
        return {"dropout_p": 0.0, "is_causal": self.tile.causal, "attn_mask": bias, "scale": self.scale}

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        attend = _aten._scaled_dot_product_flash_attention_for_cpu
        return _unbatched(*attend(*_batched(query, key, value), **self._options(query, key)))

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, total: Tensor
    ) -> Gradients:
        go_back = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        return _unbatched(
            *go_back(*_batched(grad, query, key, value, out, total), **self._options(query, key))
        )


class CpuTree(Kernel):
    """Our own, whose one tile is the whole tree. It takes any width."""

    name = "our attention for CPUs"

    def __init__(self, runs: KeyRuns, scores: Scores) -> None:
        super().__init__(Tile(slice(None), slice(None)), scores)
        self._runs = runs

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._runs.forward(self.scale, query, key, value)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, total: Tensor
    ) -> Gradients:
        return self._runs.backward(self.scale, grad, (query, key, value), out, total)


class CudaFlash(Kernel):
    """For half precision. One call takes many branches."""

    name = "flash attention for CUDA"

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        one = self.tile.branches
        assert one is not None
        sizes = (one.query_ends, one.key_ends, one.most_queries, one.most_keys, 0.0, one.window < 0)
        return sizes, {"scale": self.scale, "window_size_left": one.window, "window_size_right": 0}

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        sizes, options = self._arguments()
        output, total, *_ = _aten._flash_attention_forward(query, key, value, *sizes, False, **options)
        return output, total.T

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, total: Tensor
    ) -> Gradients:
        sizes, options = self._arguments()
        seeds = (
            query.new_empty(2, dtype=torch.uint64),
            query.new_empty(0),
        )  # Without dropout, neither is read.
        tensors = grad, query, key, value, out, total.T.contiguous()
        return _aten._flash_attention_backward(*tensors, *sizes, *seeds, **options)


class CudaEfficient(Kernel):
    """For fp32, and for heads that are too wide for `CudaFlash`. It needs a key head for each query head."""

    name = "memory-efficient attention for CUDA"
    _ALIGNMENT = 32  # Of a log-sum-exp's length.

    @staticmethod
    def _inputs(query: Tensor, *others: Tensor) -> list[Tensor]:
        repeats = query.shape[1] // others[0].shape[1]
        return _batched(query, *(one[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for one in others))

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, total, *_ = _aten._scaled_dot_product_efficient_attention(
            *self._inputs(query, key, value), None, True, 0.0, self.tile.causal, scale=self.scale
        )
        return _unbatched(output, total[:, :, : len(query)])

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, total: Tensor
    ) -> Gradients:
        grad, out, total = _batched(grad, out, total)
        total = pad(total, (0, -len(query) % self._ALIGNMENT), value=torch.inf).contiguous()
        seed, wanted = torch.empty((), dtype=torch.long), [True, True, True, False]
        inputs = grad, *self._inputs(query, key, value), None, out, total, seed, seed
        gradients = _aten._scaled_dot_product_efficient_attention_backward(
            *inputs, 0.0, wanted, self.tile.causal, scale=self.scale
        )
        of_query, *others = _unbatched(*gradients[:3])
        of_key, of_value = (one.unflatten(1, (key.shape[1], -1)).sum(2) for one in others)
        return of_query, of_key, of_value
