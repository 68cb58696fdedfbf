"""A turn's prefill takes the keys and values that the turn before has left."""

import itertools

import numpy as np
import pytest
import torch
from helpers import ARCHITECTURES, TokenCounter, assert_sampler_is_exact, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st
from multi_turn import ADDED, make_env
from torchrl_llm.modules.attention.decode import Prefill

from torchrl_llm import SyncLLMCollector, TransformersPolicy
from torchrl_llm.modules.model.head import Head
from torchrl_llm.modules.model.patching import patched

PROMPTS = st.lists(st.lists(st.sampled_from([3, 4, 257]), min_size=1, max_size=9), min_size=1, max_size=5)


def collector(model, tokenizer, **limits):
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=4, ignore_eos=True, seed=0, **limits)
    return SyncLLMCollector(make_env(tokenizer, turns=4), policy)


@settings(max_examples=40)
@given(st.lists(PROMPTS, min_size=2, max_size=3))
@torch.no_grad()
def test_any_prompts_after_any_others_are_exact(turns):
    model, prefill = tiny_model("gemma2"), None
    for prompts in turns:
        with patched(model, packed=True):
            prefill = Prefill(model, Head(model, None), [np.array(one) for one in prompts], prefill)
        expected = torch.stack([model(torch.tensor([one])).logits[0, -1] for one in prompts])
        torch.testing.assert_close(prefill.logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_later_turns_are_exact(name, tokenizer):
    model = tiny_model(name)
    batch = collector(model, tokenizer).next()
    assert batch["turn"].max() >= 1
    assert_sampler_is_exact(model, batch)


def test_a_later_turn_runs_only_what_the_context_gained(model, tokenizer):
    counter = TokenCounter(model)
    batch = collector(model, tokenizer).next()
    later_prefills = counter.passes[4::4]
    assert len(later_prefills) == batch["turn"].max() >= 2
    for turn, tokens in enumerate(later_prefills, 1):
        assert tokens <= (batch["turn"] == turn).sum() * (4 + len(ADDED))


@pytest.mark.parametrize("limits", [{"micro_batch_size": 2}, {"micro_batch_size": 4}])
def test_limits_that_leave_no_room_to_keep_keys_give_the_same_samples(model, tokenizer, limits):
    kept, limited = (collector(model, tokenizer, **one).next() for one in ({}, limits))
    for one, other in zip(kept, limited, strict=True):
        assert torch.equal(one["tokens", "response"], other["tokens", "response"])
    assert_sampler_is_exact(model, limited)


def test_no_keys_outlive_their_batch(model, tokenizer):
    for batch in itertools.islice(collector(model, tokenizer), 3):
        assert_sampler_is_exact(model, batch)
        model.model.layers[0].self_attn.k_proj.weight.data.neg_()
