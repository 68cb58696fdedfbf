"""How kernels are chosen, kept for the machine and for a run, and done without."""

import json
import platform
from pathlib import Path

import pytest
import torch
from helpers import assert_sampler_is_exact, assert_scorer_is_exact, row, stack
from modules.attention.test_tree_attention import random_tree
from modules.cpu.test_fused_attention import check_log_softmax, check_pages, check_tree
from modules.cpu.test_fused_layers import check_layers
from modules.cpu.test_products import check_product

from torchrl_llm import TransformersPolicy, use_cpu_kernels, use_mixed_precision
from torchrl_llm.cli import main
from torchrl_llm.modules.cpu import attention, choice, library, products
from torchrl_llm.modules.cpu.names import parse_kernels

CACHED = (
    library.cache_folder,
    library.library,
    products.route_works,
    choice.resolved,
    choice._fastest,
    attention._works,
)


def start_afresh():
    for function in CACHED:
        function.cache_clear()


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(choice, "_timed", lambda dtype: choice.Routes(*["torch"] * 4))
    start_afresh()
    yield
    start_afresh()


def test_a_name_is_for_all_jobs_and_later_parts_change_single_ones(model):
    found = choice.choice_of(use_cpu_kernels(model, "native/forward:torch/layers:torch"))
    assert found == (False, ("native", "torch", "native", "native"), ("native",) * 4)
    assert choice.resolved(str(found)) == found
    assert parse_kernels("onednn")["layers"] == "auto"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mkl", "choices there are auto, torch, onednn"),
        ("", "choices"),
        ("layers:onednn", "auto, torch, native"),
        ("head:torch", "the jobs are"),
    ],
)
def test_a_wrong_name_is_refused_with_the_right_ones(model, text, message):
    with pytest.raises(ValueError, match=message):
        use_cpu_kernels(model, text)


def test_a_route_without_bf16_is_refused_only_for_bf16(model, monkeypatch):
    monkeypatch.setattr(choice, "route_works", lambda route, dtype: dtype == torch.float32)
    assert use_cpu_kernels(model, "onednn") is model
    with pytest.raises(ValueError, match="cannot run bf16_forward:onednn"):
        use_cpu_kernels(model, "bf16_forward:onednn")
    with pytest.raises(ValueError, match="cannot run bf16_decode:onednn"):
        use_cpu_kernels(use_mixed_precision(model), "onednn")


def test_the_race_goes_to_the_faster_route_and_drops_a_hopeless_one(monkeypatch):
    clock, calls = [0.0], []
    monkeypatch.setattr(choice.time, "perf_counter", lambda: clock[0])

    def race(**seconds):
        def job(route, weight):
            clock[0] += seconds[route]
            calls.append(route)

        return choice._race(job, list(seconds), (None,) * 5)

    assert race(torch=100, onednn=1, native=2) == "onednn" and calls.count("torch") == 2
    assert race(torch=1.01, native=1) == "torch"


@pytest.mark.usefixtures("new_machine")
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_all_is_exact_and_the_machine_is_timed_once(
    model, tokenizer, monkeypatch, caplog, compiler
):
    monkeypatch.setenv("CXX", compiler)
    assert_sampler_is_exact(
        model, TransformersPolicy(model, tokenizer, max_new_tokens=6)(stack([row([5, 6])]))
    )
    assert_scorer_is_exact(model, [row([5, 6], [7, 8]), row([5, 6], [9])])
    assert caplog.text.count("faster with a C++ compiler") == 1
    with pytest.raises(ValueError, match="cannot run layers:native"):
        use_cpu_kernels(model, "native")
    first = choice.resolved("auto")
    start_afresh()
    monkeypatch.setattr(choice, "_timed", None)
    assert choice.resolved("auto") == first


@pytest.mark.usefixtures("new_machine")
def test_a_cache_that_cannot_be_written_only_warns(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "false")
    (tmp_path / "cache").touch()
    assert_scorer_is_exact(model, [row([5, 6], [7, 8])])
    assert "XDG_CACHE_HOME" in caplog.text


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.usefixtures("new_machine")
@pytest.mark.parametrize("cpu", ["x86-64", "haswell"])
def test_the_kernels_are_exact_on_narrower_vectors(cpu, monkeypatch):
    if cpu == "haswell" and not torch.cpu.get_capabilities()["avx2"]:
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setattr(library, "_FLAGS", [flag.replace("=native", f"={cpu}") for flag in library._FLAGS])
    for dtype in (torch.float32, torch.bfloat16):
        for rows in (3, 19, 40, 130):
            for layouts in (("slice", "slice"), ("slice", "transposed"), ("transposed", "transposed")):
                check_product("native", rows, 401, 53, dtype, layouts)
        check_layers(150, dtype)
        check_pages(3, 64, 20, dtype)
        check_tree(random_tree(0, 9, True), "wide window", dtype, False, 2, 70)
    check_log_softmax(5003)


def test_the_timing_leaves_torchs_generator_alone():
    before = torch.get_rng_state()
    assert set(choice._timed(torch.float32)) <= {"torch", "onednn", "native"}
    assert torch.equal(torch.get_rng_state(), before)


def test_a_run_resumes_on_its_own_kernels_whatever_the_machine_would_now_choose(
    arguments, tmp_path, monkeypatch
):
    def machine_prefers(name):
        monkeypatch.setattr(choice, "_fastest", lambda: parse_kernels(name))
        choice.resolved.cache_clear()

    def chosen(name):
        return json.loads((tmp_path / name / "run.json").read_text())["cpu_kernels"]["chosen"]

    try:
        machine_prefers("native")
        main(["train", *arguments("train.steps=2", "whole")])
        main(["train", *arguments("train.steps=1", "parts")])
        machine_prefers("torch")
        main(["resume", str(tmp_path / "parts"), "train.steps=2"])
        assert chosen("parts") == chosen("whole") == str(choice.resolved("native"))
        whole, parts = (
            (tmp_path / name / "model/model.safetensors").read_bytes() for name in ("whole", "parts")
        )
        assert whole == parts
        main(["resume", str(tmp_path / "parts"), "train.steps=3", "model.cpu_kernels=torch/decode:native"])
        assert chosen("parts") == str(choice.resolved("torch/decode:native"))
    finally:
        choice.resolved.cache_clear()


def test_a_damaged_cache_is_made_anew(request):
    whole = Path(library.library()._name)
    request.getfixturevalue("new_machine")
    (library.cache_folder() / whole.name).write_bytes(whole.read_bytes()[:9000])
    assert choice.resolved("auto").is_fused
    (timing,) = library.cache_folder().glob("*.txt")
    timing.write_text("")
    start_afresh()
    assert str(choice.resolved("auto")) == timing.read_text()
