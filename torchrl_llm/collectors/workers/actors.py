"""Runs workers as Ray actors, which read their weights from Ray's object store."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ray
import torch
from torch import Tensor

from ...modules.buckets import Bucket, StreamedWeights
from .hosts import Link, WorkerLost
from .messages import Ready, Setup
from .worker import Worker

_GRACE_SECONDS = 5
_BEAT_SECONDS = 0.5


@dataclass(frozen=True)
class _StoredWeights:
    """A `Parcel` in Ray's object store. All actors of a node read one copy of it in shared memory."""

    references: dict[Bucket, Any]

    @contextlib.contextmanager
    def opened(self, device: torch.device) -> Iterator[StreamedWeights]:
        def read(bucket: Bucket) -> Tensor:
            return torch.tensor(ray.get(self.references[bucket]))  # A copy, since Ray's array is read-only.

        yield StreamedWeights(list(self.references), read, torch.device("cpu"))


class _Actor:
    """A `Worker` inside Ray. Its messages wait in a queue until the learner asks for them."""

    def __init__(self) -> None:
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._worker = Worker(self._outbox.put)
        self._early: dict[int, object] = {}
        self._handled, self._lock = 0, threading.Lock()

    def start(self, setup: Setup) -> None:
        self._worker.start(setup)

    def handle(self, sequence_number: int, order: object) -> None:
        """Pass orders on in the sequence they were sent in. A threaded actor may get them out of order."""
        with self._lock:
            self._early[sequence_number] = order
            while self._handled in self._early:
                self._worker.handle(self._early.pop(self._handled))
                self._handled += 1

    def receive(self) -> object:
        """The next message or, as a sign of life, None."""
        try:
            return self._outbox.get(timeout=_BEAT_SECONDS)
        except queue.Empty:
            return None

    def close(self) -> None:
        self._worker.close()


class Actors:
    """The `Host` for Ray."""

    def __init__(
        self, setup: Setup, options: Mapping[str, Any], on_close: Callable[[], None], timeout: float
    ) -> None:
        self._setup, self._on_close, self._timeout = ray.put(setup), on_close, timeout
        self._kind = ray.remote(_Actor).options(**options, max_concurrency=4)

    @property
    def address(self) -> str:
        return ray.util.get_node_ip_address()

    def launch(self, index: int) -> Link:
        _check_connected()
        return _ActorLink(self._kind.remote(), self._setup, self._timeout)

    def publish(self, weights: StreamedWeights) -> _StoredWeights:
        _check_connected()
        return _StoredWeights({one: ray.put(weights.read(one).cpu().numpy()) for one in weights.buckets})

    def discard(self, parcel: _StoredWeights) -> None:
        """Ray frees the objects with their last reference."""
        parcel.references.clear()

    def close(self) -> None:
        del self._setup
        self._on_close()


def _check_connected() -> None:
    """Raise if Ray is down, since any call to it would start a new cluster with Ray's defaults."""
    if not ray.is_initialized():
        raise RuntimeError("Ray has been shut down")


class _ActorLink:
    def __init__(self, actor: Any, setup: Any, timeout: float) -> None:
        self._timeout, self._is_ready, self.is_closed = timeout, False, False
        self._given_up: str | None = None
        self._actor, self._sequence_numbers = actor, itertools.count()
        self._unchecked = [actor.start.remote(setup)]

    def send(self, order: object) -> None:
        if ray.is_initialized():
            self._actor.handle.remote(next(self._sequence_numbers), order)

    def receive(self) -> Any:
        try:
            while self._unchecked:
                self._result(self._unchecked.pop())
            while True:
                self._check_open()
                if (message := self._result(self._actor.receive.remote())) is not None:
                    self._is_ready |= isinstance(message, Ready)
                    return message
        except ray.exceptions.RayError as error:
            raise WorkerLost(self._given_up or f"{type(error).__name__}: {error}") from None

    def abandon(self, cause: str) -> None:
        self._given_up = cause
        if ray.is_initialized():
            ray.kill(self._actor)

    def _check_open(self) -> None:
        if self.is_closed or not ray.is_initialized():
            raise WorkerLost("Ray has been shut down")

    def _result(self, reference: Any) -> Any:
        """An actor may wait long for a machine, so until it is ready only the dispatcher's limit applies."""
        silent, wait = 0.0, 2 * _BEAT_SECONDS
        while silent < self._timeout or not self._is_ready:
            self._check_open()
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                return ray.get(reference, timeout=wait)
            silent += wait
        raise WorkerLost(f"it gave no sign of life for {self._timeout:g} s (workers.timeout)")

    def close(self) -> None:
        self.is_closed = True
        if ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(self._actor.close.remote(), timeout=_GRACE_SECONDS)
            ray.kill(self._actor)
