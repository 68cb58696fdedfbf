"""Requests that join a running batch, keys that are kept between turns, and weights that change meanwhile."""

import contextlib
import copy
import gc
import itertools
import threading
import weakref

import pytest
import torch
from helpers import (
    ARCHITECTURES,
    HYBRIDS,
    TokenCounter,
    assert_sampler_is_exact,
    plain_log_probs,
    row,
    stack,
    tiny_model,
)
from multi_turn import make_env
from peft import LoraConfig, get_peft_model
from torchrl.envs import Transform

from torchrl_llm import SyncLLMCollector, TransformersPolicy, use_mixed_precision
from torchrl_llm.modules.decoding import paged
from torchrl_llm.modules.decoding.pool import PagePool
from torchrl_llm.modules.model.casting import autocast_weights
from torchrl_llm.modules.policies import batching


def stepwise(policy, version=0):
    """A back end whose `advance` takes one step."""
    (wake := threading.Event()).set()
    return policy._backend(version, wake)


def group(policy, prompt, count=1):
    return policy._requests([row(prompt)] * count, [f"{prompt}{index}" for index in range(count)])


@torch.no_grad()
def finish(backend, requests):
    backend.add(requests)
    drain(backend, requests)
    return requests


@torch.no_grad()
def drain(backend, requests, steps=None):
    for _ in itertools.islice(itertools.count(), steps):
        if all(request.finish_reason for request in requests):
            return
        backend.advance()


def fixed_length(model, tokenizer, tokens=4, **options):
    return TransformersPolicy(model, tokenizer, max_new_tokens=tokens, ignore_eos=True, seed=0, **options)


@pytest.mark.parametrize("limits", [{}, {"micro_batch_size": 4}, {"micro_batch_tokens": 30}])
@pytest.mark.parametrize("name", ["gemma2", "lfm2", "bloom"])
def test_requests_that_join_late_are_sampled_as_if_alone(name, limits, tokenizer):
    model = tiny_model(name)
    model.generation_config.eos_token_id = list(range(2, 260, 11))
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=12, temperature=0.7, **limits)
    others = [
        policy.variant(temperature=0, max_new_tokens=5),
        policy.variant(temperature=1, top_k=9, top_p=0.8),
    ]
    backend, together, alone = stepwise(policy), [], []
    for index, kind in enumerate([policy, *others, policy]):
        prompt = list(range(5 + index, 9 + 3 * index))
        together += (new := group(kind, prompt, 3 + index))
        backend.add(new)
        drain(backend, together, steps=2)
        alone += finish(stepwise(kind), group(kind, prompt, 3 + index))
    drain(backend, together)
    for found, expected in zip(together, alone, strict=True):
        assert found.tokens == expected.tokens
        assert found.log_probs == pytest.approx(expected.log_probs, abs=1e-4)
        assert [set(one) for one in found.kept] == [set(one) for one in expected.kept]


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_waiting_request_takes_a_finished_ones_place(name, tokenizer):
    policy = fixed_length(model := tiny_model(name), tokenizer, micro_batch_size=3)
    requests, counter = group(policy, [3] * 7, 6), TokenCounter(model)
    for request, length in zip(requests, [9, 2, 3, 4, 3, 2], strict=True):
        request.max_new_tokens = length
    finish(stepwise(policy), requests)
    # A request's first token needs no pass, since the prompt's logits are known.
    assert counter.passes == [7, 3, 2, 2, 3, 3, 1, 2, 1]
    usage = sum((request.usage for request in requests[1:]), requests[0].usage)
    assert (usage.prefilled, usage.rows) == (7, 17)
    assert (usage.steps, usage.filled) == pytest.approx((8, (3 * 5 + 2 + 2 + 1) / 3))


@pytest.mark.parametrize("name", ["llama", *sorted(HYBRIDS)])
def test_rows_on_different_prompts_decode_in_one_batch(name, tokenizer):
    counter = TokenCounter(model := tiny_model(name))
    batch = fixed_length(model, tokenizer)(stack(row([5 + n] * (3 + n)) for n in (0, 1, 2) * 2))
    assert counter.passes == [*([3, 4, 5] if name in HYBRIDS else [12]), 6, 6, 6]
    assert_sampler_is_exact(model, batch)


def test_a_prefill_shares_its_pass_with_running_rows_and_is_limited(model, tokenizer, monkeypatch):
    monkeypatch.setattr(batching, "_PREFILL_TOKENS", 25)
    counter = TokenCounter(model)
    fixed_length(model, tokenizer, 3)(stack(row([5 + n] * length) for n, length in enumerate([10, 10, 30])))
    assert counter.passes == [20, 2 + 30, 3, 1]


@pytest.mark.parametrize("limits", [{"micro_batch_tokens": 1000}, {"micro_batch_size": 4}])
def test_the_cache_stays_within_its_budget(model, tokenizer, limits, monkeypatch):
    monkeypatch.setattr(paged, "_IDLE_BYTES", 8 << 16)
    backend = stepwise(policy := fixed_length(model, tokenizer, 3, **limits))
    for request in (requests := [one for first in range(3, 43) for one in group(policy, [first] * 240)]):
        request.may_go_on = True
    finish(backend, requests)
    # Four rows of four pages run at once. Only without a limit on tokens does the pool grow ahead of need.
    pages, capacity = (1000 // 64 + 2 * 4,) * 2 if "micro_batch_tokens" in limits else (16 + 8, 36)
    assert len(backend._decoder._tree.pages) == pages < backend._decoder._pool.capacity <= 1 + capacity


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@torch.no_grad()
def test_after_an_update_running_rows_go_on_and_new_ones_reuse_nothing(name, tokenizer):
    model, newer = (tiny_model(name, seed, tie_word_embeddings=False) for seed in (0, 1))
    old, backend = copy.deepcopy(model), stepwise(policy := fixed_length(model, tokenizer, 8), version=3)
    (early,), (late,), (last,) = (group(policy, [3, 4, 5]) for _ in range(3))
    backend.add([early])
    drain(backend, [early], steps=3)
    with backend.updating(4):  # Only the head changes, so that the cached keys suit both models.
        model.lm_head.weight.normal_()
    drain(backend, [early], steps=2)
    sampled = row([3, 4, 5], early.tokens)
    expected = [*plain_log_probs(old, sampled)[:3], *plain_log_probs(model, sampled)[3:]]
    assert early.log_probs == pytest.approx([float(one) for one in expected], abs=1e-4)

    with backend.updating(5):
        model.load_state_dict(newer.state_dict())
    finish(backend, [late])
    assert (early.versions, late.versions) == ([3] * 3 + [4] * 2 + [5] * 3, [5] * 8)
    last.context += tuple(early.tokens)
    for one in (late, *finish(backend, [last])):
        right = plain_log_probs(newer, row(one.context, one.tokens))
        assert one.log_probs == pytest.approx(right.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_the_cache_is_freed_when_a_call_ends_without_the_garbage_collector(name, tokenizer, monkeypatch):
    policy, held, write = fixed_length(tiny_model(name), tokenizer), [], PagePool.write
    policy(row([3]))

    def noting(*arguments):
        held.extend(map(weakref.ref, layer := write(*arguments)))
        return layer

    monkeypatch.setattr(PagePool, "write", noting)
    gc.disable()
    try:
        policy(stack([row([3, 4])] * 2))
        assert held and not any(one() is not None for one in held)
    finally:
        gc.enable()


@pytest.mark.parametrize("has_turns", [False, True])
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_finished_rows_are_kept_only_if_they_may_go_on(name, has_turns, tokenizer):
    backend = stepwise(policy := fixed_length(tiny_model(name), tokenizer, 2, micro_batch_size=2))
    for request in (requests := [one for first in range(3, 23) for one in group(policy, [first])]):
        request.may_go_on = has_turns
    decoder = finish(backend, requests) and backend._decoder
    assert len(decoder._tree.pages) == (20 if has_turns else 2)
    assert len(getattr(decoder, "_snapshots", ())) <= (40 if has_turns else 4)


def test_the_budget_counts_a_prefix_again_where_it_cannot_be_shared(model, tokenizer):
    for own, updates in ((tiny_model("bloom"), False), (model, True)):
        backend = stepwise(policy := fixed_length(own, tokenizer, 9, micro_batch_tokens=250))
        for last in range(3, 8):
            backend.add(requests := group(policy, [5] * 100 + [last]))
            drain(backend, requests, steps=1)
            with backend.updating(last) if updates else contextlib.nullcontext():
                pass
        assert len(backend._decoder.rows) == 2


def test_an_env_that_calls_the_policy_on_other_weights_leaves_no_keys_behind(tokenizer):
    lora = LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    policy = fixed_length(model := get_peft_model(tiny_model(), lora), tokenizer)

    class Judge(Transform):
        def _step(self, tensordict, next_tensordict):
            with model.disable_adapter(), torch.inference_mode():
                policy.variant(temperature=0)(stack(row(one["context"]) for one in next_tensordict))
            return next_tensordict

    batch = SyncLLMCollector(make_env(tokenizer, turns=3).append_transform(Judge()), policy).next()
    assert batch["turn"].max() == 2
    assert_sampler_is_exact(model, batch)


def test_a_session_can_be_used_in_and_out_of_inference_mode(tokenizer):
    policy = fixed_length(model := use_mixed_precision(tiny_model()), tokenizer)
    with policy.session():
        with torch.inference_mode():
            first = policy(row([3] * 200))
        assert len(policy(row([4]))["tokens", "response"]) == len(first["tokens", "response"]) == 4
    assert len(autocast_weights(model)) == 14


def test_a_rows_own_keys_are_left_alone(model, tokenizer):
    given = row([3], top_k=5, kept=1).set_non_tensor("group_id", "first")
    assert {"top_k", "kept", "finish_reason"} <= set(fixed_length(model, tokenizer)(given).keys())


def test_a_cancelled_request_frees_its_place(model, tokenizer):
    backend = stepwise(policy := fixed_length(model, tokenizer, 9, micro_batch_size=1))
    backend.add(requests := group(policy, [3, 4], 3))
    drain(backend, requests, steps=2)
    for request in requests[:2]:
        backend.cancel(request)
    drain(backend, requests[2:], steps=9)
    assert [len(request.tokens) for request in requests] == [2, 0, 9]


@pytest.mark.parametrize("limits", [{}, {"micro_batch_size": 2}])
@pytest.mark.parametrize("name", ["llama", "lfm2", pytest.param("qwen3_5_text", marks=pytest.mark.sweep)])
def test_over_twenty_turns_each_token_runs_once(name, limits, tokenizer):
    policy = fixed_length(model := tiny_model(name), tokenizer, 3, **limits)
    counter, system, prefixes = TokenCounter(model), list(range(10, 80)), set()
    contexts = [[*system, *[first] * 9] for first in (3, 3, 4, 4)]
    with policy.session() as session:
        for turn in range(20):
            batch = policy(stack(map(row, contexts)))
            ended = [
                [*one, *new["tokens", "response"].tolist()] for one, new in zip(contexts, batch, strict=True)
            ]
            contexts = [[*one, 90, 91 + turn] for one in ended]
    prefixes = {tuple(one[:end]) for one in ended for end in range(1, len(one))}
    # Two rows of a group may sample the same first token, which each then runs.
    assert len(prefixes) <= sum(counter.passes) <= len(prefixes) + 2
    assert session.usage.prefilled == 70 + 2 * 9 + 19 * 4 * 2
    assert_sampler_is_exact(model, batch)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_later_turns_are_exact(name, tokenizer):
    batch = SyncLLMCollector(
        make_env(tokenizer, turns=4), fixed_length(model := tiny_model(name), tokenizer)
    ).next()
    assert batch["turn"].max() >= 1
    assert_sampler_is_exact(model, batch)


def test_no_keys_outlive_their_batch(model, tokenizer):
    for batch in itertools.islice(
        SyncLLMCollector(make_env(tokenizer, turns=4), fixed_length(model, tokenizer)), 3
    ):
        assert_sampler_is_exact(model, batch)
        model.model.layers[0].self_attn.k_proj.weight.data.neg_()


@pytest.mark.parametrize("name", ["gpt2", "qwen3_moe", "lfm2", "granitemoehybrid"])
def test_weights_that_are_cast_ahead_give_the_bits_that_autocast_gives(name, tokenizer, monkeypatch):
    model, prompts = use_mixed_precision(tiny_model(name)), [[3, 4, 5], [6, 7]]
    cast, weights = autocast_weights(model), dict(model.named_parameters())
    assert sum(weights[one].numel() for one in cast) > 0.25 * model.num_parameters()
    ahead = fixed_length(model, tokenizer)(stack(map(row, prompts)))
    assert all(weight is weights[name] for name, weight in model.named_parameters())
    monkeypatch.setattr("torchrl_llm.modules.model.casting.autocast_weights", lambda model: [])
    as_needed = fixed_length(model, tokenizer)(stack(map(row, prompts)))
    assert torch.equal(ahead["log_probs", "response"], as_needed["log_probs", "response"])
