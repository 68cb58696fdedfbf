"""Everything that users' programs may rely on, one thing a line. Run this file to list it."""

import argparse
import inspect
import re
from dataclasses import fields, is_dataclass

import torchrl_llm
from torchrl_llm import trainers
from torchrl_llm.cli.main import _parser
from torchrl_llm.trainers import parts
from torchrl_llm.trainers.config.loading import _KEY_TYPES, recipe_names

MODULES = (torchrl_llm, trainers, parts)


def _with_arguments(name, function):
    yield name
    # Ray adds a private parameter to the methods of a class that it has made an actor of.
    parameters = inspect.signature(function).parameters.values()
    parameters = [one for one in parameters if one.name != "self" and not one.name.startswith("_")]
    for place, one in enumerate(parameters):
        position = f"{place}: " if one.kind is one.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({position}{one.replace(annotation=one.empty)})"


def _of_class(name, kind):
    if is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in fields(kind))
    # A dataclass's fields are its arguments.
    is_listed = kind in (trainers.Config, torchrl_llm.Task) or kind.__init__ is object.__init__
    yield from [name] if is_listed else _with_arguments(name, kind.__init__)
    documented = kind.__doc__.partition("Attributes:")[2].partition("\n\n")[0]
    for names in re.findall(r"^ +([\w, ]+):", documented, re.MULTILINE):
        yield from (f"{name}.{one}" for one in names.split(", "))
    for member, value in inspect.getmembers_static(kind):
        function = getattr(value, "fget", value)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("torchrl_llm")
        if is_ours and not member.startswith("_"):
            yield from _with_arguments(f"{name}.{member}", function)


def _of_commands():
    (commands,) = (one for one in _parser()._actions if isinstance(one, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for flag in command._option_string_actions if "-h" not in flag)


def public_surface():
    lines = [*_of_commands(), *(f"key {key}" for key in _KEY_TYPES)]
    lines += [f"recipe {name}" for name in recipe_names()]
    for module in MODULES:
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}".removeprefix("torchrl_llm.")
            lines += _of_class(name, value) if inspect.isclass(value) else _with_arguments(name, value)
    lines += [f"GRPOLoss.set_keys({field.name})" for field in fields(torchrl_llm.GRPOLoss.default_keys)]
    return sorted(set(lines))


if __name__ == "__main__":
    print("\n".join(public_surface()))
