"""Sends weights to a vLLM server from GPU to GPU, over NCCL or CUDA IPC.

The wire format changes between vLLM's releases, so this goes through vLLM's own trainer-side classes.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ....utils.background import run_together
from ...model.lazy import computed
from ...model.unwrapping import compute_dtype
from ...model.weights import lazy_checkpoint
from .client import ServerError
from .launch import free_port

_BUFFER_BYTES = 256 << 20


class _Pending:
    """A weight that is made only when it is sent. vLLM takes it for a sharded one, which it has to gather."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self.shape, self.dtype = weight, weight.shape, weight.dtype

    def full_tensor(self) -> Tensor:
        """On this process's GPU, though a worker's model, or one that stands in for shards, is not there."""
        return computed(self._weight).to("cuda" if torch.cuda.is_available() else "cpu")


class _AsCheckpoint:
    """Presents a model to vLLM's `ModuleSource` with a checkpoint's names and the engine's dtype."""

    def __init__(self, model: nn.Module, merged: bool) -> None:
        self.model, self._merged = model, merged

    def weights(self) -> dict[str, Tensor]:
        return lazy_checkpoint(self.model, compute_dtype(self.model), self._merged)

    def named_parameters(self) -> Iterator[tuple[str, _Pending]]:
        return ((name, _Pending(weight)) for name, weight in self.weights().items())


def _check_ipc(url: str, workers: int) -> None:
    if workers > 1:
        raise ValueError(
            f"transfer=ipc reaches only the sender's own GPU, but the server at {url} has {workers}: use nccl"
        )
    if distributed.is_initialized() and distributed.get_world_size() > 1:
        raise ValueError("transfer=ipc needs every rank to take part, but only rank 0 sends: use nccl")


class GpuTransfer:
    """A channel for weights to one server, which has `workers` GPU processes."""

    def __init__(
        self,
        backend: str,
        model: nn.Module,
        url: str,
        workers: int,
        address: str,
        timeout: float,
        merged: bool = False,
    ) -> None:
        if backend == "ipc":
            _check_ipc(url, workers)
        from vllm.distributed.weight_transfer import (
            HTTPVLLMWeightSyncClient,
            ModuleSource,
            WeightTransferTrainerFactory,
        )

        self._source = _AsCheckpoint(model, merged)
        # Packed, or the cast weights would all be held at once. In vLLM 0.32 a weight has to fit the buffer.
        size = max(_BUFFER_BYTES, *(weight.nbytes for weight in self._source.weights().values()))
        packing = {"rank": 0, "packed": True, "packed_buffer_size_bytes": size}
        if backend == "nccl":
            from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

            # Each buffer has a stream of its own, and a bucket that is read on one may be used on the next.
            info: Any = NCCLTrainerInitInfo(
                address, free_port(address), world_size=1 + workers, packed_num_buffers=1, **packing
            )
        else:
            from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

            info = IPCTrainerInitInfo(**packing)
        client = HTTPVLLMWeightSyncClient(url, timeout)
        self._url, self._timeout, source = url, timeout, ModuleSource(self._source)
        connect = functools.partial(
            WeightTransferTrainerFactory.trainer_init, info, client=client, source=source
        )
        self._sender = _within(timeout, url, "join the channel for weights", connect)

    def send(self, model: nn.Module) -> None:
        self._source.model = model
        if torch.cuda.is_available():
            # vLLM 0.32 reads the weights on streams of its own, which would not wait for the optimiser.
            torch.cuda.synchronize()
        _within(self._timeout, self._url, "take the weights", self._sender.send_weights)

    def close(self) -> None:
        _within(self._timeout, self._url, "leave the channel for weights", self._sender.shutdown)


def _within(timeout: float, url: str, action: str, call: Callable[[], Any]) -> Any:
    """NCCL waits without end for a peer that has gone, and ignores signals, so the call gets a thread."""
    stream = torch.cuda.current_stream() if torch.cuda.is_available() else None

    def on_the_callers_gpu() -> Any:
        if stream is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        return call()

    ((result, error),) = run_together([functools.partial(on_the_callers_gpu)], timeout)
    if isinstance(error, TimeoutError):
        raise ServerError(url, f"did not {action} within the timeout of {timeout:g} s")
    if error is not None:
        raise error
    return result
