"""Decode steps that are replayed from a tape."""

import collections
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_sampler_is_exact, row, stack, tiny_model
from peft import LoraConfig, get_peft_model
from transformers.models.llama.modeling_llama import LlamaMLP

from torchrl_llm import TransformersPolicy, use_mixed_precision
from torchrl_llm.modules.capabilities import can_replay
from torchrl_llm.modules.cpu import tapes
from torchrl_llm.modules.decoding.pool import PagePool


@pytest.fixture
def counts(monkeypatch):
    counts = collections.Counter()
    for name in ("__init__", "replay"):
        own = getattr(tapes._Tape, name)
        monkeypatch.setattr(
            tapes._Tape, name, lambda *given, name=name, own=own: counts.update([name]) or own(*given)
        )
    return counts


def sample(model, tokenizer, **options):
    """Rows cross the ends of pages at different steps, and leave and join at different steps too."""
    options = {"max_new_tokens": 30, "micro_batch_size": 7, "stop": list("abcdefgh"), "seed": 0} | options
    return TransformersPolicy(model, tokenizer, **options)(
        stack(row([5] * 7 * index + [9]) for index in range(10))
    )


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "lfm2", "qwen3_5_text"])
def test_most_steps_are_replayed_and_exact(name, tokenizer, counts):
    model = tiny_model(name)
    assert can_replay(model)
    counts.clear()
    assert_sampler_is_exact(model, sample(model, tokenizer))
    assert counts["replay"] > 15 and counts["__init__"] <= 3


def test_replays_give_the_same_bits_in_bf16_with_an_adapter(model, tokenizer, monkeypatch, counts):
    model = use_mixed_precision(
        get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    )
    options = {"micro_batch_size": 4, "stop": (), "ignore_eos": True, "max_new_tokens": 8}
    replayed = sample(model, tokenizer, **options)
    assert counts["replay"] > 15
    monkeypatch.setattr(tapes, "_STEPS_UNTIL_RECORDING", 1000)
    plain = sample(model, tokenizer, **options)
    assert torch.equal(replayed[:8]["log_probs", "response"], plain[:8]["log_probs", "response"])


@pytest.mark.parametrize(
    "decide",
    [
        lambda x: bool(x.abs().sum() >= 0),
        lambda x: x.abs().sum().tolist() >= 0,
        lambda x: x.detach().abs().numpy().sum() >= 0,
        lambda x: len(x[x > 1e9]) == 0,
    ],
)
def test_a_model_that_looks_at_its_values_gets_no_tape(model, tokenizer, decide, counts):
    class Deciding(LlamaMLP):
        def forward(self, x):
            return 2 * super().forward(x) if decide(x.nan_to_num()) else x

    model.model.layers[0].mlp.__class__ = Deciding
    assert not can_replay(model)
    assert_sampler_is_exact(model, sample(model, tokenizer, max_new_tokens=6))
    assert not counts["replay"]


def test_a_hook_that_is_added_later_is_called_at_every_step(model, tokenizer):
    assert can_replay(model)
    seen = []
    model.model.norm.register_forward_hook(lambda *_: seen.append(1))
    TransformersPolicy(model, tokenizer, max_new_tokens=9, ignore_eos=True)(stack([row([5, 6])]))
    assert len(seen) == 9


@pytest.mark.parametrize("change", ["adapter", "hook", "memory"])
def test_a_change_to_the_model_in_an_open_session_reaches_the_next_steps(model, tokenizer, change):
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    policy, norm = (
        TransformersPolicy(model, tokenizer, max_new_tokens=9, ignore_eos=True),
        model.model.model.norm,
    )
    with policy.session():
        policy(stack([row([5, 6])]))
        if change == "adapter":
            model.base_model.disable_adapter_layers()
        elif change == "hook":
            norm.register_forward_hook(lambda _, __, output: -output)
        else:
            norm.weight.data = -norm.weight.data
        sampled = policy(stack([row([7, 8])]))
    assert_sampler_is_exact(model, sampled)


def test_a_rollouts_memory_goes_without_the_garbage_collector(model, tokenizer, monkeypatch, request):
    made = weakref.WeakSet()
    for kind in (tapes._Recorder, PagePool):
        own = kind.__init__
        monkeypatch.setattr(kind, "__init__", lambda one, *given, own=own: made.add(one) or own(one, *given))
    gc.disable()
    request.addfinalizer(gc.enable)
    sample(model, tokenizer)
    assert not list(made)


def test_the_first_step_after_new_weights_is_not_recorded(counts):
    """It rounds the head anew, which each replay would repeat."""
    recorded, step = tapes.Tapes(), SimpleNamespace(tokens=torch.ones(4), positions=torch.ones(4))
    for _ in range(4):
        recorded.run(lambda own: own.tokens + 1, step)
    recorded.clear()
    recorded.run(lambda own: own.tokens + 1, step)
    assert counts["__init__"] == 1
