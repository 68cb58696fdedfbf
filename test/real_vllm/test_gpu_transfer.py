"""Needs vLLM's own CUDA build, and not the CPU plugin."""

import pytest
import torch
from helpers import assert_sampler_is_exact
from policy_contract import LONG, contract_model, sample

from torchrl_llm import VLLMEngine, VLLMPolicy, VLLMServers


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
