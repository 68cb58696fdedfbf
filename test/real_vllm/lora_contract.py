"""What must hold for LoRA, in this process and on a server."""

import copy
from dataclasses import replace

import torch
from helpers import assert_sampler_is_exact, stack
from peft import LoraConfig, get_peft_model
from policy_contract import LONG, SHORT, contract_model, in_flight, sample


def lora_model(dtype=torch.float32):
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(contract_model().to(dtype), config).eval()


def change_adapter(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.1)


def check_adapter_syncs(policy):
    for _ in range(3):
        assert_sampler_is_exact(policy.model, sample(policy, [LONG, SHORT]))
        change_adapter(policy.model)
        policy.update_weights()
        policy.rest()
    assert_sampler_is_exact(policy.model, sample(policy, [LONG, SHORT]))
    files = [path.name for path in policy.engine._scratch.path.rglob("*.safetensors")]
    assert (files, policy.version) == (["adapter_model.safetensors"], 3)


def check_a_response_ends_on_the_adapter_that_it_began_on(policy, loaded):
    """`loaded` gives the number of adapters that vLLM has."""
    policy = policy.variant(temperature=1)
    policy._stop = replace(policy._stop, tokens=frozenset())
    old, first = copy.deepcopy(policy.model), policy.version
    with policy.session() as session:
        future = in_flight(session, policy, LONG[:140], 360)
        for _ in range(2):
            change_adapter(policy.model)
            policy.update_weights()
        assert_sampler_is_exact(policy.model, sample(policy, [LONG]))
        assert (future.done(), loaded()) == (False, 2)
        (straddling,) = session.wait([future])
    assert set(straddling["policy_versions", "response"].tolist()) == {first}
    assert_sampler_is_exact(old, stack([straddling]))
    assert loaded() == len(list(policy.engine._scratch.path.rglob("*.safetensors"))) == 1
