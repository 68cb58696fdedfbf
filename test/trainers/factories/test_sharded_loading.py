"""What each of two gloo ranks loads, computes and holds. The reference is a whole model in one process."""

import ctypes
import gc
import json
import os
import re
import shutil
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from helpers import ARCHITECTURES, groups, relative_error, stack, take_gradient, tiny_model
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, set_seed

from torchrl_llm import GRPOLoss, compute_log_probs, shard_model, use_cpu_kernels, use_mixed_precision
from torchrl_llm.modules.capabilities import find_capabilities
from torchrl_llm.modules.model import origin, tensor_files
from torchrl_llm.modules.model.lazy import LazyTensor, computed
from torchrl_llm.modules.model.unwrapping import unsharded
from torchrl_llm.modules.model.weights import streamed
from torchrl_llm.trainers import load_config, parts
from torchrl_llm.trainers.factories import model as factory
from torchrl_llm.trainers.factories.pretrained import read_model
from torchrl_llm.trainers.runs.export import save_model

LORA, BF16 = "lora.enabled=true lora.rank=2", "model.precision=bf16"
CHECKPOINTING = "model.activation_checkpointing=true"
INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LARGE = {"hidden_size": 256, "num_hidden_layers": 16}


def save(folder, tokenizer, name, **sizes):
    """In bf16 and in several files, with an adapter beside it. No weight is one that bf16 leaves at 1."""
    model = tiny_model(name, initializer_range=0.05, **sizes)
    with torch.no_grad():
        for vector in (one for one in model.parameters() if one.ndim == 1):
            vector.add_(torch.randn_like(vector), alpha=0.05)
    size = sum(one.nbytes for one in model.parameters())
    model.bfloat16().save_pretrained(folder, max_shard_size=size // 5)
    tokenizer.save_pretrained(folder)
    settings = LoraConfig(r=2, target_modules=["q_proj", "gate_proj", "up_proj"], init_lora_weights=False)
    get_peft_model(
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), settings
    ).save_pretrained(f"{folder}-tuned")
    return size


def on_rank(rank, folder, check, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME=INTERFACE, WORLD_SIZE="2", RANK=str(rank))
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    check(rank, folder, *arguments)
    torch.distributed.destroy_process_group()


def on_two_ranks(check, folder, *arguments):
    torch.multiprocessing.spawn(on_rank, (folder, check, arguments), nprocs=2)


def assert_trains_alike(model, whole, rank):
    rows = groups(2, size=2, prompt=8)
    for index, one in enumerate(rows):
        one.update({("log_probs", "response"): torch.full((6,), -5.5), "advantage": index - 1.5})
    with torch.no_grad():
        found, expected = (compute_log_probs(one, stack(rows)) for one in (model, whole))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    # Each group has a pass of its own on both sides, so that even bf16 rounds alike. Our own route would add
    # a whole model's gradient in place, without rounding it.
    (
        use_cpu_kernels(whole, "auto/bf16_weight_grad:torch"),
        use_cpu_kernels(model, "auto/bf16_weight_grad:torch"),
    )
    GRPOLoss(whole, micro_batch_size=2).backward(stack(rows))
    GRPOLoss(model).backward(stack(rows[2:] if rank else rows[:2]))
    gradients = [one.grad.full_tensor().flatten() for one in model.parameters() if one.requires_grad]
    assert {one.dtype for one in gradients} == {torch.float32}
    assert relative_error(torch.cat(gradients), take_gradient(whole)) < 1e-5


def check_loading(rank, folder, cases):
    for name, settings in cases:
        config = load_config([f"model.name={folder / name}", *settings.split()])
        model = parts.load_model(config)[0]
        set_seed(config.seed)
        whole = factory.load_whole(config, torch.device("cpu"))
        assert find_capabilities(model) == find_capabilities(whole)
        found = {name: unsharded(one) for name, one in model.state_dict().items()}
        torch.testing.assert_close(found, dict(whole.state_dict()), atol=0, rtol=0)
        assert_trains_alike(model, whole, rank)


def check_loading_and_precision(rank, folder, cases):
    check_loading(rank, folder, cases)
    for is_late in (False, True):
        model, whole, seen = shard_model(tiny_model("phi")), use_mixed_precision(tiny_model("phi")), set()
        if is_late:
            compute_log_probs(model, stack(groups(1)))
        layer = use_mixed_precision(model).model.layers[0]
        layer.mlp.register_forward_pre_hook(
            lambda mlp, inputs, seen=seen: seen.add(
                (mlp.fc1.weight.dtype, mlp.fc1.bias.dtype, inputs[0].dtype, torch.is_autocast_cache_enabled())
            )
        )
        assert_trains_alike(model, whole, rank)
        assert seen == {(torch.float32 if is_late else torch.bfloat16, torch.float32, torch.float32, False)}


def test_ranks_load_and_train_what_one_process_does(tokenizer, tmp_path):
    for name in ("llama", "qwen3_moe"):
        save(tmp_path / name, tokenizer, name)
    cases = [("llama-tuned", f"{LORA} {BF16}"), ("qwen3_moe", f"{BF16} {CHECKPOINTING}"), ("qwen3_moe", LORA)]
    on_two_ranks(check_loading_and_precision, tmp_path, cases)


@pytest.mark.sweep
def test_ranks_load_further_architectures_and_compile(tokenizer, tmp_path):
    names = ("llama", "qwen3_moe", "mixtral", "lfm2", "gemma3_text")
    for name in names:
        save(tmp_path / name, tokenizer, name)
    cases = [(name + kind, BF16) for name in names for kind in ("", "-tuned")]
    cases += [(name, f"{LORA} {BF16} {CHECKPOINTING}") for name in names]
    on_two_ranks(check_loading, tmp_path, [*cases, ("llama", "model.compile=true")])


@pytest.mark.sweep
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_shard_of_any_family_computes_as_the_whole_model_does_in_bf16(name, tmp_path, monkeypatch):
    tiny_model(name).save_pretrained(tmp_path)
    model, whole = (
        use_mixed_precision(read_model(str(tmp_path), torch.float32, one)) for one in (True, False)
    )
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", INTERFACE)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        assert find_capabilities(shard_model(model)) == find_capabilities(whole)
        found, expected = (torch.cat(compute_log_probs(one, stack(groups(1)))) for one in (model, whole))
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
        (found + expected).sum().backward()
        gradient = torch.cat([one.grad.full_tensor().flatten() for one in model.parameters()])
        assert relative_error(gradient, take_gradient(whole)) < 1e-5
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_sharded_model_in_bf16_can_still_be_called_directly(name, tmp_path, monkeypatch):
    model, whole = (tiny_model(name, initializer_range=0.02) for _ in range(2))
    model.gradient_checkpointing_enable()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", INTERFACE)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        tokens = torch.arange(3, 12)[None]
        found = shard_model(use_mixed_precision(model)).train()(tokens, use_cache=False).logits
        found.sum().backward()
        assert (
            found.dtype == torch.float32
            and relative_error(found.detach(), whole(tokens).logits.detach()) < 0.02
        )
        assert model.eval().generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (1, 11)
    finally:
        torch.distributed.destroy_process_group()


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_of(function, *arguments):
    """The result, and how far the process's resident memory rose, with the pages of mapped files."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    return function(*arguments), resident("VmHWM") - before


def measure(rank, folder, name, settings):
    tensor_files._MAPPED_BYTES = 1 << 20  # To scale: the files are far smaller than a real model's.
    ctypes.CDLL(None).mallopt(-3, 1 << 17)  # What is freed goes back to the system, as a large tensor does.
    for size in ("small", "large"):  # The first round imports and initialises all that the second uses.
        config, peaks = load_config([f"model.name={folder / size}{name}", *settings.split()]), {}
        (model, _), peaks["learner"] = peak_of(parts.load_model, config)
        if "kl_to_ref" in settings:
            _, peaks["reference"] = peak_of(parts.make_reference, config, model)
        if rank == 0:
            _, peaks["export"] = peak_of(save_model, config, streamed(model), folder / f"{size}-saved")
        else:
            _, peaks["export"] = peak_of(sum, (0 for _ in streamed(model).items()))
    (folder / f"{rank}.json").write_text(json.dumps(peaks))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("name", "settings", "width"),
    [
        ("", "", 1024),
        pytest.param("-tuned", "loss.kl_to_ref_coeff=0.1", 2048, marks=pytest.mark.sweep),
        pytest.param("", f"{LORA} lora.export=adapter", 2048, marks=pytest.mark.sweep),
    ],
)
def test_no_rank_holds_the_whole_model_as_it_loads_or_exports(name, settings, width, tokenizer, tmp_path):
    save(tmp_path / "small", tokenizer, "llama")
    size = save(tmp_path / "large", tokenizer, "llama", intermediate_size=width, **LARGE)
    on_two_ranks(measure, tmp_path, name, settings)
    for rank in range(2):
        peaks = json.loads((tmp_path / f"{rank}.json").read_text())
        print(f"rank {rank}, of {size / 1e6:.0f} MB:", {key: round(one / 1e6) for key, one in peaks.items()})
        assert peaks.pop("export") < 0.4 * size
        # Half is the rank's own. Beside it are a gathered layer and its buffers, and a fixed cost.
        assert all(0.45 * size < peak < 0.65 * size + 20e6 for peak in peaks.values())


def test_a_model_of_the_hub_is_downloaded_and_then_left_on_the_disk(tokenizer, tmp_path, monkeypatch):
    save(hub := tmp_path / "hub", tokenizer, "llama")
    (cache := tmp_path / "cache").mkdir()
    shutil.copy(hub / "config.json", cache)  # Reading the tokenizer has fetched this much.

    def cached_file(name, file, local_files_only=False, **_):
        if not local_files_only and (hub / file).exists():
            shutil.copy(hub / file, cache)
        return str(cache / file) if (cache / file).exists() else None

    monkeypatch.setattr(origin, "cached_file", cached_file)
    monkeypatch.setattr("torchrl_llm.trainers.factories.pretrained.find_adapter_config_file", lambda _: None)
    model = read_model("some/model", torch.float32, lazily=True)
    assert all(isinstance(one, LazyTensor) for one in model.parameters())
    found = {name: computed(one) for name, one in model.state_dict().items()}
    torch.testing.assert_close(found, dict(read_model(str(hub), torch.float32).state_dict()), atol=0, rtol=0)
    assert (cache / "generation_config.json").exists()


def test_a_model_over_an_adapter_is_saved_alike_from_the_disk_and_from_memory(tokenizer, tmp_path):
    save(tmp_path / "base", tokenizer, "qwen3_moe")
    config, model = (
        load_config([f"model.name={tmp_path}/base-tuned"]),
        read_model(f"{tmp_path}/base-tuned", torch.float32),
    )
    save_model(config, model, tmp_path / "whole")
    save_model(config, streamed(model), tmp_path / "streamed")
    found, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("streamed", "whole"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_files_that_lack_weights_or_cannot_be_read_in_parts_are_reported(model, tmp_path, caplog):
    model.config.save_pretrained(tmp_path)
    weights = {name: one for name, one in model.state_dict().items() if name != "model.norm.weight"}
    torch.save(weights, tmp_path / "pytorch_model.bin")
    read_model(str(tmp_path), torch.float32, lazily=True)
    assert "lacks 1 weights" in caplog.text and "loaded whole" not in caplog.text
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    whole = read_model(str(tmp_path), torch.float32, lazily=True)
    assert "loaded whole" in caplog.text and torch.equal(whole.lm_head.weight, model.lm_head.weight)
