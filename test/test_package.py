import ast
import subprocess
import sys

from helpers import ROOT
from public_surface import MODULES, public_surface

PACKAGE = ROOT / "torchrl_llm"

# What each part may import, beside itself and the package's own small helpers.
ALLOWED = {
    "data": set(),
    "modules": {"data"},
    "envs": {"data", "modules"},
    "tasks": {"data"},
    "objectives": {"data", "modules"},
    "collectors": {"data", "modules", "envs"},
    "trainers": {"data", "modules", "envs", "tasks", "objectives", "collectors"},
}

IMPORT_EVERYTHING = """
import sys, torch, transformers, torchrl.collectors, torchrl.envs, torchrl.objectives

def state():
    names = list(transformers.AttentionInterface()), list(transformers.AttentionMaskInterface())
    return names, torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype()

before, loaded = state(), set(sys.modules)
from torchrl_llm import *
assert state() == before
assert not {"vllm", "ray", "torchrl_llm.trainers"} & (set(sys.modules) - loaded)
"""


def imported_parts(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level = getattr(node, "level", 0)
            start = [*package[: len(package) + 1 - level]] if level else []
            for alias in node.names:
                name = ".".join(filter(None, [*start, getattr(node, "module", None), alias.name])).split(".")
                if name[0] == "torchrl_llm":
                    yield from set(name[1:2]) & set(ALLOWED)


def test_imports_point_one_way():
    for part, allowed in ALLOWED.items():
        used = {name for path in (PACKAGE / part).rglob("*.py") for name in imported_parts(path)}
        assert used == allowed | {part}, part
    assert not {name for path in PACKAGE.glob("_[a-z]*.py") for name in imported_parts(path)}


def test_the_public_names_are_those_listed():
    """A line may be added to the list, but none may change or go: users' programs rely on each."""
    assert public_surface() == (ROOT / "test/public_names.txt").read_text().splitlines()


def test_a_file_with_a_public_name_defines_only_public_names():
    public = {"main", *(name for module in MODULES for name in module.__all__)}
    for path in PACKAGE.rglob("*.py"):
        if not any(part.startswith("_") for part in path.relative_to(PACKAGE).parts):
            body = ast.parse(path.read_text()).body
            names = [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
            names += [node.targets[0].id for node in body if isinstance(node, ast.Assign)]
            # The config's sections are public through `Config`.
            assert not [
                name
                for name in names
                if name[0] != "_" and not name.endswith("Config") and name not in public
            ], path


def test_every_public_name_loads_and_changes_no_global_state():
    assert subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING]).returncode == 0
