import gc

import pytest
import torch
from helpers import assert_sampler_is_exact
from lora_contract import (
    change_adapter,
    check_a_response_ends_on_the_adapter_that_it_began_on,
    check_adapter_syncs,
    lora_model,
)
from peft import LoraConfig, get_peft_model
from policy_contract import LONG, contract_model, sample
from real_sleep import real_sleep  # noqa: F401

from torchrl_llm import VLLMEngine, VLLMPolicy, compute_log_probs, use_mixed_precision
from torchrl_llm.trainers import load_config, parts


@pytest.fixture
def start(tokenizer):
    policies = []

    def start_policy(model):
        engine = VLLMEngine(sleep=True, kv_cache_memory_bytes=1 << 27)
        policies.append(
            VLLMPolicy(model, tokenizer, max_new_tokens=8, temperature=0.8, seed=0, engine=engine)
        )
        return policies[-1]

    yield start_policy
    while policies:
        policies.pop().close()
    gc.collect()


def test_only_the_adapter_travels(start):
    check_adapter_syncs(policy := start(lora_model()))
    vllm = policy.engine._llm.llm_engine
    check_a_response_ends_on_the_adapter_that_it_began_on(policy, lambda: len(vllm.list_loras()))


def test_an_adapter_of_parameters_as_experts_have_it_is_sent_merged(start):
    config = LoraConfig(
        target_modules=["v_proj"], target_parameters=["up_proj.weight"], init_lora_weights=False
    )
    policy = start(model := get_peft_model(contract_model(), config).eval())
    assert policy.engine._llm.llm_engine.vllm_config.lora_config is None
    for _ in range(2):
        assert_sampler_is_exact(model, sample(policy, [LONG]))
        change_adapter(model)
        policy.update_weights()


def test_a_4_bit_learner_and_its_engine_agree(start, tokenizer, tmp_path):
    contract_model().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = ["lora.enabled=true", "model.load_in_4bit=true", "model.activation_checkpointing=true"]
    check_adapter_syncs(start(parts.load_model(load_config([f"model.name={tmp_path}", *settings]))[0].eval()))


def test_a_hundred_syncs_in_bf16_leave_the_base_weights_bit_identical(start):
    def base_weights(model):
        return {name: p.detach().clone() for name, p in model.named_parameters() if "lora_" not in name}

    policy = start(model := use_mixed_precision(lora_model(torch.bfloat16)))
    before = base_weights(model), policy.engine._llm.apply_model(base_weights)
    for _ in range(100):
        change_adapter(model)
        policy.update_weights()
    torch.testing.assert_close(
        (base_weights(model), policy.engine._llm.apply_model(base_weights)), before, atol=0, rtol=0
    )
    batch = sample(policy, [LONG] * 4)
    sampled = torch.cat([row["log_probs", "response"] for row in batch])
    assert (torch.cat(compute_log_probs(model, batch)) - sampled).abs().mean() < 0.15


def test_an_adapter_that_vllm_would_take_only_in_part_is_refused(start):
    with pytest.raises(ValueError, match="also trains"):
        start(
            get_peft_model(contract_model(), LoraConfig(target_modules=["v_proj"], modules_to_save=["norm"]))
        )
