"""Makes torch report the simulated device: in C++ through presence.cpp, and in `torch.cuda`."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._dynamo  # It lists the functions of torch.cuda as it loads, and must see the real ones.

from .device import DEVICE, Device
from .graphs import Graph, Stream

_SOURCE = Path(__file__).with_name("presence.cpp")


@functools.cache
def install() -> Device:
    """Add the device for the rest of the process. Call this before any backward pass, in the main thread."""
    if torch.backends.cuda.is_built():
        raise RuntimeError("the simulated device needs a build of torch without CUDA")
    ctypes.CDLL(str(_library())).announce_device()
    for name, function in _cuda_functions().items():
        setattr(torch.cuda, name, function)
    sys.modules.setdefault("bitsandbytes", None)  # It would look for CUDA's libraries.
    # A parameter changes its class as it moves, and must stay the same object for tied weights to stay tied.
    torch.__future__.set_swap_module_params_on_conversion(True)
    # Otherwise `torch.tensor(..., device="cuda")` moves its result where no dispatch mode sees it.
    torch._C._set_only_lift_cpu_tensors(True)
    return DEVICE.__enter__()


def _library() -> Path:
    """Compiled once for each release of torch."""
    torch_folder = Path(torch.__file__).parent
    digest = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = _SOURCE.parents[2] / "build" / f"simulated-cuda-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        compile_ = ["g++", "-std=c++20", "-fPIC", "-shared", "-I", torch_folder / "include", _SOURCE]
        link = ["-L", torch_folder / "lib", "-ltorch_cpu", "-lc10", "-o", unfinished]
        subprocess.run([*compile_, *link], check=True)
        unfinished.replace(library)
    return library


def _cuda_functions():
    def properties(device=None):
        sizes = {"total_memory": DEVICE.capacity, "multi_processor_count": 132}
        sizes |= {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}  # Those of an H100.
        return SimpleNamespace(name="simulated GPU", major=9, minor=0, **sizes)

    def returning(value):
        return lambda *arguments, **options: value

    nothing_to_do = "_lazy_init set_device synchronize empty_cache manual_seed manual_seed_all set_rng_state"
    return {
        **dict.fromkeys(nothing_to_do.split(), returning(None)),
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], returning(True)),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], returning(0)),
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda device=None: DEVICE.live),
        "device_count": returning(1),
        **dict.fromkeys(["Stream", "current_stream"], Stream),
        "stream": contextlib.nullcontext,
        "CUDAGraph": Graph,
        "is_current_stream_capturing": lambda: DEVICE.capturing is not None,
        "get_sync_debug_mode": lambda: DEVICE.sync_debug_mode,
        "set_sync_debug_mode": functools.partial(setattr, DEVICE, "sync_debug_mode"),
        "get_rng_state": returning(torch.zeros(16, dtype=torch.uint8)),  # It draws from the CPU's generator.
        "get_device_properties": properties,
        "max_memory_allocated": lambda device=None: DEVICE.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(DEVICE, "peak", DEVICE.live),
        "mem_get_info": lambda device=None: (DEVICE.capacity - DEVICE.live, DEVICE.capacity),
    }
