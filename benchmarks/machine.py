"""What the machine can do at best: the rate of its products, and the bandwidth of its memory."""

import time
from collections.abc import Callable

import torch

from torchrl_llm.modules.cpu.names import ROUTES
from torchrl_llm.modules.cpu.products import product, route_works


def _shortest(works: list[Callable[[], torch.Tensor]]) -> float:
    times = []
    for work in works * 4:
        began = time.perf_counter()
        work().flatten()[0].item()
        times.append(time.perf_counter() - began)
    return min(times)


def product_rate(device: str, dtype: torch.dtype) -> float:
    """Operations a second, in the fastest large product by any library."""
    size = 1536 if device == "cpu" else 8192
    first, second = torch.randn(2, size, size, device=device).to(dtype)
    routes = [route for route in ROUTES if device == "cpu" and route_works(route, dtype)]
    works = [lambda route=route: product(route, first, second) for route in routes]
    return 2 * size**3 / _shortest([lambda: first @ second, *works])


def memory_bandwidth() -> float:
    """Bytes a second, in the fastest of several ways to read half a gigabyte."""
    numbers, vector = torch.ones(1 << 16, 1 << 11), torch.ones(1, 1 << 11)
    works = [
        lambda route=route: product(route, vector, numbers)
        for route in ROUTES
        if route_works(route, torch.float32)
    ]
    return numbers.nbytes / _shortest([numbers.sum, lambda: numbers.sum(0), *works])
