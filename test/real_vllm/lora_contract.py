"""What must hold for LoRA, in this process and on a server."""

import torch
from helpers import assert_sampler_is_exact
from peft import LoraConfig, get_peft_model
from policy_contract import LONG, SHORT, contract_model, sample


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
