"""The peak memory of a training pass at a real model's shapes, on the dry device."""

import gc
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from helpers import row, stack
from transformers import AutoConfig

from torchrl_llm import GRPOLoss
from torchrl_llm.modules import capabilities, fitting
from torchrl_llm.modules.attention.tree_attention import kernel_works
from torchrl_llm.modules.decoding.plain import RecomputingDecoder
from torchrl_llm.modules.model.head import LogitMap, wide_products_work
from torchrl_llm.trainers import load_config
from torchrl_llm.trainers.factories.expected_memory import empty_model


def _shapes(kind, *sizes, tied=False, **others):
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    )
    others |= {"tie_word_embeddings": tied, "max_position_embeddings": 1 << 17}
    return {"model_type": kind, **dict(zip(names.split(), sizes, strict=True)), **others}


SHAPES = {
    "Qwen2.5-0.5B": _shapes("qwen2", 896, 4864, 24, 14, 2, 151936, tied=True),
    "Qwen2.5-7B": _shapes("qwen2", 3584, 18944, 28, 28, 4, 152064),
    "Qwen3-8B": _shapes("qwen3", 4096, 12288, 36, 32, 8, 151936, head_dim=128),
    # These have real widths, and few layers.
    "dense": _shapes("llama", 2048, 8192, 2, 32, 8, 32000),
    "mixture": _shapes(
        "qwen3_moe", 2048, 6144, 2, 32, 4, 32000, head_dim=128, num_experts=32, moe_intermediate_size=768
    ),
    "convolutions": _shapes("lfm2", 2048, 12288, 2, 32, 8, 65536, layer_types=["conv", "full_attention"]),
    "delta rule": _shapes(
        "qwen3_5_text", 2048, 6144, 2, 8, 2, 32000, layer_types=["linear_attention", "full_attention"]
    ),
    "Mamba": _shapes(
        "granitemoehybrid",
        *(1536, 512, 2, 12, 4, 32000),
        **{"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 4096},
        **{"mamba_n_heads": 48, "mamba_d_state": 128},
    ),
}


def config_for(name, folder, tokens, changes):
    """That of a run whose longest row has this many tokens. The model's folder has only its config."""
    AutoConfig.for_model(**SHAPES[name]).save_pretrained(folder)
    return load_config([f"model.name={folder}", f"rollout.max_new_tokens={tokens}", *changes.split()])


def dry_model(config):
    """Call this while the device is dry. Without values the probe can't run, so its result is given."""
    model = empty_model(config).to("cuda")
    mixers = tuple(
        name
        for name, module in model.named_modules()
        if any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    )
    found = capabilities.ModelCapabilities(LogitMap(), True, RecomputingDecoder, mixers)
    capabilities._probed[model] = [], False, found
    return model


@contextmanager
def dry_device(device, capacity):
    """The device is dry, with this many bytes in all."""
    wide_products_work(torch.device("cuda", 0))  # Its trial needs values.
    usual, device.capacity = device.capacity, capacity
    try:
        with device.dry():
            yield
    finally:
        device.capacity = usual
        kernel_works.cache_clear()  # Without values, every trial passes.


def measure(device, config):
    """The bytes of the weights, of gradients with AdamW's state, and of a pass over the longest row."""
    tokens = np.random.default_rng(0).integers(3, 30000, config.rollout.max_new_tokens).tolist()
    batch = stack([row(tokens[:64], tokens[64:], log_probs=[-1.0] * (len(tokens) - 64), advantage=1.0)])
    gc.collect()
    with dry_device(device, 1 << 50):
        start, model = device.live, dry_model(config)
        weights = device.live - start
        trained = [one for one in model.parameters() if one.requires_grad]
        moments = [torch.empty_like(one) for one in 2 * trained]
        for one in trained:  # As in every micro-batch of a step but the first.
            one.grad = torch.empty_like(one)
        steady = device.live
        device.reset()
        # Those gradients are to be added to, and not set aside as an earlier call's would be.
        with mock.patch.object(fitting, "_SHARE_SET_ASIDE", 0):
            GRPOLoss(model, micro_batch_tokens=len(tokens)).backward(batch)
        del moments
    return weights, steady - start - weights, device.peak - steady
