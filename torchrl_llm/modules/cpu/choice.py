"""Decides which kernels a model runs on, on a CPU: by a short timing, or as the user says.

The choice sets the last bits of every result. So a machine is timed only once, and a run records its choice.
This is written as text, such as `native/forward:onednn`: a bare name is for all jobs, and `job:name` for one.
"""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import filelock
import torch
from torch import Tensor, nn

from ...utils.files import write_whole
from ..model.unwrapping import compute_dtype, inner_model
from .library import cache_folder, library
from .names import JOBS, PRODUCT_JOBS, ROUTES, parse_kernels
from .products import FEW_ROWS, product, product_into, route_works

Model = TypeVar("Model", bound=nn.Module)

_MARK = "_torchrl_llm_cpu_kernels"
_ROUNDS = 9
# A later route has to be this much faster than an earlier one. One that is this much slower drops out.
_WORTH_IT, _HOPELESS = 1.1, 4


class Routes(NamedTuple):
    """For a linear layer's products in one dtype."""

    decode: str
    forward: str
    input_grad: str
    weight_grad: str

    def for_rows(self, rows: int) -> str:
        return self.decode if rows <= FEW_ROWS else self.forward


class Choice(NamedTuple):
    """`is_fused` says whether our kernels compute the norms, gates, rotations, attention and log-softmax."""

    is_fused: bool
    fp32: Routes
    bf16: Routes

    def of(self, dtype: torch.dtype) -> Routes:
        return self.bf16 if dtype is torch.bfloat16 else self.fp32

    def __str__(self) -> str:
        names = "native" if self.is_fused else "torch", *self.fp32, *self.bf16
        return "/".join(f"{job}:{name}" for job, name in zip(JOBS, names, strict=True))


def use_cpu_kernels(model: Model, kernels: str = "auto") -> Model:
    """Fix the kernels with which this package runs the model on a CPU, in place of those that timed best.

    All give the same results but for rounding. Copies of the model inherit the setting, and the model's own
    `forward` and `generate` are not affected.

    Args:
        model: a causal language model from transformers, which may be wrapped by PEFT.
        kernels: `"auto"`, `"torch"` (which needs no compiler), `"onednn"` or `"native"`. Single
            jobs can follow, as in `"native/forward:onednn/layers:torch"`. A run's `run.json` has its own in
            this form.

    Returns:
        The same model.

    Example:
        >>> import copy
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_llm import compute_log_probs, use_cpu_kernels
        >>> plain = use_cpu_kernels(copy.deepcopy(model), "torch")
        >>> row = TensorDict(tokens={"prompt": torch.tensor([5, 6]), "response": torch.tensor([7, 8])})
        >>> torch.allclose(compute_log_probs(plain, row)[0], compute_log_probs(model, row)[0], atol=1e-4)
        True
    """
    for job, name in parse_kernels(kernels).items():
        # oneDNN has no bf16 products on older CPUs, which is no reason to refuse it for a model in fp32.
        is_idle = job.startswith("bf16") and compute_dtype(model) != torch.bfloat16 and job not in kernels
        if name != "auto" and not is_idle and not _is_available(job, name):
            raise ValueError(f"this machine cannot run {job}:{name}, of the CPU kernels {kernels!r}")
    setattr(inner_model(model), _MARK, kernels)
    return model


def choice_of(model: nn.Module) -> Choice | None:
    """None for a model that is not on the CPU."""
    inner = inner_model(model)
    return resolved(getattr(inner, _MARK, "auto")) if next(inner.parameters()).is_cpu else None


def restore_choice(model: nn.Module, recorded: str) -> None:
    """Go back to an earlier choice, in the jobs for which this machine has its kernels."""
    parse_kernels(recorded, "the run's cpu_kernels")
    setattr(inner_model(model), _MARK, recorded)


def stop_fusing(model: nn.Module) -> None:
    setattr(inner_model(model), _MARK, getattr(inner_model(model), _MARK, "auto") + "/layers:torch")


@functools.cache
def resolved(kernels: str) -> Choice:
    layers, *routes = (
        name if name != "auto" and _is_available(job, name) else _fastest()[job]
        for job, name in parse_kernels(kernels).items()
    )
    return Choice(layers == "native", Routes(*routes[:4]), Routes(*routes[4:]))


def _is_available(job: str, name: str) -> bool:
    if job == "layers":
        return name == "torch" or library() is not None
    return route_works(name, torch.bfloat16 if job.startswith("bf16") else torch.float32)


@functools.cache
def _fastest() -> dict[str, str]:
    path = cache_folder() / f"{'with' if library() else 'without'}-kernels-on-torch-{torch.__version__}.txt"
    with filelock.FileLock(cache_folder() / "timing.lock"):
        try:
            found = parse_kernels(path.read_text().strip())
        except (OSError, ValueError):
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                choice = Choice(library() is not None, _timed(torch.float32), _timed(torch.bfloat16))
            write_whole(path, str(choice))
            found = parse_kernels(str(choice))
    return {
        job: name if name != "auto" and _is_available(job, name) else "torch" for job, name in found.items()
    }


def _timed(dtype: torch.dtype) -> Routes:
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(1536, 1536, generator=generator, dtype=torch.float32, device="cpu")
    states, grad = (numbers[:512, :width].to(dtype).contiguous() for width in (768, 1536))
    sums = numbers[:, :768].clone(memory_format=torch.contiguous_format)
    weights = sums.to(dtype).repeat(24, 1, 1).unbind()  # As in a model, they come from memory, not the cache.
    jobs: dict[str, Callable[[str, Tensor], object]] = {
        "decode": lambda route, weight: [
            product(route, states[:8], weight[:768]),
            product(route, states[:32], weight[768:]),
        ],
        "forward": lambda route, weight: product(route, states, weight),
        "input_grad": lambda route, weight: product(route, grad, weight.T),
        "weight_grad": lambda route, _: product_into(route, grad.T, states.T, sums, adds=True),
    }
    routes = [route for route in ROUTES if route_works(route, dtype)]
    # In decoding ours wins a tie, since a tape replays it with the least Python.
    decode = _race(jobs["decode"], routes[::-1], weights)
    return Routes(decode, *(_race(jobs[job], routes, weights[:_ROUNDS]) for job in PRODUCT_JOBS[1:]))


def _race(job: Callable[[str, Tensor], object], routes: list[str], weights: tuple[Tensor, ...]) -> str:
    """The routes take turns, so that a busy moment slows them all."""
    times: dict[str, list[float]] = {route: [] for route in routes}
    for turn in range(len(weights)):
        for index, route in enumerate(times):
            began = time.perf_counter()
            job(route, weights[(turn + 5 * index) % len(weights)])
            times[route].append(time.perf_counter() - began)
        if turn:  # The first call may generate code.
            best = min(map(min, times.values()))
            times = {route: own for route, own in times.items() if min(own) < _HOPELESS * best}
    medians = {route: sorted(own[1:])[len(own[1:]) // 2] for route, own in times.items()}
    return next(route for route, seconds in medians.items() if seconds <= _WORTH_IT * min(medians.values()))
