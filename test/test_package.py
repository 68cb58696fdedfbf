import ast
import subprocess
import sys

from helpers import ROOT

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


def test_imports_point_one_way():
    for part, allowed in ALLOWED.items():
        for path in (ROOT / "torchrl_llm" / part).glob("*.py"):
            imports = [
                node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            used = {node.module.split(".")[0] for node in imports if node.level == 2}
            assert used & set(ALLOWED) <= allowed, path


def test_every_public_name_loads_and_changes_no_global_state():
    assert subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING]).returncode == 0
