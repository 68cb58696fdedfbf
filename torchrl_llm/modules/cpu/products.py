"""The routes to a matrix product on a CPU. Which is fastest depends on the CPU, and on the factors' shapes.

- `torch`: whatever `torch.mm` calls. In fp32 on x86 that is MKL, which is slow on AMD's CPUs.
- `onednn`: the other library inside torch.
- `native`: our own, which is made for the few rows of a decode step, and sums in fp32 whatever it reads.

No route keeps a repacked copy of the weights, so none can go stale when they are trained. As in a linear
layer, the second factor is given transposed.
"""

import functools
import os

import torch
from torch import Tensor

from .library import call, empty, library

FEW_ROWS = 96
"""Up to so many, as in decoding, much of a product's time goes into reading its weights."""

_HAS_MKL = torch.backends.mkl.is_available()
_CACHED_KERNELS = 64


def product(route: str, left: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ weight.T + bias`, for plain matrices of one dtype. Autocast must not ask for another."""
    rows, is_wide = left.shape[0], left.dtype is torch.float32
    if route != "native" and rows <= FEW_ROWS and weight.stride(1) == 1 and is_wide and _HAS_MKL:
        # Both libraries repack the second factor, which for few rows takes as long as the product itself.
        # In three dimensions, the copy uses all threads.
        out = _by_library(route, weight, left, None).T[None].contiguous()[0]
    elif route == "native" or (route == "torch" and is_wide):
        out = product_into(route, left, weight, empty((rows, weight.shape[0]), torch.float32))
    else:
        return _by_library(route, left, weight, bias)
    if bias is not None:
        out.add_(bias)
    return out if is_wide else out.to(left.dtype)


def product_into(route: str, left: Tensor, weight: Tensor, out: Tensor, adds: bool = False) -> Tensor:
    """Write or add the product to `out`, which is contiguous and in fp32."""
    if route == "native":
        (rows, depth), (columns, weight_depth) = left.shape, weight.shape
        if depth != weight_depth or out.shape != (rows, columns):
            raise RuntimeError(f"shapes {rows}x{depth} and {weight_depth}x{columns} cannot be multiplied")
        call("multiply", _with_a_stride_of_one(left), _with_a_stride_of_one(weight), out, adds)
        return out
    if route == "torch" and left.dtype == out.dtype:
        return torch.addmm(out, left, weight.T, beta=int(adds), out=out)
    result = _by_library(route, left, weight, None)
    return out.add_(result) if adds else out.copy_(result)


def _with_a_stride_of_one(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def _by_library(route: str, left: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if route == "onednn":
        return torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")
    return torch.nn.functional.linear(left, weight, bias)


@functools.cache
def route_works(route: str, dtype: torch.dtype) -> bool:
    """Whether this machine has the route, and its products are right in each arrangement that is used."""
    _limit_kernel_caches()  # No route is used before this check.
    if route == "torch" or (route == "native" and library() is None):
        return route == "torch"
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(2, 101, 101, generator=generator, dtype=torch.float32, device="cpu")
    states, weight = numbers.to(dtype)
    pairs = [(states[:rows], weight) for rows in (5, 33, 101)] + [(states, weight.T), (states.T, weight.T)]
    try:
        with torch.autocast("cpu", enabled=False):
            errors = [(product(route, a, b) - a.double() @ b.double().T).abs().max() for a, b in pairs]
    except (RuntimeError, AttributeError):
        return False
    # The entries are about 10 in size.
    return all(error < (0.3 if dtype == torch.bfloat16 else 1e-4) for error in errors)


def _limit_kernel_caches() -> None:
    """oneDNN, which also has torch's bf16 products, generates a kernel for each shape, and keeps 1,024.

    Nearly every pass has a new number of rows, so old kernels are of no use. But they lie between the blocks
    that a pass frees, and the heap then grows by gigabytes. Each cache reads its variable when first used.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_KERNELS))
