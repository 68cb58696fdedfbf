"""The learner's side of a weight update: it casts the weights as workers want them, and hands them over."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...modules.model.weights import StreamedWeights, Weights, streamed
from ...utils.checks import check_choice
from ..dispatcher import Dispatcher
from ..workers.hosts import Host
from .collective import BACKENDS, Collective, check_backend


def check_transfer(transfer: str, weights_dir: object) -> None:
    check_choice("transfer", transfer, ("shared", *BACKENDS))
    check_backend(transfer)
    if transfer != "shared" and weights_dir is not None:
        raise ValueError(f"weights_dir has no effect with transfer={transfer}, which stores no weights")


class Publisher:
    """Has the host store each version or, if `transfer` names a collective library, sends it through that."""

    def __init__(self, dispatcher: Dispatcher, host: Host, transfer: str, timeout: float) -> None:
        self._dispatcher, self._pool, self._host = dispatcher, dispatcher.pool, host
        self._collective = None if transfer == "shared" else Collective(transfer, host.address, timeout)

    def publish(self, weights: Weights | None, version: int) -> None:
        """The first call waits for a worker to start. The caller must not hold `pool.changed`."""
        if weights is None or self._collective is None:
            parcel = None if weights is None else self._host.publish(self._as_wanted(weights))
            with self._pool.changed:
                self._dispatcher.publish(version, parcel)
            return
        with self._collective.offer(self._as_wanted(weights)) as offer:
            with self._pool.changed:
                self._dispatcher.publish(version, offer)
            offer.serve()

    def _as_wanted(self, weights: Weights) -> StreamedWeights:
        with self._pool.changed:
            if (dtypes := self._pool.dtypes) is None:
                dtypes = self._dispatcher.wait_for(lambda: self._pool.dtypes)
        return streamed(weights).narrowed(dtypes)

    @contextmanager
    def serving_late_workers(self, weights: Weights, version: int) -> Iterator[None]:
        """Within this context, this thread's waits serve any worker that has missed a collective's offer.

        Only while the learner waits are its weights sure to be whole, and its other ranks free to gather.
        """

        def serve() -> None:
            assert self._collective is not None
            with self._collective.offer(self._as_wanted(weights)) as offer:
                with self._pool.changed:
                    self._pool.load_behind(version, offer)
                offer.serve()

        self._pool.on_behind[threading.current_thread()] = serve
        try:
            yield
        finally:
            del self._pool.on_behind[threading.current_thread()]

    def close(self) -> None:
        """Stop the workers, and then the channels to them."""
        self._pool.close()
        if self._collective is not None:
            self._collective.close()
