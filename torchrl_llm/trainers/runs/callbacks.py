"""Callbacks: a user's code that runs after each rollout, step and evaluation, and is saved with the run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torchrl.data import ReplayBuffer

from ...data.serialization import plain_copy
from ...objectives.grpo import GRPOLoss
from ...utils.functions import instance_of
from ..collecting import Collector, Rollout
from ..config.schema import Config


@dataclass(frozen=True)
class Run:
    """The parts of a run, as a callback finds them in `self.run`."""

    config: Config
    folder: Path
    loss: GRPOLoss
    optimizer: Optimizer
    collector: Collector
    buffer: ReplayBuffer


class Callback:
    """Code that the training loop calls. A subclass overrides the methods that it needs.

    What `state_dict` returns is in every checkpoint, so a resumed run does what an unbroken one would. Under
    torchrun, callbacks run on rank 0 alone, and cannot read or change the sharded weights. What they set in
    the optimiser, and in the attributes of a loss's subclass, reaches all ranks.

    Attributes:
        run: has the run's `config`, `folder`, `loss`, `optimizer`, `collector` and `buffer`.
        should_stop: set it to end the run after this step, with its last evaluation, checkpoint and model.

    Example:
        >>> from torchrl_llm.trainers import Callback
        >>> class StopWhenSolved(Callback):
        ...     def after_evaluation(self, step, metrics):
        ...         self.should_stop = metrics["eval/accuracy"] > 0.9
        >>> callback = StopWhenSolved()
        >>> callback.after_evaluation(10, {"eval/accuracy": 0.95})
        >>> callback.should_stop
        True
    """

    run: Run
    should_stop: bool = False

    def start(self) -> None:
        """Called once `run` is set, and before a checkpoint's state is loaded."""

    def after_rollout(self, step: int, rollout: Rollout) -> None:
        """Called before the update. It may change the rows of `rollout.batch`, or replace the batch."""

    def after_step(self, step: int, metrics: dict[str, float]) -> None:
        """Called after the update, before the sampler gets the weights. Metrics that it adds are logged."""

    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called with the `eval/*` metrics. A run that resumes at an evaluated step calls it again."""

    def state_dict(self) -> dict[str, Any]:
        """Numbers, text, tensors and arrays, in dicts, lists, tuples and sets."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict:
            raise NotImplementedError(f"{type(self).__name__} has a state_dict, but no load_state_dict")


_HOOKS = ("after_rollout", "after_step", "after_evaluation")


class Callbacks:
    """All callbacks of a run, called in order: those that `config.callbacks` names, and then the given ones.

    Args:
        config: the run's settings.
        callbacks: each a `Callback`, its class, or `"file.py:Class"`.

    Example:
        >>> from torchrl_llm.trainers import Callback, Callbacks, load_config
        >>> class Doubled(Callback):
        ...     def after_step(self, step, metrics):
        ...         metrics["doubled"] = 2 * metrics["reward"]
        >>> Callbacks(load_config(), [Doubled]).after_step(1, metrics := {"reward": 0.25})
        >>> metrics["doubled"]
        0.5
    """

    def __init__(self, config: Config, callbacks: Sequence[Callback | type[Callback] | str] = ()) -> None:
        if not isinstance(callbacks, list | tuple):
            raise TypeError(f"callbacks must be a list, not {callbacks!r:.60}")
        self._all = [instance_of(Callback, one, "a callback") for one in (*config.callbacks, *callbacks)]
        for callback in self._all:
            name = type(callback).__name__
            for method in (one for one in dir(callback) if one.startswith(("after_", "before_", "on_"))):
                if method not in _HOOKS and callable(getattr(callback, method)):
                    raise TypeError(
                        f"{name}.{method} would never be called: the hooks are {', '.join(_HOOKS)}"
                    )

    @property
    def should_stop(self) -> bool:
        return any(callback.should_stop for callback in self._all)

    def after_rollout(self, step: int, rollout: Rollout) -> None:
        for callback in self._all:
            callback.after_rollout(step, rollout)

    def after_step(self, step: int, metrics: dict[str, float]) -> None:
        for callback in self._all:
            callback.after_step(step, metrics)

    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        for callback in self._all:
            callback.after_evaluation(step, metrics)

    def _start(self, run: Run) -> None:
        for callback in self._all:
            callback.run = run
            callback.start()

    def _state(self) -> list[list[Any]]:
        """The class's name and the state of each callback that has a state."""
        named = [(type(callback).__name__, callback.state_dict()) for callback in self._all]
        return [[name, plain_copy(state, f"the callback {name}")] for name, state in named if state]

    def _load(self, states: Sequence[Sequence[Any]]) -> None:
        """A callback may be new to the run, but no saved state may be left without one."""
        waiting = list(self._all)
        for name, state in states:
            if (owner := next((one for one in waiting if type(one).__name__ == name), None)) is None:
                raise ValueError(f"the checkpoint has the state of a callback {name}, which this run lacks")
            waiting.remove(owner)
            owner.load_state_dict(state)
