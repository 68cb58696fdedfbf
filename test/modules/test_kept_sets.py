"""Scoring over the tokens that the sampler kept, on each path through the model and its head."""

import random

import pytest
import torch
from helpers import (
    TensorSizes,
    TokenCounter,
    assert_scorer_is_exact,
    groups,
    plain_entropy,
    plain_log_probs,
    random_tree_rows,
    relative_error,
    row,
    stack,
    take_gradient,
    tiny_model,
)
from kept_cases import truncate, use_kept_sets, with_sets
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from torchrl_llm import TransformersPolicy, compute_log_probs, use_cpu_kernels, use_mixed_precision
from torchrl_llm.modules.capabilities import find_capabilities


@pytest.fixture(autouse=True)
def _references_use_kept_sets(monkeypatch):
    use_kept_sets(monkeypatch)


def make_model(name):
    if name == "own logits":
        adapter = LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        model = get_peft_model(tiny_model("qwen3"), adapter).eval()
    else:
        model = tiny_model(name)
    if name == "phi":
        torch.nn.init.normal_(model.lm_head.bias)
    assert (find_capabilities(model).logit_map is None) == (name == "own logits")
    return model


@pytest.mark.parametrize("name", ["llama", "gemma2", "granite", "phi", "lfm2", "bloom", "own logits"])
def test_log_probs_entropies_and_their_gradient_match_the_formula(name, monkeypatch):
    # Some chunks then take a few rows of the head, and others all of it.
    monkeypatch.setattr("torchrl_llm.modules.model.scores._CHUNK_LOGITS", 1)
    monkeypatch.setattr("torchrl_llm.modules.model.scores._MIN_CHUNK_TOKENS", 5)
    model, rng = make_model(name), random.Random(1)
    rows = truncate(random_tree_rows(rng, 10), rng, sizes=(1, 1, 2, 2, 3, 5, 9, 260))
    expected = [torch.cat([of(model, one) for one in rows]) for of in (plain_log_probs, plain_entropy)]
    weights = torch.randn(2, len(expected[0]))
    (torch.stack(expected) * weights).sum().backward()
    gradient = take_gradient(model)
    for limits in ({}, {"micro_batch_size": 3}):
        scores = compute_log_probs(model, stack(rows), return_entropy=True, **limits)
        ((scores := torch.stack([torch.cat(one) for one in scores])) * weights).sum().backward()
        torch.testing.assert_close(scores, torch.stack(expected).float(), atol=1e-4, rtol=0)
        assert relative_error(take_gradient(model), gradient) < 1e-4


def test_one_token_in_one_context_is_scored_over_each_rows_own_set(model):
    rows = [with_sets(row([3], [4]), [one]) for one in ([4, 5], [5, 4], [4, 6], [4, 5, 6], [4, 0], [4])]
    assert_scorer_is_exact(model, [*rows, row([3], [4])])
    assert compute_log_probs(model, rows[-1])[0].item() == 0


def test_responses_may_begin_within_a_kept_prefix(model):
    rows = [row([3] * 30, [*range(5, 25), last, 9]) for last in range(30, 34)]
    counter = TokenCounter(model)
    assert_scorer_is_exact(model, truncate(rows, random.Random(0)), micro_batch_size=2)
    assert counter.passes[:3] == [50, 2, 2]


@pytest.mark.parametrize(
    "settings", [{"top_k": 1}, {"top_k": 260}, {"top_k": 999}, {"top_k": 20, "top_p": 0.6}]
)
def test_the_ratio_is_1_and_the_sets_stay_the_samplers_after_the_weights_move(settings, model, tokenizer):
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=8, temperature=0.7, seed=0, **settings)
    batch = policy(stack(row(prompt) for prompt in [[3] * 9, [4, 5]] * 2))
    sampled = torch.cat([one["log_probs", "response"] for one in batch])
    torch.testing.assert_close(torch.cat(compute_log_probs(model, batch)), sampled, atol=1e-4, rtol=0)
    moved = tiny_model(seed=1)
    with torch.no_grad():
        for rows in (batch, batch.exclude("top_k", "top_p", "kept")):
            expected = torch.cat([plain_log_probs(moved, one) for one in rows]).float()
            torch.testing.assert_close(torch.cat(compute_log_probs(moved, rows)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("cast", [use_mixed_precision, torch.nn.Module.bfloat16])
def test_in_bf16_a_set_renormalises_the_very_logits_of_a_plain_row(cast, model):
    model, ids = cast(model), [9, 200, 31]
    rows = [with_sets(row([3, 4], [9]), [ids]), *(row([3, 4], [one]) for one in ids)]
    truncated, *plain = compute_log_probs(model, stack(rows))
    expected = torch.cat(plain).log_softmax(0)[0]
    assert truncated.item() == pytest.approx(expected.item(), abs=1e-5)
    truncated.sum().backward(retain_graph=True)
    gradient = take_gradient(model)
    expected.backward()
    assert relative_error(gradient, take_gradient(model)) < 0.02


def test_small_sets_cost_a_small_share_of_the_heads_work_and_memory():
    # Torch counts only its own operations.
    model, costs = use_cpu_kernels(tiny_model(vocab_size=20_000), "torch"), []
    find_capabilities(model)
    plain = groups(1, size=4, response=64)
    truncated = [truncate([one.clone()], random.Random(0), vocabulary=20_000)[0] for one in plain]
    for rows in (plain, truncated):
        with TensorSizes() as recorded, FlopCounterMode(display=False) as counter:
            torch.cat(compute_log_probs(model, stack(rows))).sum().backward()
        costs.append((counter.get_total_flops(), max(recorded.sizes)))
    assert costs[1][0] < costs[0][0] / 10
    assert costs[1][1] == model.lm_head.weight.numel() < costs[0][1] / 10


def good_row():
    return with_sets(row([3], [4, 5]), [[4, 7], [8, 5, 9]])


@pytest.mark.parametrize(
    ("key", "values", "cause"),
    [
        (("kept", "counts"), [2, 2], "don't add up.*comes to 4.*has 5 ids"),
        (("kept", "counts"), [2, 4], "don't add up.*comes to 6"),
        (("kept", "counts"), [5, 0], "has 0, but a draw"),
        (("kept", "counts"), [2.0, 3.0], "integers"),
        (("kept", "tokens"), [[4, 7, 8, 5, 9]], "1-D"),
        (("kept", "tokens"), [4, 7, 8, 5, 260], "kept.*260 is outside the model's vocabulary"),
        (("kept", "tokens"), [4, -1, 8, 5, 9], "-1, which is outside"),
        (("kept", "tokens"), [4, 7, 8, 5, 8], "token 1 has the id 8 twice"),
        (("tokens", "response"), [4, 7], "token 1, the id 7, is not in its kept set"),
        (("tokens", "response"), [4], "2 values for 1 response token"),
    ],
)
def test_bad_sets_are_refused_with_the_cause(key, values, cause, model):
    with pytest.raises(ValueError, match=cause):
        compute_log_probs(model, good_row().set(key, torch.tensor(values)))


def test_truncated_rows_without_their_sets_are_refused(model, tokenizer):
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=2)
    rows = [
        policy.variant(temperature=1, for_training=False, **one)(row([3]))
        for one in ({"top_k": 5}, {"top_p": 0.5})
    ]
    for one in (*rows, good_row().exclude("top_k", "top_p", ("kept", "counts"))):
        with pytest.raises(ValueError, match=r"has no \('kept'.*for_training=False"):
            compute_log_probs(model, one)
