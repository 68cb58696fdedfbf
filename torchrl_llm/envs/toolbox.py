"""A user's functions as tools: their schemas, their arguments' types, and their time limit."""

import contextlib
import functools
import inspect
import threading
import types
import warnings
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from transformers.utils import get_json_schema
from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException

from ..data.chat.literals import JSON_TYPES, as_declared, as_in_schema, is_record
from ..utils.background import is_async, raise_in_thread, run_together
from ..utils.functions import Function, named_functions, unwrapped

Outcome = tuple[Any, BaseException | None]

_TYPE_NAMES = {kind: name for name, kind in JSON_TYPES.items()}
# By id, the objects that were closed and not used since. Many envs may share one.
_closed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Toolbox:
    """Named functions that a model may call. `Tools` documents the arguments."""

    def __init__(self, tools: Function | Sequence[Function] | Mapping[str, Function]) -> None:
        self.functions = named_functions(tools, "tool")
        self.schemas = [
            _without(_schema(name, one), _fixed_arguments(one)) for name, one in self.functions.items()
        ]
        self._warned: set[str] = set()

    def bind(self, name: str, arguments: Mapping[str, Any]) -> functools.partial:
        """The call, with each argument in its declared type. Raises a TypeError if they do not fit."""
        signature = _signature(_as_called(self.functions[name]))
        fixed = _fixed_arguments(self.functions[name])
        for key in sorted(fixed.keys() & arguments.keys()):
            raise TypeError(f"got an unexpected keyword argument {key!r}")
        signature.bind(**fixed, **arguments)
        others = [one.annotation for one in signature.parameters.values() if one.kind is one.VAR_KEYWORD]
        declared = {key: one.annotation for key, one in signature.parameters.items()}
        if (own := _own_schema(self.functions[name])) is not None:
            arguments, declared = as_in_schema(arguments, own["parameters"]), _types_in(own)
        typed = {}
        for key, value in arguments.items():
            annotation = declared.get(key, others[0] if others else Any)
            try:
                typed[key] = as_declared(value, annotation)
            except Exception:  # A record's own checks may raise anything.
                wanted = inspect.formatannotation(annotation)
                raise TypeError(f"{key} must be of the type {wanted}, not {value!r:.60}") from None
        return functools.partial(self.functions[name], **typed)

    def run(self, calls: Sequence[tuple[str, functools.partial]], timeout: float) -> list[Outcome]:
        """Each named call's value or error."""
        for name, _ in calls:
            _closed.pop(id(_owner(self.functions[name])), None)
        threads = [None if is_async(call.func) else _Interruptible(call) for _, call in calls]
        started = [
            functools.partial(one) if one else call for one, (_, call) in zip(threads, calls, strict=True)
        ]
        outcomes = []
        try:
            for thread, outcome in zip(threads, run_together(started, timeout), strict=True):
                if thread is not None:
                    thread.interrupt()
                outcomes.append(outcome)
        finally:
            for thread in filter(None, threads):  # Some are still running if this was interrupted.
                thread.interrupt()
        return outcomes

    def settle(self, names: Sequence[str], outcomes: Sequence[Outcome], timeout: float) -> list[Outcome]:
        """Await what a plain decorator over an async tool returns. Warn once of a tool's timeout or exit."""
        pending = [functools.partial(_awaited, value) for value, _ in outcomes if inspect.isawaitable(value)]
        awaited = iter(list(run_together(pending, timeout)))
        settled = [next(awaited) if inspect.isawaitable(one[0]) else one for one in outcomes]
        for name, (_, error) in zip(names, settled, strict=True):
            if isinstance(error, TimeoutError | SystemExit) and name not in self._warned:
                self._warned.add(name)
                warnings.warn(f"the tool {name} failed, and the model sees an error: {error!r}", stacklevel=2)
        return settled

    def close(self, timeout: float) -> None:
        """Call `close()` on each object that is a tool, or whose method is one."""
        owners = {}
        for name, function in self.functions.items():
            owner = _owner(function)
            can_close = callable(getattr(owner, "close", None))
            if can_close and not isinstance(owner, type | types.ModuleType) and id(owner) not in _closed:
                owners[id(owner)] = name, functools.partial(owner.close)
                with contextlib.suppress(TypeError):  # It takes no weak reference.
                    _closed[id(owner)] = owner
        calls = [call for _, call in owners.values()]
        for (name, _), (_, error) in zip(owners.values(), run_together(calls, timeout), strict=True):
            if error is not None:
                warnings.warn(f"closing the tool {name} failed: {error!r}", stacklevel=2)


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value


def _fixed_arguments(function: Callable[..., Any]) -> dict[str, Any]:
    """Those that a `functools.partial` has set. The model is not told of them, and cannot change them."""
    inner = inspect.unwrap(function, stop=lambda one: isinstance(one, functools.partial))
    return inner.keywords if isinstance(inner, functools.partial) else {}


def _without(schema: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A copy of a tool's schema that lacks these parameters."""
    if not names:
        return schema
    parameters = dict(schema["function"]["parameters"])
    parameters["properties"] = {k: v for k, v in parameters.get("properties", {}).items() if k not in names}
    parameters["required"] = [name for name in parameters.get("required", []) if name not in names]
    return schema | {"function": schema["function"] | {"parameters": parameters}}


def needs_object(function: Callable[..., Any]) -> bool:
    """Whether a tool is a method that was taken from its class, and so is called on an episode's object."""
    return inspect.isfunction(unwrapped(function)) and list(_signature(function).parameters)[:1] == ["self"]


def _as_called(function: Callable[..., Any]) -> Callable[..., Any]:
    """The tool without any `self`, for its signature."""
    return types.MethodType(unwrapped(function), object()) if needs_object(function) else function


def _own_schema(function: Callable[..., Any]) -> Mapping[str, Any] | None:
    return getattr(unwrapped(function), "tool_schema", None)


def _types_in(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema["parameters"].get("properties", {}).items()
    names = {key: str(one.get("type")) for key, one in properties if isinstance(one, dict)}
    return {key: JSON_TYPES.get(name, Any) for key, name in names.items()}


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    if (own := _own_schema(function)) is not None:
        return {"type": "function", "function": {"name": name, **own}}
    described = _described(function)
    if needs_object(function):
        described = types.MethodType(described, object())
    return _hinted_schema(name, described)


def _owner(function: Callable[..., Any]) -> Any:
    inner = inspect.unwrap(getattr(function, "func", function))
    return getattr(inner, "__self__", inner)


class _Interruptible:
    """A call whose thread can be interrupted, so that a late one in a busy loop does not slow the run."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call, self._lock = call, threading.Lock()
        self._thread: int | None = None

    def __call__(self) -> Any:
        self._thread = threading.get_ident()
        try:
            return self._call()
        finally:
            with self._lock:
                self._thread = None

    def interrupt(self) -> None:
        """If the call is still running, raise SystemExit in it, at its next line of Python."""
        with self._lock:
            if self._thread is not None:
                raise_in_thread(self._thread, SystemExit)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except NameError:  # A hint names what is imported for type checkers only.
        return inspect.signature(function)


def _described(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function that has the hints and the docstring: for an object, that may be its `__call__`."""
    function = inspect.unwrap(function)
    is_object = not (inspect.isroutine(function) or isinstance(function, type | functools.partial))
    return function.__call__ if is_object and type(function).__call__.__doc__ else function


def _hinted_schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """A function's JSON schema, in the form that chat templates take as `tools`."""
    try:
        schema = get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, TypeError, AttributeError, NameError):
        # transformers asks for a type and a description of every argument. A plain function may have neither.
        schema = {"type": "function", "function": _plain_schema(function)}
    schema["function"] = {"name": name} | {
        k: v for k, v in schema["function"].items() if k not in ("name", "return")
    }
    return schema


def _plain_schema(function: Callable[..., Any]) -> dict[str, Any]:
    signature = _signature(function)
    parameters = [p for p in signature.parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    kinds = {p.name: _TYPE_NAMES.get(getattr(p.annotation, "__origin__", p.annotation)) for p in parameters}
    kinds |= {parameter.name: "object" for parameter in parameters if is_record(parameter.annotation)}
    return {
        "description": inspect.getdoc(getattr(function, "func", function)) or "",
        "parameters": {
            "type": "object",
            "properties": {name: {"type": kind} if kind else {} for name, kind in kinds.items()},
            "required": [parameter.name for parameter in parameters if parameter.default is parameter.empty],
        },
    }
