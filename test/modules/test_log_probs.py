import copy
import random

import numpy as np
import pytest
import torch
from helpers import (
    ARCHITECTURES,
    PADDED,
    TensorSizes,
    TokenCounter,
    assert_scorer_is_exact,
    fixed_logits_model,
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
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from torchrl_llm import compute_log_probs
from torchrl_llm.modules.attention.tree import PrefixTree
from torchrl_llm.modules.capabilities import find_capabilities


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_log_probs_and_gradients_match_a_plain_forward_pass(name):
    model = tiny_model(name)
    assert find_capabilities(model).packed == (name not in PADDED)
    assert find_capabilities(model).logit_map is not None
    for seed, limits in enumerate(
        [{}, {"micro_batch_size": 1}, {"micro_batch_size": 3}, {"micro_batch_tokens": 40}]
    ):
        assert_scorer_is_exact(model, random_tree_rows(random.Random(seed), 10), **limits)


@settings(max_examples=25)
@given(
    st.integers(0, 10**6), st.integers(1, 12), st.none() | st.integers(1, 12), st.none() | st.integers(1, 90)
)
def test_any_tree_and_any_micro_batch_is_exact(seed, count, size, tokens):
    rows = random_tree_rows(random.Random(seed), count, vocabulary=6)
    assert_scorer_is_exact(tiny_model("gemma2"), rows, micro_batch_size=size, micro_batch_tokens=tokens)


@given(
    st.lists(st.lists(st.sampled_from([0, 1, 256, 70000]), min_size=1, max_size=6), min_size=1, max_size=8)
)
def test_the_tree_holds_each_distinct_prefix_once(sequences):
    tree = PrefixTree([np.array(sequence) for sequence in sequences])
    assert len(tree.tokens) == len({tuple(s[: end + 1]) for s in sequences for end in range(len(s))})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(sequence)))
    assert sorted(n for branch in tree.branches for n in branch.path[branch.shared :]) == list(
        range(len(tree.tokens))
    )


@pytest.mark.parametrize("kept_tokens", [0, 15, 1000])
@pytest.mark.parametrize("name", ["llama", "gemma2", "phi"])
def test_entropy_and_its_gradient_match_across_chunks(name, kept_tokens, monkeypatch):
    monkeypatch.setattr("torchrl_llm.modules.model.scores._KEPT_LOGITS", kept_tokens * 260)
    monkeypatch.setattr("torchrl_llm.modules.model.scores._CHUNK_LOGITS", 1)
    monkeypatch.setattr("torchrl_llm.modules.model.scores._MIN_CHUNK_TOKENS", 7)
    model, rows = tiny_model(name), random_tree_rows(random.Random(1), 8)
    log_probs, entropies = map(torch.cat, compute_log_probs(model, stack(rows), return_entropy=True))
    (log_probs.sum() + entropies.square().sum()).backward()
    gradient = take_gradient(model)
    expected = torch.cat([plain_entropy(model, one) for one in rows])
    (sum(plain_log_probs(model, one).sum() for one in rows) + expected.square().sum()).backward()
    torch.testing.assert_close(entropies, expected.float(), atol=1e-4, rtol=0)
    assert relative_error(gradient, take_gradient(model)) < 1e-4


def test_a_prompt_goes_through_the_model_once_a_group(model):
    counter = TokenCounter(model)
    rows = groups(3)
    random.Random(0).shuffle(rows)
    compute_log_probs(model, stack(rows))
    assert counter.passes == [3 * (20 + 4 * 5)]


def test_five_rows_in_micro_batches_of_two_are_two_two_and_one(model):
    counter = TokenCounter(model)
    scores = compute_log_probs(model, stack(groups(5, size=1, prompt=5)), micro_batch_size=2)
    assert counter.passes == [20, 20, 10]
    assert [len(score) for score in scores] == [6] * 5


def test_a_token_budget_cuts_between_groups_and_lets_a_long_row_through(model):
    counter = TokenCounter(model)
    compute_log_probs(model, stack([*groups(3), row([200] * 99, [4, 5])]), micro_batch_tokens=70)
    assert counter.passes == [40, 40, 40, 100]


def test_the_padded_path_counts_padding_against_the_budget():
    model = tiny_model("bloom")
    counter = TokenCounter(model)
    compute_log_probs(model, stack([row([3] * 30, [4]), row([3], [4]), row([5], [4])]), micro_batch_tokens=40)
    assert counter.passes == [30, 2]


def test_work_grows_linearly_with_the_packed_length(model):
    find_capabilities(model)

    def elements_made(count):
        with TensorSizes() as recorded:
            torch.cat(compute_log_probs(model, stack(groups(count)), micro_batch_size=10**6)).sum().backward()
        return sum(recorded.sizes)

    assert elements_made(64) < 8 * elements_made(8)


def test_logits_never_exist_whole():
    model, rows = tiny_model(vocab_size=40_000), groups(4, size=8, response=64)
    find_capabilities(model)
    with TensorSizes() as recorded:
        torch.cat(compute_log_probs(model, stack(rows), micro_batch_size=32)).sum().backward()
    assert max(recorded.sizes) <= 32 * 64 * 40_000 / 4


def test_temperature_scales_every_token_the_first_included():
    (scores,) = compute_log_probs(fixed_logits_model([1.0, 0.0]), row([9], [3, 3], temperature=0.5))
    assert scores.tolist() == pytest.approx([-0.1269, -0.1269], abs=1e-4)


def test_a_small_gap_between_large_logits_survives_bf16():
    model = tiny_model("phi", tie_word_embeddings=True).bfloat16()
    with torch.no_grad():
        model.model.final_layernorm.weight.zero_()
        model.model.final_layernorm.bias.zero_()[:2] = 1
        model.lm_head.weight[3:5, :2] = torch.tensor([[20.0, 0.0], [20.0, 0.05]])
    low, high = compute_log_probs(model, stack([row([9], [3]), row([9], [4])]))
    assert (high - low).item() == pytest.approx(0.05, abs=1e-3)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
@pytest.mark.parametrize("name", ["gpt2", "openai-gpt", "opt"])
def test_dropout_is_off_while_checkpointing_stays_on(name, checkpointing):
    rates = {"dropout": 0.5, "ffn_dim": 32} if name == "opt" else {"resid_pdrop": 0.5, "attn_pdrop": 0.5}
    model, rows = tiny_model(name, **rates), groups(2)
    torch.cat([plain_log_probs(model, one) for one in rows]).sum().backward()
    expected = take_gradient(model)
    checkpointed = checkpointing is not None and model.supports_gradient_checkpointing
    if checkpointed:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=checkpointing)
    find_capabilities(model.train())
    calls = []
    first_norm = next(
        m for key, m in model.named_modules() if ".0." in key and isinstance(m, torch.nn.LayerNorm)
    )
    first_norm.register_forward_hook(lambda *_: calls.append(1))

    total = torch.cat(compute_log_probs(model, stack(rows))).sum()
    assert all(module.training for module in model.modules())
    total.backward()
    assert len(calls) == (2 if checkpointed else 1)
    assert relative_error(take_gradient(model), expected) < 1e-4
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["q_proj", "lm_head"]])
def test_lora_is_exact_also_on_the_head(targets):
    model = get_peft_model(
        tiny_model("qwen3"), LoraConfig(target_modules=targets, init_lora_weights=False)
    ).eval()
    assert find_capabilities(model).packed
    assert_scorer_is_exact(model, random_tree_rows(random.Random(0), 8))


def test_the_model_works_as_before_afterwards(model, tmp_path):
    ids = torch.tensor([[5, 6, 7]])
    before, config = (
        model.generate(ids, max_new_tokens=5, do_sample=False),
        copy.deepcopy(model.config.to_dict()),
    )
    compute_log_probs(model, stack(groups(1)))

    def fail(*_):
        raise RuntimeError("midway")

    with model.model.norm.register_forward_hook(fail), pytest.raises(RuntimeError, match="midway"):
        compute_log_probs(model, stack(groups(1)))
    assert model.config.to_dict() == config
    assert torch.equal(model.generate(ids, max_new_tokens=5, do_sample=False), before)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded.generate(ids, max_new_tokens=5, do_sample=False), before)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gpt2", {"n_positions": 32}, "no positions"),
        ("doge", {"keep_window_size": 32}, "later tokens"),
        (
            "llama",
            {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            "RoPE",
        ),
        (
            "phi3",
            {
                "original_max_position_embeddings": 32,
                "rope_parameters": {
                    "rope_type": "longrope",
                    "short_factor": [1.0] * 4,
                    "long_factor": [4.0] * 4,
                },
            },
            "RoPE",
        ),
    ],
)
def test_lengths_past_a_switch_or_the_last_position_are_refused(name, settings, cause):
    model = tiny_model(name, **settings)
    assert_scorer_is_exact(model, [row(list(range(3, 33)), [4, 5]), row(list(range(3, 33)), [6])])
    with pytest.raises(ValueError, match=f"33 tokens.*allows 32.*{cause}"):
        compute_log_probs(model, row([3] * 30, [4, 5, 6]))


def test_empty_batches_and_responses_give_empty_results(model):
    assert compute_log_probs(model, stack([])) == []
    assert [len(s) for s in compute_log_probs(model, stack([row([3], []), row([3, 4], [5])]))] == [0, 1]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (row([], [4]), "empty prompt"),
        (row([3]), "no .*response"),
        (row([3], [-100]), "outside the model's vocabulary"),
        (row([260], [4]), "outside the model's vocabulary"),
        (row([[3, 4]], [4]), "1-D token ids"),
        (row([3], [4], temperature=-1.0), "temperature"),
        (row([3], [4], media=[1.0]), "media"),
    ],
)
def test_bad_rows_are_refused_with_the_cause(model, bad, cause):
    with pytest.raises((ValueError, KeyError), match=cause):
        compute_log_probs(model, stack([bad]))


def test_a_model_that_is_not_causal_is_refused():
    with pytest.raises(ValueError, match="causal"):
        compute_log_probs(tiny_model("bert"), row([3], [4]))


def test_long_prompts_and_long_episodes_stay_shared_by_default(model):
    counter, tokens = TokenCounter(model), [random.Random(index).randrange(3, 260) for index in range(2400)]
    with torch.no_grad():
        compute_log_probs(model, stack(groups(1, size=8, prompt=1800, response=128)))
        turns = stack(row(tokens[: end - 50], tokens[end - 50 : end]) for end in range(100, 2401, 100))
        compute_log_probs(model, turns, micro_batch_tokens=500)
    assert counter.passes == [1800 + 8 * 127, 2399]


def saved_for_backward(model, rows, **limits):
    find_capabilities(model)
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        compute_log_probs(model, stack(rows), **limits)
    return list(saved.values())


def test_many_branches_on_a_long_prompt_keep_no_copies_of_its_keys(model):
    few, many = groups(1, size=2, prompt=300, response=65), groups(1, size=64, prompt=300, response=3)
    sizes = [sum(tensor.numel() for tensor in saved_for_backward(model, rows)) for rows in (few, many)]
    assert sizes[1] < 1.1 * sizes[0]
    assert_scorer_is_exact(model, many[:12])


def test_the_log_probs_kept_for_the_backward_pass_are_bounded():
    rows = groups(4, size=8, response=128)
    saved = saved_for_backward(tiny_model(vocab_size=40_000), rows, micro_batch_size=32)
    assert 0 < sum(tensor.numel() for tensor in saved if tensor.shape[-1:] == (40_000,)) <= 1 << 26


def test_a_bf16_head_is_not_kept_in_fp32_for_each_micro_batch():
    saved = saved_for_backward(tiny_model().bfloat16(), groups(2), micro_batch_size=1)
    assert [tensor.dtype for tensor in saved if tensor.shape == (260, 32)] == [torch.bfloat16]


def test_a_hook_that_is_added_to_the_head_later_counts(model):
    find_capabilities(model)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + torch.arange(260) / 100)
    assert_scorer_is_exact(model, groups(1))


def test_adapters_that_a_probe_cannot_judge_are_refused(model):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], alora_invocation_tokens=[7, 8])
    with pytest.raises(ValueError, match="certain tokens switch on"):
        compute_log_probs(get_peft_model(model, config), row([3], [4]))
