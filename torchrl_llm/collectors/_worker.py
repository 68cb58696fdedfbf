"""Plays the groups that it is sent, each in a thread, around one sampler. A process or an actor hosts it."""

import functools
import pickle
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from ..data._packed_rows import pack_rows, unpack_rows
from ..data._rows import rows_of, stack_rows
from ..envs._judge import ScoringStopped
from ._episodes import play
from ._lanes import Lanes, PromptTooLong
from ._messages import Answer, Crashed, Done, Failed, Play, Ready, Setup, TooLong, Warned
from ._sampler import Sampler, WeightsRefused


def describe(error: BaseException) -> str:
    """The cause first, since a traceback is long."""
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error)).rstrip()}"


class Worker:
    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send

    def start(self, setup: Setup) -> None:
        warnings.showwarning = lambda message, *where, **more: self._send(Warned(str(message)))
        try:
            self._lanes, self._fail_after_turns = Lanes(pickle.loads(setup.env)), setup.fail_after_turns
            self._policy = pickle.loads(setup.make_policy)()
            self._sampler = Sampler(self._policy, self._send)
        except Exception as error:
            self._send(Crashed(describe(error), is_final=True))
            return
        self._in_thread(self._sampler.run)
        self._send(Ready())

    def handle(self, order: Any) -> None:
        if isinstance(order, Play | Answer):
            self._in_thread(functools.partial(self._serve, order))
        else:
            self._sampler.post(order)

    def close(self) -> None:
        if hasattr(self, "_sampler"):
            self._lanes.close()
            getattr(self._policy, "close", lambda: None)()

    def _in_thread(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._send(Crashed(describe(error), isinstance(error, ScoringStopped | WeightsRefused)))

        threading.Thread(target=guarded, daemon=True).start()

    def _serve(self, order: Play | Answer) -> None:
        try:
            if isinstance(order, Answer):
                rows = rows_of(self._sampler.answer(stack_rows(unpack_rows(order.rows)), order.settings))
            else:
                policy = functools.partial(
                    self._sampler.sample, seed=order.seed, attempt=order.ticket.attempt
                )
                with self._lanes.lane(order.ticket) as env:
                    rows = play(env, policy, self._fail_after_turns)
            result: object = Done(order.number, pack_rows(rows))
        except PromptTooLong:
            result = TooLong(order.number)
        except ScoringStopped:
            raise
        except Exception as error:
            result = Failed(order.number, describe(error))
        self._send(result)
