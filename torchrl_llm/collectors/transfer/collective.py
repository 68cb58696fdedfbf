"""Sends weights straight from the learner's device to each worker's, over NCCL or, between CPUs, gloo.

The learner and each worker form a process group of two, apart from any that either has for other purposes. So
a worker that fails takes no other with it, and its replacement simply gets a new group. A worker asks for one
bucket after another through a key-value store, and the learner makes each bucket once for all who have asked.

Nothing is stored, so the learner stays in `Offer.serve` until all workers have the weights. It never waits
inside the library, where a peer that has gone could hold it for ever: each call gets a thread, and a worker
that is late is killed, and so replaced.
"""

import contextlib
import functools
import itertools
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
from torch import Tensor, distributed

from ...modules.buckets import Bucket, StreamedWeights, size_of
from ...utils.processes import setting_variables
from ..workers.hosts import Link, Processes
from .parcel import WeightsRefused

BACKENDS = ("nccl", "gloo")
_DONE = -1
_POLL_SECONDS = 0.001
# A worker may have to wait for slower ones. If the learner goes, so do the workers.
_WORKERS_PATIENCE = timedelta(days=1)
_BLOCKING = "TORCH_NCCL_BLOCKING_WAIT"
_environment = threading.Lock()


def check_backend(backend: str) -> None:
    if backend == "nccl" and not (torch.cuda.is_available() and distributed.is_nccl_available()):
        raise ValueError("transfer=nccl needs CUDA: use shared")


def _device_for(backend: str, preferred: torch.device) -> torch.device:
    if backend == "gloo":
        return torch.device("cpu")
    return preferred if preferred.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


def _gpu_id(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


@dataclass(frozen=True)
class _Channel:
    """Names the group that the learner has with one worker, and the store through which they meet."""

    backend: str
    address: str
    port: int
    number: int

    def connect(self, timeout: timedelta) -> Any:
        store = distributed.TCPStore(self.address, self.port, timeout=timeout, use_libuv=False)
        return distributed.PrefixStore(str(self.number), store)

    def join(self, rank: int, timeout: timedelta) -> Any:
        """The group has a connection of its own to the store, since a wait there blocks all other calls."""
        store, groups = self.connect(timeout), distributed
        if self.backend == "gloo" and self.address != Processes.address:
            return groups.ProcessGroupGloo(store, rank, 2, timeout)
        if self.backend == "gloo":
            options: Any = groups.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices, options._timeout = (
                [groups.ProcessGroupGloo.create_device(self.address)],
                timeout,
            )
            return groups.ProcessGroupGloo(store, rank, 2, options)
        options = groups.ProcessGroupNCCL.Options()
        options._timeout = timeout
        # With this, a failure raises in the caller as it does with gloo. By default it ends the process.
        with _environment, setting_variables({_BLOCKING: "1"}):
            return groups.ProcessGroupNCCL(store, rank, 2, options)


@functools.cache
def _workers_end(channel: _Channel) -> tuple[Any, Callable[[], Any]]:
    """The store, and the group, which is formed when the first bucket has been asked for."""
    return channel.connect(_WORKERS_PATIENCE), functools.cache(lambda: channel.join(1, _WORKERS_PATIENCE))


@dataclass(frozen=True)
class _Invitation:
    """A `Parcel` whose buckets the learner sends on request."""

    channel: _Channel
    buckets: Sequence[Bucket]
    learners_gpu: str | None

    @contextlib.contextmanager
    def opened(self, device: torch.device) -> Iterator[StreamedWeights]:
        (store, group), device = _workers_end(self.channel), _device_for(self.channel.backend, device)

        def read(bucket: Bucket) -> Tensor:
            content = torch.empty(size_of(bucket), dtype=torch.uint8, device=device)
            try:
                store.set("request", str(self.buckets.index(bucket)))
                group().broadcast(content, 0).wait()
            except RuntimeError as error:  # That would be taken for weights that don't fit.
                raise ConnectionError(f"the learner's weights did not arrive: {error}") from error
            return content

        try:
            if self.learners_gpu is not None and self.learners_gpu == _gpu_id(device):
                raise WeightsRefused("NCCL cannot join a GPU to itself: give the workers gpus of their own")
            yield StreamedWeights(self.buckets, read, device)
        finally:
            store.set("request", str(_DONE))


def _in_thread(call: Callable[[], object]) -> Future:
    """A daemon, since the call may never return."""
    future: Future = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class _Peer:
    """The learner's end of a channel."""

    def __init__(self, channel: _Channel, store: Any, link: Link, timeout: float) -> None:
        self.channel, self.link, self._timeout = channel, link, timedelta(seconds=timeout)
        self._store = distributed.PrefixStore(str(channel.number), store)
        self._group: Any = None

    def has_asked(self) -> bool:
        return self._store.check(["request"])

    def take_request(self) -> int:
        index = int(self._store.get("request"))
        self._store.delete_key("request")
        return index

    def send(self, content: Tensor) -> None:
        if content.is_cuda:  # On a shared stream, a worker that hangs would hold up the others' transfers.
            torch.cuda.set_device(content.device)
            torch.cuda.set_stream(torch.cuda.Stream(content.device))
        if self._group is None:
            self._group = self.channel.join(0, self._timeout)
        self._group.broadcast(content, 0).wait()

    def close(self) -> Future:
        group, self._group = self._group, None
        return _in_thread(lambda: None if group is None else group.abort())


class Collective:
    """The learner's side. Workers reach it at `address`, and one that takes `timeout` seconds is given up."""

    def __init__(self, backend: str, address: str, timeout: float) -> None:
        self._backend, self._address, self._timeout = backend, address, timeout
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)
        self._port = listener.getsockname()[1]
        self._store: Any = distributed.TCPStore(
            address, self._port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False
        )
        self._peers: dict[Link, _Peer] = {}
        self._numbers = itertools.count()

    def offer(self, weights: StreamedWeights) -> "Offer":
        for link in [link for link in self._peers if link.is_closed]:
            self._peers.pop(link).close()
        return Offer(weights, _device_for(self._backend, weights.device), self._peer, self._timeout)

    def _peer(self, link: Link) -> _Peer:
        if link not in self._peers:
            channel = _Channel(self._backend, self._address, self._port, next(self._numbers))
            self._peers[link] = _Peer(channel, self._store, link, self._timeout)
        return self._peers[link]

    def close(self) -> None:
        wait([peer.close() for peer in self._peers.values()], self._timeout)
        self._peers, self._store = {}, None


class Offer:
    """One version of the weights, for the workers that are invited before `serve` is called.

    Use it in a `with` block. Workers that still wait at its end may hold half an update, and are killed.
    """

    def __init__(
        self, weights: StreamedWeights, device: torch.device, peer: Callable[[Link], _Peer], timeout: float
    ) -> None:
        self._weights, self._device, self._peer, self._timeout = weights, device, peer, timeout
        self._peers: list[_Peer] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for peer in self._peers[:]:
            self._give_up(peer, "the learner was interrupted as it sent the weights")

    def invite(self, link: Link) -> _Invitation:
        """The parcel for this worker, which has to be sent it."""
        self._peers.append(peer := self._peer(link))
        return _Invitation(peer.channel, self._weights.buckets, _gpu_id(self._device))

    def serve(self) -> None:
        """Send what the workers ask for, until each has finished, has died or has been given up."""
        while self._peers:
            self._await(self._peers, _Peer.has_asked, "asked for no weights")
            requests = {peer: peer.take_request() for peer in self._peers}
            self._peers = [peer for peer in self._peers if requests[peer] != _DONE]
            for index in sorted({*requests.values()} - {_DONE}):
                self._send(index, [peer for peer in self._peers if requests[peer] == index])

    def _send(self, index: int, peers: list[_Peer]) -> None:
        content = self._weights.read(self._weights.buckets[index]).to(self._device)
        if content.is_cuda:  # The threads have other streams, which would not wait for this one.
            torch.cuda.current_stream(content.device).synchronize()
        sent = {peer: _in_thread(functools.partial(peer.send, content)) for peer in peers}
        self._await(peers, lambda peer: sent[peer].done(), "did not take the weights that it asked for")
        for peer in peers:
            if peer in self._peers and (error := sent[peer].exception()):
                self._give_up(peer, f"the weights could not be sent to it: {error}")

    def _await(self, peers: list[_Peer], is_there: Callable[[_Peer], bool], failure: str) -> None:
        waited = 0.0
        while peers := [peer for peer in peers if not is_there(peer)]:
            for peer in [peer for peer in peers if peer.link.is_closed or waited >= self._timeout]:
                self._give_up(peer, f"it {failure} for {self._timeout:g} s (workers.timeout)")
                peers.remove(peer)
            before = time.monotonic()
            time.sleep(_POLL_SECONDS)
            waited += min(time.monotonic() - before, 0.5)  # A job that was suspended loses no worker.

    def _give_up(self, peer: _Peer, cause: str) -> None:
        self._peers.remove(peer)
        if not peer.link.is_closed:
            peer.link.abandon(cause)
        peer.close()
