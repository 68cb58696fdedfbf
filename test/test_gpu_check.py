"""`make gpu-check`: a rehearsal of all its parts, and that it reports what goes wrong."""

import os
import subprocess
import sys

import psutil
import pytest
import torch
from helpers import ROOT

from torchrl_llm.modules.attention import kept, kernels, tree_attention

FRESH = pytest.mark.fresh_interpreters  # Quicker than a fork, for programs that import no library.


def gpu_check(folder, *words, **environment):
    command = [sys.executable, str(ROOT / "benchmarks/check_gpu.py"), "--output", str(folder), *words]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def table(folder):
    """Each row's part, check, outcome, findings and kernel."""
    lines = [line for line in (folder / "table.md").read_text().splitlines() if line.startswith("| `")]
    return [[cell.strip(" `*") for cell in line[1:-1].split("|")] for line in lines]


def rows_of(folder, part):
    return [row[1:] for row in table(folder) if row[0] == part]


@pytest.fixture
def checker(tmp_path, monkeypatch):
    """One in this process, where a test can break the package. It changes some global settings."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    from gpu_check.checker import Checker
    from gpu_check.results import Results

    (results := Results(tmp_path)).begin("models-fp32")
    with torch.backends.cudnn.flags(enabled=True):
        yield Checker("models-fp32", results, "cpu")
    tree_attention.kernel_works.cache_clear()


def test_a_rehearsal_passes_every_part(tmp_path):
    result = gpu_check(tmp_path, "--rehearse")
    assert result.returncode == 0, result.stdout + result.stderr
    rows = table(tmp_path)
    assert {row[2] for row in rows} == {"ok"} and len({row[0] for row in rows}) == 9
    assert "A rehearsal" in result.stdout and f"torch {torch.__version__}" in result.stdout
    kernel_of = {row[1]: row[4] for row in rows}
    assert (kernel_of["Sinks"], kernel_of["A soft cap"]) == (kernels.CpuFlash.name, kernels.Kernel.name)
    assert all("times as fast" in rows_of(tmp_path, part)[-1][2] for part in ("step-0.5b", "step-7b"))
    assert "ran out of memory, so" in rows_of(tmp_path, "out-of-memory")[0][2]
    page = (ROOT / "docs/gpu.md").read_text()
    assert all(f"`{row[0]}`" in page for row in rows)


@FRESH
def test_parts_that_crash_or_hang_stop_no_other_and_results_add_up(tmp_path):
    # This stands in for a part's process: Python finds it first, in the working folder.
    (fake := tmp_path / "gpu_check").mkdir()
    (fake / "__init__.py").write_text((ROOT / "benchmarks/gpu_check/__init__.py").read_text())
    (fake / "results.py").write_text((ROOT / "benchmarks/gpu_check/results.py").read_text())
    (fake / "part.py").write_text(
        """
import os, pathlib, subprocess, sys, time
from .results import Results
part, results = sys.argv[1], Results(pathlib.Path(sys.argv[2]))
results.add(part, "first", "ok")
if part == "long-rows":
    results.add(part, "second", "unfinished")
    pathlib.Path("child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    os.kill(os.getpid(), 9)
if part == "step-7b":
    time.sleep(600)
"""
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        assert gpu_check(tmp_path, "--rehearse", "long-rows", "models-fp32").returncode == 1
        assert gpu_check(tmp_path, "--rehearse", "--limit", "0.5", "step-7b").returncode == 1
        assert gpu_check(tmp_path, "--rehearse", "models-fp32").returncode == 0
    first = ["first", "ok", "", ""]
    assert rows_of(tmp_path, "long-rows") == [first, ["second", "failed", "killed by signal 9", ""]]
    assert rows_of(tmp_path, "step-7b")[-1][1:3] == ["failed", "still running after 0.5 s"]
    assert rows_of(tmp_path, "models-fp32") == [first]
    assert rows_of(tmp_path, "step-0.5b") == [["", "not run", "", ""]]
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE

    before = table(tmp_path)
    (tmp_path / "table.md").unlink()
    assert gpu_check(tmp_path, "--table").returncode == 1 and table(tmp_path) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "sees no CUDA device. --rehearse"),
        pytest.param(["steps"], "there is no part 'steps'", marks=FRESH),
        pytest.param(["--rehearse", "--wheels", "nowhere"], "nowhere has no wheels", marks=FRESH),
        pytest.param(["--table"], "--table: there is no", marks=FRESH),
    ],
)
def test_what_cannot_start_says_why_and_writes_nothing(words, message, tmp_path):
    result = gpu_check(tmp_path, *words, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 2 and message in result.stderr and not list(tmp_path.iterdir())


def test_a_kernel_that_fails_its_trial_shows_in_every_check(checker, tmp_path, monkeypatch):
    from gpu_check import attention

    def refuse(*_):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(kernels.CpuFlash, "backward", refuse)
    for name in ("One row", "A kept prefix"):
        checker.run(name, attention.compare, checker.device, attention.CASES[name].shrunk(), "fp32")
    for _, outcome, found, kernel in rows_of(tmp_path, "models-fp32")[:2]:
        assert (outcome, kernel) == ("fell back", kernels.Kernel.name) and "no kernel image" in found


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_errors_and_wrong_gradients_fail_their_checks_only(precision, checker, tmp_path, monkeypatch):
    from gpu_check import attention, exactness

    def run_out(check):
        raise torch.OutOfMemoryError("no\nroom | here")

    checker.run("memory", run_out)
    window = attention.CASES["A window"].shrunk()
    with monkeypatch.context() as patch:
        plan = tree_attention.by_window
        patch.setattr(tree_attention, "by_window", lambda tree, first, at: plan(tree, first * 0, at))
        checker.run("window", attention.compare, checker.device, window, precision)
    with monkeypatch.context() as patch:
        patch.setattr(kept._Release, "backward", lambda _, grad: (grad, None, None))
        checker.run("kept", exactness.compare, checker, exactness.CASES["Qwen2.5-0.5B"], precision == "bf16")
    checker.run("whole", attention.compare, checker.device, window, precision)
    rows = rows_of(tmp_path, "models-fp32")
    assert [row[1] for row in rows[:4]] == ["failed", "failed", "failed", "ok"]
    assert rows[0][2] == "OutOfMemoryError: no room / here"
    assert rows[1][2].startswith("output") and "sampler against scorer" in rows[2][2]
