"""Replays decode steps on a CPU without the model's Python, which takes as long as its products do.

A tape lists the kernel calls and torch operations of one step, with the memory that each used. It is to a CPU
what a graph is to CUDA. Attention alone is not on it: each replay calls that of its own step. So a tape
serves any batch of about its number of rows, wherever their keys are.

A step that reads a tensor's value into Python could take another course next time, and gets no tape.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..attention.interface import Layout, Mask, Scores
from .library import on_call
from .matching import eager_modules

ROWS_TOGETHER = 4
"""A tape's rows are a multiple of this. The products take no longer for the extra ones."""

# Recording a step takes about as long as two replays save, so a batch has to last that long first.
_STEPS_UNTIL_RECORDING = 2
_MOST_TAPES = 2
_aten, _tags = torch.ops.aten, torch.Tag
_WITHOUT_VALUES = (_aten.empty, _aten.new_empty, _aten.empty_like, _aten.promote_types, _aten.result_type)
_NOT_REPEATABLE = {_tags.dynamic_output_shape, _tags.inplace_view, _tags.nondeterministic_seeded}


class Step(Layout, Protocol):
    """One token for each row."""

    tokens: Tensor
    positions: Tensor


Decode = Callable[[Step], Tensor]


def is_watched(model: nn.Module) -> bool:
    """Whether a pass runs code of the user's that a replay would leave out, or compiled code."""
    modules, for_all = list(model.modules()), nn.modules.module
    return (
        bool(for_all._global_forward_hooks or for_all._global_forward_pre_hooks)
        or any(one._forward_hooks or one._forward_pre_hooks or "forward" in vars(one) for one in modules)
        or len(list(eager_modules(model))) < len(modules)
    )


def settings_of(model: nn.Module) -> list[Any]:
    """What a recorded step takes for granted: the modules' attributes, such as hooks and the active adapter.

    Of a tensor, only its place in memory counts.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, dict):
            return [*value, *map(plain, value.values())] if value else None
        if isinstance(value, list | tuple | set):
            return list(map(plain, value))
        return (
            value.data_ptr()
            if type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
            else id(value)
        )

    return [list(map(plain, vars(module).values())) for module in model.modules()]


class Tapes:
    """Runs each step, or replays the tape for its number of rows.

    Args:
        is_trial: record the first step already, watch it more closely, and raise if it cannot be replayed.
    """

    def __init__(self, is_trial: bool = False) -> None:
        self._is_trial, self._has_failed = is_trial, False
        self._tapes: dict[int, _Tape] = {}
        self._size = self._steps = 0

    def run(self, decode: Decode, step: Step) -> Tensor:
        """The logits of the step's rows, and maybe of more. The next step may overwrite them."""
        size = -(-len(step.tokens) // ROWS_TOGETHER) * ROWS_TOGETHER
        self._size, self._steps = size, 1 + self._steps * (size == self._size)
        if size in self._tapes:
            return self._tapes[size].replay(step)
        if self._has_failed or (self._steps <= _STEPS_UNTIL_RECORDING and not self._is_trial):
            return decode(step)
        self._tapes = dict(list(self._tapes.items())[1 - _MOST_TAPES :])
        tape = _Tape(decode, step, size, self._is_trial)
        if tape.obstacle is None:
            self._tapes[size] = tape
        elif self._is_trial:
            raise NotImplementedError(f"a step calls {tape.obstacle}")
        self._has_failed = tape.obstacle is not None
        return tape.logits

    def clear(self) -> None:
        """Call this when a tensor that steps use has been replaced."""
        # The next step is not recorded, since it may make such a tensor anew, which each replay would repeat.
        self._tapes, self._steps = {}, 0


class _Tape:
    """Making it runs the step, with extra rows whose results are not used.

    Attributes:
        obstacle: an operation that keeps it from being replayed.
    """

    def __init__(self, decode: Decode, step: Step, size: int, is_trial: bool) -> None:
        self._step = _PaddedStep(size)
        self._step.follow(step)
        recorder = _Recorder(self._step)
        token = on_call.set(recorder.note_kernel)
        try:
            with recorder, _ListWatcher(recorder) if is_trial else nullcontext():
                self.logits = decode(recorder)
        finally:
            on_call.reset(token)
        self._actions, self._memory, self.obstacle = recorder.actions, recorder.memory, recorder.obstacle

    def replay(self, step: Step) -> Tensor:
        self._step.follow(step)
        with torch.autocast("cpu", enabled=False):  # Its casts are on the tape.
            for action in self._actions:
                action()
        return self.logits


class _PaddedStep:
    """Holds each step's inputs in the same memory, and hands attention on to it."""

    def __init__(self, size: int) -> None:
        self.tokens, self.positions = torch.zeros(2, size, dtype=torch.long, device="cpu")

    def follow(self, step: Step) -> None:
        self._step, self._rows = step, len(step.tokens)
        self.tokens[: self._rows], self.positions[: self._rows] = step.tokens, step.positions
        self._masks: dict[object, Mask] = {}

    def attend(self, states: tuple[Tensor, ...], rule: Any, scores: Scores, out: Tensor) -> None:
        if rule not in self._masks:  # A mask keeps what it has worked out for its step's positions.
            self._masks[rule] = Mask(self._step, rule)
        if self._rows < out.shape[0]:
            states, out = tuple(one[: self._rows] for one in states), out[: self._rows]
        query, key, value = states
        out.copy_(self._step.attend(query, key, value, self._masks[rule], scores))


class _Recorder(TorchDispatchMode):
    """To the model it is the `Step`. It notes all that the model does, as actions that repeat it in place."""

    def __init__(self, step: _PaddedStep) -> None:
        super().__init__()
        self._step, self.tokens, self.positions = step, step.tokens, step.positions
        self.actions: list[Callable[[], object]] = []
        self.memory: list[torch.UntypedStorage] = []
        self.obstacle: object = None
        self.is_paused = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scores: Scores) -> Tensor:
        self.is_paused = True
        out = query.new_zeros(*query.shape[:2], value.shape[2])
        self.actions.append(functools.partial(self._step.attend, (query, key, value), mask.rule, scores, out))
        self.actions[-1]()
        self.is_paused = False
        return out

    def note_kernel(self, again: Callable[[], object], tensors: list[Tensor]) -> None:
        if not self.is_paused:
            self.actions.append(again)
            self.memory += [one.untyped_storage() for one in tensors]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs := kwargs or {}))
        if self.is_paused or operator.is_view or operator.overloadpacket in _WITHOUT_VALUES:
            return result
        results, tags = tree_leaves(result), set(operator.tags)
        if operator is _aten.index.Tensor and all(one is None or one.itemsize > 1 for one in args[1]):
            tags.clear()  # Only an index of booleans gives a shape that depends on values.
        if tags & _NOT_REPEATABLE or any(type(one) not in (Tensor, type(None)) for one in results):
            self.obstacle = operator
        again = functools.partial(operator, *args, **kwargs)
        self.actions.append(
            again if operator._schema.is_mutable else functools.partial(_into, again, results)
        )
        return result


def _into(again: Callable[[], Any], results: list[Tensor | None]) -> None:
    new = again()
    for old, own in zip(results, new if isinstance(new, tuple | list) else [new], strict=True):
        if old is not None:
            old.copy_(own)


class _ListWatcher(TorchFunctionMode):
    """Sees the ways into Python that are not operations. It doubles the time of recording."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and not self._recorder.is_paused:
            self._recorder.obstacle = function.__name__
        return function(*args, **(kwargs or {}))
