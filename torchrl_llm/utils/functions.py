"""Loads what a user names as `file.py:name`: a function, a class, a task or any other object.

A file runs once in a process, however many of its names are asked for.
"""

import ast
import asyncio
import functools
import hashlib
import importlib.util
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from .checks import nearest
from .processes import scratch_folder

Function = Callable[..., Any] | str
T = TypeVar("T")

_STUB = """import pathlib, sys
from torchrl_llm.utils.functions import _load_file
del sys.modules[__name__]
sys.modules[__name__] = _load_file(pathlib.Path({path!a}))
"""


def is_failure(error: BaseException) -> bool:
    """Whether an error means that a user's function failed. `sys.exit` does, but Ctrl-C and SIGTERM don't."""
    if isinstance(error, SystemExit):
        return error.code != 128 + signal.SIGTERM  # The trainer raises that one when it is told to stop.
    return isinstance(error, Exception | asyncio.CancelledError)


def describe_error(error: BaseException) -> str:
    """What a function did, to follow its name in a message."""
    if isinstance(error, SystemExit):
        return f"called exit({error.code!r})"
    return f"raised {type(error).__name__}: {error}"


def _locate(spec: str) -> tuple[Path, str]:
    location, _, name = spec.rpartition(":")
    if not location.endswith(".py") or not name.isidentifier():
        raise ValueError(f"{spec!r} is not of the form file.py:function")
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"{spec}: there is no file {path}")
    return path, name


def _module_name(path: Path) -> str:
    return "_torchrl_llm_user_" + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]


@functools.cache
def _stub_folder(process: int) -> Path:
    folder, _ = scratch_folder(_stub_folder, None)
    sys.path.append(str(folder))
    return folder


def _let_children_import(module_name: str, path: Path) -> None:
    """A process that the file spawns looks its functions up by their module's name, on this `sys.path`."""
    if importlib.util.find_spec(module_name) is None:
        (_stub_folder(os.getpid()) / f"{module_name}.py").write_text(_STUB.format(path=str(path)))


def _load_file(path: Path) -> ModuleType:
    module_name = _module_name(path)
    if module_name not in sys.modules:
        _let_children_import(module_name, path)
        module_spec = importlib.util.spec_from_file_location(module_name, path)
        assert module_spec is not None and module_spec.loader is not None
        sys.modules[module_name] = module = importlib.util.module_from_spec(module_spec)
        # As for a script, the file may import its neighbours.
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            module_spec.loader.exec_module(module)
        except BaseException as error:
            del sys.modules[module_name]
            if isinstance(error, SystemExit) and is_failure(error):
                raise RuntimeError(f"{path} {describe_error(error)} as it was loaded") from error
            frames = traceback.extract_tb(error.__traceback__)
            if lines := [frame.lineno for frame in frames if frame.filename == str(path)]:
                error.add_note(f"while loading {path}, line {lines[-1]}")
            raise
    return sys.modules[module_name]


def load_object(spec: str) -> Any:
    path, name = _locate(spec)
    names = {key: value for key, value in vars(_load_file(path)).items() if not key.startswith("__")}
    if name not in names:
        hint = f"; did you mean {found!r}?" if (found := nearest(name, names)) else ""
        raise ValueError(f"{path} has no function or other object {name!r}{hint}")
    return names[name]


def load_function(spec: str) -> Any:
    if not callable(function := load_object(spec)):
        raise ValueError(f"{spec} is not a function or a class, but {function!r:.60}")
    return function


def instance_of(kind: type[T], given: Any, role: str) -> T:
    """From an object, from its class or another function that makes it, or from their `file.py:name`."""
    found = load_object(given) if isinstance(given, str) else given
    made = found() if callable(found) and not isinstance(found, kind) else found
    if not isinstance(made, kind):
        source = f"{given} is" if isinstance(given, str) else "it is"
        raise TypeError(f"{role} must be a {kind.__name__}, but {source} {made!r:.60}")
    return made


class FileFunction:
    """A function that another process loads from its file, so that the file's globals need not pickle.

    Args:
        route: the attributes or keys that lead from the named object to the function, if it is not that
            itself.
    """

    def __init__(self, spec: str, *route: str) -> None:
        self._path, self._name = _locate(spec)
        self.__name__ = route[-1] if route else self._name
        self._source = (f"{self._path}:{self._name}", *route)
        if not isinstance(self, LazyFileFunction):
            _ = self.__wrapped__

    @functools.cached_property
    def __wrapped__(self) -> Callable[..., Any]:
        spec, *route = self._source
        found = load_object(spec) if route else load_function(spec)
        for step in route:
            found = found[step] if isinstance(found, Mapping) else getattr(found, step)
        return found

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return type(self), self._source

    def fingerprint(self) -> tuple[str, ...]:
        """Equal for the same function of the same file, until the file is changed."""
        return _module_name(self._path), *self._source


class LazyFileFunction(FileFunction):
    """A `FileFunction` whose file runs only when the function is called or inspected, also after pickling."""

    @property
    def is_loaded(self) -> bool:
        """Whether the file has run in this process, for this or for another of its names."""
        return _module_name(self._path) in sys.modules

    @property
    def is_declared_async(self) -> bool:
        """Whether the file has an `async def` of this name. That is read without running it."""
        statements = ast.parse(self._path.read_bytes(), self._path).body
        return any(isinstance(one, ast.AsyncFunctionDef) and one.name == self._name for one in statements)


def unwrapped(function: Any) -> Any:
    """What a `FileFunction` or a `partial` calls in the end."""
    while isinstance(function, FileFunction | functools.partial):
        function = function.__wrapped__ if isinstance(function, FileFunction) else function.func
    return function


def gives_verdict(factory: Function) -> bool:
    """Whether an interaction's class has a method `verdict`."""
    found = unwrapped(FileFunction(factory) if isinstance(factory, str) else factory)
    return callable(getattr(found, "verdict", None))


def named_functions(
    given: Function | Sequence[Function] | Mapping[str, Function], kind: str, *, lazy: bool = False
) -> dict[str, Callable[..., Any]]:
    """From one function, a list of them, or a dict by name. With `lazy`, no file is run yet."""
    pairs: list[tuple[str | None, Any]]
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [(None, one) for one in (given if isinstance(given, list | tuple) else [given])]
    functions: dict[str, Callable[..., Any]] = {}
    for name, function in pairs:
        if isinstance(function, str):
            function = (LazyFileFunction if lazy else FileFunction)(function)
        if not callable(function):
            raise TypeError(f"a {kind} must be a function, not {function!r:.60}")
        inner = getattr(function, "func", function)
        name = name or getattr(inner, "__name__", type(inner).__name__).strip("<>")
        if name in functions:
            raise ValueError(f"two {kind} functions are named {name!r}: give them in a dict, by other names")
        functions[name] = function
    if not functions:
        raise ValueError(f"at least one {kind} function is needed")
    return functions
