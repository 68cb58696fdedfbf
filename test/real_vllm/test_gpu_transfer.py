"""Weights on their way to an engine. The tests that need GPUs also need vLLM's own CUDA build."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_sampler_is_exact, tiny_model
from multi_turn import make_env
from policy_contract import LONG, contract_model, sample
from runs import finish, start, step_lines
from safetensors.torch import load_file
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory

from torchrl_llm import AsyncLLMCollector, VLLMEngine, VLLMPolicy, VLLMServers, use_mixed_precision
from torchrl_llm.modules.model.weights import link_weights, streamed
from torchrl_llm.modules.policies.vllm import gpu_transfer


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"it needs {count} CUDA devices")


@pytest.mark.parametrize(
    "make_engine",
    [
        pytest.param(lambda: VLLMServers(transfer="nccl", gpus=["1"]), marks=needs_gpus(2), id="nccl"),
        pytest.param(
            lambda: VLLMServers(transfer="ipc", gpu_memory_utilization=0.2), marks=needs_gpus(1), id="ipc"
        ),
        pytest.param(lambda: VLLMEngine(sleep=True), marks=needs_gpus(1), id="sleep"),
    ],
)
def test_synced_weights_are_those_that_sample_after_a_rest(make_engine, tokenizer):
    policy = VLLMPolicy(contract_model().cuda(), tokenizer, max_new_tokens=8, engine=make_engine())
    try:
        for seed in (1, 2):
            sample(policy, [LONG])
            policy.rest()
            policy.update_weights(newer := contract_model(seed).cuda())
            policy.rest()
            assert_sampler_is_exact(newer, sample(policy, [LONG]))
    finally:
        policy.close()


@pytest.fixture
def senders(monkeypatch):
    """vLLM's own source of weights, and its settings, without the library that would carry them."""
    made = []

    def trainer_init(info, client, source):
        made.append(SimpleNamespace(info=info, source=source, send_weights=lambda: made.append("sent")))
        return made[-1]

    monkeypatch.setattr(WeightTransferTrainerFactory, "trainer_init", trainer_init)
    return made


@pytest.mark.parametrize("backend", ["nccl", "ipc"])
def test_vllm_is_told_what_it_then_gets_and_has_room_for_the_largest(backend, senders, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_transfer, "_BUFFER_BYTES", 1000)
    trained, passing, reads = (
        tiny_model("qwen3_moe", seed=1),
        use_mixed_precision(tiny_model("qwen3_moe")),
        [],
    )
    weights = streamed(trained)
    counted = replace(weights, read=lambda bucket: reads.append(bucket) or weights.read(bucket))
    link_weights(counted, passing, torch.bfloat16)
    gpu_transfer.GpuTransfer(backend, passing, "http://127.0.0.1", 1, "127.0.0.1", 60)
    source = senders[0].source
    declared = source.metadata() if callable(source.metadata) else source.metadata  # A property in 0.35.
    assert not reads
    sent = {name: one.cpu() for name, one in getattr(source, "iter_full", lambda: source)()}
    assert [(one.name, one.dtype, one.shape) for one in declared] == [
        (name, one.dtype, one.shape) for name, one in sent.items()
    ]
    trained.bfloat16().save_pretrained(tmp_path)
    torch.testing.assert_close(sent, load_file(tmp_path / "model.safetensors"), atol=0, rtol=0)
    assert (len(reads), senders[0].info.packed_buffer_size_bytes) == (1, 260 * 32 * 2)


def test_the_optimisers_kernels_end_before_the_transfer_begins(senders, monkeypatch, model):
    transfer = gpu_transfer.GpuTransfer("nccl", model, "http://127.0.0.1", 1, "127.0.0.1", 60)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: senders.append("waited"))
    transfer.send(model)
    assert senders[1:] == ["waited", "sent"]


def test_ipc_is_refused_where_it_would_fail_or_hang(monkeypatch, model):
    with pytest.raises(ValueError, match="only the sender's own GPU"):
        gpu_transfer.GpuTransfer("ipc", model, "http://127.0.0.1", 2, "127.0.0.1", 60)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(ValueError, match="every rank"):
        gpu_transfer.GpuTransfer("ipc", model, "http://127.0.0.1", 1, "127.0.0.1", 60)


@pytest.mark.parametrize("transfer", ["shared", "gloo"])
def test_a_workers_engine_gets_the_weights_through_a_model_that_holds_none(transfer, tokenizer):
    # Several buckets, of which the tied embedding has one to itself.
    first, second = (tiny_model(seed=seed, hidden_size=128, vocab_size=4000) for seed in (0, 1))
    engine = VLLMEngine(kv_cache_memory_bytes=1 << 27)

    def make_policy(make_engine=engine._remake):
        return VLLMPolicy(first, tokenizer, max_new_tokens=4, engine=make_engine())

    options = {"policy_factory": make_policy, "model": second, "max_staleness": 0, "transfer": transfer}
    with AsyncLLMCollector(make_env(tokenizer), **options) as collector:
        assert_sampler_is_exact(second, collector.next())
        collector.update_policy_weights_(first)
        assert_sampler_is_exact(first, collector.next())


@pytest.mark.sweep
@pytest.mark.parametrize(
    "changes",
    [
        "vllm.servers=1",
        "mode=async max_staleness=0 workers.transfer=gloo",
        "mode=async max_staleness=0 lora.enabled=true",
    ],
)
def test_two_ranks_gather_what_the_engine_reads(changes, arguments, tmp_path):
    engine = "rollout.backend=vllm vllm.options.kv_cache_memory_bytes=134217728"
    finish(start("train", *arguments(f"{engine} train.lr=1e-2 {changes}"), ranks=2))
    assert [line["log_prob_gap"] < 1e-4 for line in step_lines(tmp_path / "run")] == [True] * 3
