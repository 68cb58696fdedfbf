"""The routes to a matrix product on a CPU. Which is fastest depends on the CPU, and on the factors' shapes.

- `torch`: whatever `torch.mm` calls. In fp32 on x86 that is MKL, which is slow on AMD's CPUs.
- `onednn`: the other library inside torch.
- `native`: our own, on the CPU's vectors.
- `amx`: our own, on Intel's matrix units. In fp32 it splits each factor into three bf16 parts, and loses nothing.

No route keeps a repacked copy of the weights, so none can go stale when they are trained.
"""

import functools

import torch
from torch import Tensor

from .library import call, library

FEW_ROWS = 96
"""Up to so many, as in decoding, a product takes about as long as reading its weights does."""

_KERNELS = {"native": "multiply", "amx": "multiply_on_amx"}
_HAS_MKL = torch.backends.mkl.is_available()


def product(route: str, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, for plain matrices of one dtype. Autocast must not ask for another."""
    if route in _KERNELS:
        out = product_into(
            route, left, right, left.new_empty(left.shape[0], right.shape[1], dtype=torch.float32)
        )
    elif left.shape[0] <= FEW_ROWS and right.stride(0) == 1 and left.dtype == torch.float32 and _HAS_MKL:
        # Both libraries repack the right factor, which for few rows takes as long as the product itself.
        out = (
            _by_library(route, right.T, left.T, None).T[None].contiguous()[0]
        )  # A 3-D copy uses all threads.
    else:
        return _by_library(route, left, right, bias)
    if bias is not None:
        out.add_(bias)
    return out if left.dtype is torch.float32 else out.to(left.dtype)


def product_into(route: str, left: Tensor, right: Tensor, out: Tensor, adds: bool = False) -> Tensor:
    """Write or add the product to `out`, which is contiguous and in fp32."""
    if route in _KERNELS:
        if left.shape[1] != right.shape[0] or out.shape != (left.shape[0], right.shape[1]):
            raise RuntimeError(f"shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
        call(_KERNELS[route], _with_a_stride_of_one(left), _with_a_stride_of_one(right), out, adds)
        return out
    if route == "torch" and left.dtype == out.dtype:
        return out.addmm_(left, right, beta=int(adds))
    result = _by_library(route, left, right, None)
    return out.add_(result) if adds else out.copy_(result)


def _with_a_stride_of_one(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def _by_library(route: str, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if route == "onednn":
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


@functools.cache
def route_works(route: str, dtype: torch.dtype) -> bool:
    """Whether this machine has the route, and its products are right in each arrangement that is used."""
    if route in _KERNELS and not hasattr(library(), _KERNELS[route]):
        return False
    if route == "amx" and not torch.cpu._init_amx():
        return False
    generator = torch.Generator().manual_seed(0)
    states, weight = torch.randn(2, 101, 101, generator=generator, dtype=torch.float32, device="cpu").to(
        dtype
    )
    pairs = (states[:5], weight.T), (states, weight.T), (states, weight), (states.T, weight)
    try:
        with torch.autocast("cpu", enabled=False):
            errors = [(product(route, *pair) - pair[0].double() @ pair[1].double()).std() for pair in pairs]
    except (RuntimeError, AttributeError):
        return False
    # The entries are about 10 in size.
    return route == "torch" or all(error < (0.1 if dtype == torch.bfloat16 else 2e-5) for error in errors)
