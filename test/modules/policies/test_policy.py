import copy

import numpy as np
import pytest
import torch
from helpers import (
    ARCHITECTURES,
    EOS,
    TokenCounter,
    assert_sampler_is_exact,
    fixed_logits_model,
    row,
    stack,
    tiny_model,
)
from policy_contract import PolicyContract, contract_model
from scipy.stats import chisquare
from tensordict import TensorDict
from transformers import GenerationConfig, TopKLogitsWarper, TopPLogitsWarper

from torchrl_llm import TransformersPolicy, compute_log_probs
from torchrl_llm.modules.decoding.paged import PagedDecoder
from torchrl_llm.modules.policies.requests import Distribution
from torchrl_llm.modules.policies.sampling import Draws

LONG, SHORT, BRANCH = list(range(3, 23)), [30, 31, 32], [*range(3, 13), 40]


def sample(model, tokenizer, prompts, **options):
    options = {"max_new_tokens": 12, "seed": 0, **options}
    return TransformersPolicy(model, tokenizer, **options)(stack(row(prompt) for prompt in prompts))


def responses(batch):
    return [one["tokens", "response"].tolist() for one in batch]


def stopping_often(model):
    model.generation_config.eos_token_id = list(range(2, 260, 12))
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_log_probs_match_a_plain_forward_pass_while_rows_leave(name, tokenizer):
    model = stopping_often(tiny_model(name))
    batch = sample(
        model, tokenizer, [LONG, SHORT, BRANCH, [7]] * 3 + [LONG], max_new_tokens=20, temperature=0.8
    )
    assert len({len(response) for response in responses(batch)}) > 3
    assert_sampler_is_exact(model, batch)


def test_long_responses_outgrow_the_first_cache(tokenizer):
    model = tiny_model("gemma2")
    batch = sample(model, tokenizer, [LONG, LONG, SHORT], max_new_tokens=150, ignore_eos=True)
    assert [len(response) for response in responses(batch)] == [150] * 3
    assert_sampler_is_exact(model, batch)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize(
    "limits", [{"micro_batch_size": 1}, {"micro_batch_size": 3}, {"micro_batch_tokens": 60}]
)
def test_limits_on_rows_in_flight_do_not_change_the_samples(name, limits, tokenizer):
    model, prompts = stopping_often(tiny_model(name)), [LONG] * 5 + [SHORT] * 2 + [BRANCH]
    assert responses(sample(model, tokenizer, prompts, **limits)) == responses(
        sample(model, tokenizer, prompts)
    )


def test_a_group_is_prefilled_once_and_finished_rows_leave(model, tokenizer):
    counter = TokenCounter(stopping_often(model))
    lengths = [len(response) for response in responses(sample(model, tokenizer, [LONG, SHORT] * 4))]
    assert counter.passes == [23] + [
        sum(length > step for length in lengths) for step in range(1, max(lengths))
    ]


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("limits", [{"micro_batch_size": 3}, {"micro_batch_tokens": 20 + 3 * 2}])
def test_a_group_larger_than_the_bound_is_still_prefilled_once(name, limits, tokenizer):
    counter = TokenCounter(model := tiny_model(name))
    sample(model, tokenizer, [LONG] * 8, max_new_tokens=2, ignore_eos=True, **limits)
    assert counter.passes == [20, 3, 3, 2]


def test_a_prompts_keys_are_held_once_a_group(model, tokenizer, monkeypatch):
    held, advance = [], PagedDecoder.advance

    def recording(decoder, *arguments):
        logits = advance(decoder, *arguments)
        held.append(len(decoder._tree.pages) * decoder._pool.page_bytes)
        return logits

    monkeypatch.setattr(PagedDecoder, "advance", recording)
    sizes = []
    for length in (128, 256):
        sample(model, tokenizer, [[5] * length] * 8, max_new_tokens=2, ignore_eos=True)
        sizes.append(held[-1])
    layers, keys_and_values, heads, width = 2, 2, 2, 8
    assert sizes[1] - sizes[0] == 128 * layers * keys_and_values * heads * width * 4


def test_samples_follow_the_plain_softmax_whatever_the_checkpoint_says(tokenizer):
    model = fixed_logits_model(torch.tensor([0.5, 0.3, 0.2]).log().tolist())
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=1, repetition_penalty=5.0, temperature=0.1
    )
    tokens = torch.tensor(responses(sample(model, tokenizer, [[3]] * 200, max_new_tokens=20)))
    counts = tokens.flatten().bincount()
    assert counts[:3].sum() == 0
    assert chisquare(counts[3:], [2000, 1200, 800]).pvalue > 0.01


def test_sampler_and_learner_agree_on_the_temperature(tokenizer):
    model = fixed_logits_model([1.0, 0.0])
    batch = sample(model, tokenizer, [[9]] * 4, temperature=0.5)
    for one, scored in zip(batch, compute_log_probs(model, batch), strict=True):
        expected = [-0.1269 if token == 3 else -2.1269 for token in one["tokens", "response"]]
        assert one["log_probs", "response"].tolist() == pytest.approx(expected, abs=1e-4)
        assert scored.tolist() == pytest.approx(expected, abs=1e-4)


def choose(logits, uniforms):
    draws = Draws([Distribution(1.0)] * len(logits), np.array(uniforms)[:, None], logits.device)
    return [token for token, _, _ in draws(logits)[1]]


def test_the_search_reaches_rare_tokens_and_never_impossible_ones():
    logits = torch.tensor([[-torch.inf, 0.0, -20.0, -torch.inf]] * 2)
    assert choose(logits, [0.0, 1 - 2**-53]) == [1, 2]


@pytest.mark.parametrize("vocabulary", [5, 256, 1000])
def test_the_search_equals_one_over_the_whole_distribution(vocabulary):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(500, vocabulary, generator=generator)
    logits[:, vocabulary // 5 : vocabulary * 3 // 5] = -torch.inf
    uniforms = torch.rand(500, 1, generator=generator, dtype=torch.float64)
    expected = torch.searchsorted(logits.double().softmax(-1).cumsum(-1), uniforms, right=True)
    assert choose(logits, uniforms.flatten().tolist()) == expected.flatten().tolist()


def test_each_row_of_a_batch_is_truncated_as_transformers_would():
    kinds = [
        (0.7, 20, 0.8),
        (1.0, 3, 1.0),
        (1.3, None, 0.9),
        (1.0, None, 1.0),
        (0.5, 5000, 0.01),
        (1.0, 900, 1.0),
    ]
    distributions = [Distribution(*kind, records=kind[1] is not None) for kind in kinds] * 20
    logits = 2 * torch.randn(len(distributions), 1000, generator=torch.Generator().manual_seed(0))
    logits[:, 700:] = -torch.inf
    uniforms = np.random.default_rng(0).random((len(logits), 1))
    _, drawn = Draws(distributions, uniforms, logits.device)(logits)
    for scores, one, uniform, (token, log_prob, kept) in zip(
        logits.double(), distributions, uniforms, drawn, strict=True
    ):
        scores = TopKLogitsWarper(one.top_k or 1000)(None, scores[None] / one.temperature)
        expected = TopPLogitsWarper(one.top_p)(None, scores)[0].log_softmax(-1)
        assert token == torch.searchsorted(expected.exp().cumsum(0), uniform[0], right=True)
        assert log_prob == pytest.approx(float(expected[token]), abs=1e-5)
        assert (
            kept is None
            if one.top_k is None
            else sorted(kept) == expected.isfinite().nonzero()[:, 0].tolist()
        )


def test_top_p_alone_announces_its_cap_which_evaluation_goes_without(tokenizer):
    model = tiny_model(vocab_size=2000, initializer_range=0.001)
    with pytest.warns(UserWarning, match="top_p=0.9 comes with top_k=512"):
        policy = TransformersPolicy(model, tokenizer, max_new_tokens=2, top_p=0.9, ignore_eos=True, seed=0)
    capped = policy(row(SHORT))
    assert (capped["top_k"], capped["kept", "counts"].tolist()) == (512, [461, 461])
    assert capped["log_probs", "response"].neg().exp().tolist() == pytest.approx([461] * 2, rel=0.05)
    whole = policy.variant(temperature=1, top_p=0.9, for_training=False)(capped)
    assert "kept" not in whole
    assert whole["log_probs", "response"].neg().exp().tolist() == pytest.approx([1800] * 2, rel=0.05)
    assert "top_p" not in policy.variant(temperature=1)(whole)


def test_greedy_sampling_equals_generate(model, tokenizer):
    expected = model.generate(torch.tensor([LONG]), max_new_tokens=12, do_sample=False)[0, len(LONG) :]
    batch = sample(model, tokenizer, [LONG], temperature=0)
    assert responses(batch) == [expected.tolist()]
    assert_sampler_is_exact(model, batch)


def test_the_stop_token_is_kept_although_it_is_the_pad_token(tokenizer):
    model = fixed_logits_model([0.0])
    with torch.no_grad():
        model.lm_head.bias[EOS] = 0
    for one in sample(model, tokenizer, [SHORT] * 4, max_new_tokens=30):
        *said, last = one["tokens", "response"].tolist()
        assert (last, one["finish_reason"], one["text", "response"]) == (EOS, "stop_token", "!" * len(said))
        assert one["log_probs", "response"].tolist() == pytest.approx([-0.6931] * (len(said) + 1), abs=1e-4)
    ignoring = sample(model, tokenizer, [SHORT], max_new_tokens=30, ignore_eos=True)
    assert len(responses(ignoring)[0]) == 30
    assert EOS in responses(ignoring)[0]
    assert ignoring[0]["finish_reason"] == "length"


def test_a_stop_string_may_span_tokens(tokenizer):
    batch = sample(
        fixed_logits_model([0.0, 0.0, 0.0]), tokenizer, [SHORT] * 8, max_new_tokens=400, stop=["!#!"]
    )
    for one in batch:
        text = one["text", "response"]
        assert (one["finish_reason"], text.index("!#!")) == ("stop_string", len(text) - 3)
        assert tokenizer.decode(one["tokens", "response"]) == text


def test_the_generator_is_the_policys_own(model, tokenizer):
    state = torch.get_rng_state()
    first = responses(sample(model, tokenizer, [SHORT] * 4))
    assert torch.equal(state, torch.get_rng_state())
    assert len(set(map(tuple, first))) == 4
    assert first == responses(sample(model, tokenizer, [SHORT] * 4))
    assert first != responses(sample(model, tokenizer, [SHORT] * 4, seed=1))


def test_copies_of_an_unseeded_policy_sample_differently(model, tokenizer):
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=8)
    workers = [copy.deepcopy(policy) for _ in range(2)]
    assert responses(workers[0](stack([row(SHORT)]))) != responses(workers[1](stack([row(SHORT)])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_update_in_place_is_seen_without_notice(model, tokenizer, dtype):
    policy = TransformersPolicy(model.to(dtype), tokenizer, max_new_tokens=4, seed=0)
    policy(stack([row(SHORT)]))
    model.lm_head.weight.data.zero_()
    log_probs = policy(stack([row(SHORT)]))[0]["log_probs", "response"]
    torch.testing.assert_close(log_probs, torch.full_like(log_probs, 1 / 260).log())


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_dense_batches_of_any_shape_are_taken(model, tokenizer, shape):
    batch = TensorDict({("tokens", "prompt"): torch.tensor(SHORT).expand(*shape, 3)}, shape)
    result = TransformersPolicy(stopping_often(model), tokenizer, max_new_tokens=20, seed=0)(batch)
    assert result.shape == shape
    assert len(compute_log_probs(model, result)) == batch.numel()


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"top_p": 0},
        {"top_p": 1.5},
        {"min_p": 0.1},
        {"temprature": 1},
        {"temperature": -1},
        {"max_new_tokens": 0},
        {"stop": [""]},
        {"micro_batch_size": 0},
    ],
)
def test_bad_options_are_refused_by_name(model, tokenizer, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        TransformersPolicy(model, tokenizer, **{"max_new_tokens": 4, **options})


def test_bad_input_is_refused_with_the_cause(model, tokenizer):
    with pytest.raises(ValueError, match="empty"):
        sample(model, tokenizer, [[]])
    with pytest.raises(ValueError, match="max_new_tokens come to 259 tokens"):
        sample(tiny_model("gpt2"), tokenizer, [SHORT], max_new_tokens=256)
    sample(model, tokenizer, [SHORT])
    model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        sample(model, tokenizer, [SHORT])


class TestTheContract(PolicyContract):
    @pytest.fixture
    def base_policy(self, tokenizer):
        return TransformersPolicy(contract_model(), tokenizer, max_new_tokens=1)
