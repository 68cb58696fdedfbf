"""What the adapters share: their options, their seeds, and a private state of the global generators."""

import functools
import pkgutil
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...utils.background import is_async, run_together
from ...utils.checks import check_count, suggestion
from ...utils.functions import FileFunction, Function
from ..task import Prompts

_random_lock = threading.RLock()


def take_splits(options: dict[str, Any]) -> dict[str, range]:
    """Remove the options `train_size` and `eval_size`, and return the numbers of each split's problems.

    The held-out ones come first, so that they do not depend on `train_size`.
    """
    check_count("task_options.train_size", size := options.pop("train_size", 2048))
    check_count("task_options.eval_size", held_out := options.pop("eval_size", 256))
    return {"train": range(held_out, held_out + size), "eval": range(held_out)}


def blank_prompts(column: str, numbers: Iterable[int]) -> Prompts:
    """Prompts for an environment that writes the first message itself. A column tells them apart."""
    return [{"prompt": [{"role": "user", "content": ""}], column: number} for number in numbers]


def check_options(task: str, options: Mapping[str, Any], known: Iterable[str]) -> None:
    known = sorted(known)
    for name in (name for name in options if name not in known):
        raise ValueError(
            f"task={task} has no option {name!r}{suggestion(name, known)}. It takes {', '.join(known)}"
        )


def find_function(role: str, given: Function) -> Callable[..., Any]:
    """A function or a class, from itself, from `file.py:name` or from `package.module:name`."""
    found: Any = given
    if isinstance(given, str) and ":" in given:
        found = FileFunction(given) if ".py:" in given else pkgutil.resolve_name(given)
    if not callable(found):
        raise ValueError(f"{role} must be given as file.py:name or package.module:name, not {given!r:.60}")
    return found


def result_of(function: Callable[..., Any], /, *arguments: Any) -> Any:
    """Call a user's function, sync or async, from sync code."""
    if not is_async(function):
        return function(*arguments)
    ((value, error),) = run_together([functools.partial(function, *arguments)], None)
    if error is not None:
        raise error
    return value


class OwnRandom:
    """A private state of `random` and `numpy.random`, for a library that seeds them and draws from them."""

    def __init__(self, seed: int) -> None:
        self._state: Any = random.Random(seed).getstate(), np.random.RandomState(seed % 2**32).get_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """One thread at a time is inside such a block. After it, the process has its own state back."""
        with _random_lock:
            self._swap()
            try:
                yield
            finally:
                self._swap()

    def _swap(self) -> None:
        (plain, of_numpy), self._state = self._state, (random.getstate(), np.random.get_state())
        random.setstate(plain)
        np.random.set_state(of_numpy)
