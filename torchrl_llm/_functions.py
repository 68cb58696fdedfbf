"""Loads the function that a config names as `file.py:function`."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._checks import nearest


def load_function(spec: str) -> Any:
    location, _, name = spec.rpartition(":")
    if not location.endswith(".py") or not name.isidentifier():
        raise ValueError(f"{spec!r} is not of the form file.py:function")
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"{spec}: there is no file {path}")
    module_name = "_torchrl_llm_user_" + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]
    if module_name not in sys.modules:
        module_spec = importlib.util.spec_from_file_location(module_name, path)
        assert module_spec is not None and module_spec.loader is not None
        sys.modules[module_name] = module = importlib.util.module_from_spec(module_spec)
        # As for a script, the file may import its neighbours.
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            module_spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    functions = {key: value for key, value in vars(sys.modules[module_name]).items() if callable(value)}
    if name not in functions:
        hint = f"; did you mean {nearest(name, functions)!r}?" if functions else ""
        raise ValueError(f"{path} has no function {name!r}{hint}")
    return functions[name]


class FileFunction:
    """A function that another process loads from its file, so that the file's globals need not pickle."""

    def __init__(self, spec: str) -> None:
        self._function: Callable[..., Any] = load_function(spec)
        location, _, self.__name__ = spec.rpartition(":")
        self._spec = f"{Path(location).expanduser().resolve()}:{self.__name__}"
        self.__signature__ = inspect.signature(self._function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return FileFunction, (self._spec,)
