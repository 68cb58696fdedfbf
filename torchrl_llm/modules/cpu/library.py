"""Compiles the kernels in `native/` for this CPU, once, and calls them.

They include no header of torch's, so that takes seconds, and a new release of torch needs no new build.
Without a C++ compiler there is no library, and everything runs on torch's own operations.
"""

import ctypes
import functools
import hashlib
import logging
import math
import os
import shlex
import struct
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from torch import Tensor, nn

logger = logging.getLogger("torchrl_llm")

_SOURCES = Path(__file__).with_name("native")
_FLAGS = [
    "-std=c++17",
    "-O2",
    "-march=native",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",
]
_FLAGS += ["-fvisibility=hidden", "-shared", "-fPIC"]
# `Tensor` of vectors.h, by the number of dimensions.
_DESCRIBE = [
    struct.Struct(f"2q{count}q{32 - 8 * count}x{count}q{32 - 8 * count}x").pack for count in range(5)
]
_DTYPES, _TYPES = (torch.float32, torch.bfloat16), (Tensor, nn.Parameter)
_LARGE, _LINE, _CPU = 1 << 16, 64, torch.device("cpu")

on_call: ContextVar[Callable[[Callable[[], object], list[Tensor]], None] | None] = ContextVar(
    "on_call", default=None
)
"""Is given each kernel call as a function that repeats it, and the tensors whose memory that uses."""


def is_plain(tensor: Any) -> bool:
    """Whether this is an ordinary tensor on the CPU, in fp32 or bf16: not quantised, sharded or empty."""
    is_dense = type(tensor) in _TYPES and tensor.is_cpu and tensor.layout is torch.strided
    return is_dense and tensor.dtype in _DTYPES and tensor.numel() > 0 and not tensor.is_neg()


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty`, with large tensors in NumPy's memory.

    glibc cannot put one of torch's aligned blocks into the hole that another of its size has left, so a pass
    would take twice the memory. NumPy also asks for huge pages, which are much quicker to touch.
    """
    count = math.prod(shape)
    if count < _LARGE:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    memory = np.empty(count * dtype.itemsize + _LINE, np.uint8)
    start = -memory.__array_interface__["data"][0] % _LINE
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=start).view(shape).detach()


def as_rows(tensor: Tensor) -> Tensor:
    """`[..., width]` as `[rows, width]`, with each row's entries side by side."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.clone(memory_format=torch.contiguous_format)


def call(name: str, *arguments: Tensor | int | float) -> None:
    """Run a kernel. Nothing is checked: the shapes, and the type of each number, must be what it expects."""
    given: list[Any] = []
    for one in arguments:
        if isinstance(one, int):
            given.append(one)
        elif isinstance(one, float):
            given.append(ctypes.c_float(one))
        else:
            shape = one.shape
            given.append(
                _DESCRIBE[len(shape)](one.data_ptr(), one.dtype is _DTYPES[1], *shape, *one.stride())
            )
    kernel = getattr(library(), name)
    kernel(*given)
    if (record := on_call.get()) is not None:
        record(functools.partial(kernel, *given), [one for one in arguments if isinstance(one, Tensor)])


@functools.cache
def cache_folder() -> Path:
    """This kind of machine's own, since the nodes of a cluster may share a home folder."""
    cpu = sorted(item for item in torch.cpu.get_capabilities().items() if not item[0].startswith("num_"))
    digest = hashlib.sha256(repr([cpu, _FLAGS, os.environ.get("CXX")]).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = cache / "torchrl_llm" / digest.hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logger.warning(
            "each process chooses its CPU kernels anew, until XDG_CACHE_HOME is writable: %s", error
        )
        return Path(_scratch().name)
    return folder


_scratch = functools.cache(tempfile.TemporaryDirectory)


@functools.cache
def library() -> ctypes.CDLL | None:
    """None if it cannot be built. A warning then says why."""
    try:
        with filelock.FileLock(cache_folder() / "kernels.lock"):
            # Loading a damaged file would end the process, so each is named after its content.
            whole = (path for path in cache_folder().glob("*.so") if path.stem == _digest_of(path))
            path = next(whole, None) or _compiled()
        kernels, of_torch = ctypes.CDLL(str(path)), ctypes.CDLL(torch._C.__file__)
        kernels.use_threads(of_torch.torch_parallel_for, of_torch.torch_get_num_threads)
        return kernels
    except (OSError, AttributeError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip()[:300]
        logger.warning("training on a CPU is faster with a C++ compiler, as `c++` or CXX: %s", reason)
        return None


def _digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _compiled() -> Path:
    compiler, unfinished = shlex.split(os.environ.get("CXX") or "c++"), cache_folder() / "kernels.unfinished"
    command = [*compiler, *_FLAGS, str(_SOURCES / "kernels.cpp"), "-o", str(unfinished)]
    subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    return unfinished.replace(unfinished.with_name(f"{_digest_of(unfinished)}.so"))
