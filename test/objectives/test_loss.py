"""Values and gradients against formulas, and their independence of batching."""

import copy
import random

import pytest
import torch
from helpers import (
    EOS,
    TokenCounter,
    plain_entropy,
    plain_log_probs,
    relative_error,
    row,
    stack,
    take_gradient,
    tiny_model,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from loss_cases import OBJECTIVES, expected_terms, flat, make_episodes, total
from peft import LoraConfig, get_peft_model

from torchrl_llm import FullSequences, GRPOLoss, ImportanceCorrection
from torchrl_llm.objectives.objectives import cispo

TERMS = {
    "none": {},
    "kl_to_ref": {"kl_to_ref_coeff": 0.3},
    "kl_to_inference": {"kl_to_inference_coeff": 0.2},
    "entropy": {"entropy_coeff": 0.1},
    "likelihood": {"likelihood_coeff": 0.5},
    "dual_clip": {"dual_clip": 1.1},
    **{
        f"{level}_{mode}": {"correction": ImportanceCorrection(level=level, mode=mode, low=0.8, high=1.3)}
        for level in ("token", "episode")
        for mode in ("truncate", "mask")
    },
}
CASES = [
    (name, term)
    for name in OBJECTIVES
    for term in TERMS
    if (name, term) not in [("cispo", "dual_clip"), ("sapo", "dual_clip")]
]


def on_policy(model, prompt, response, advantage, **others):
    one = row(prompt, response, advantage=[[advantage]], **others)
    with torch.no_grad():
        one["log_probs", "response"] = plain_log_probs(model, one).float()
    return one


@pytest.mark.parametrize(("objective", "term"), CASES)
def test_loss_and_gradient_match_the_formula(model, objective, term):
    episodes = make_episodes(model, random.Random(3), 10)
    precise = copy.deepcopy(model).double()
    expected = expected_terms(precise, episodes, objective, **TERMS[term])
    total(expected).backward()
    loss = GRPOLoss(model, objective=objective, **TERMS[term])
    output = loss(stack(flat(episodes)))
    total(output).backward()

    assert {name for name, value in output.items() if value.requires_grad} == set(expected)
    assert set(output.keys()) == set(loss.out_keys)
    for name, value in expected.items():
        assert output[name].item() == pytest.approx(value.item(), rel=1e-4, abs=1e-7)
    assert relative_error(take_gradient(model), take_gradient(precise)) < 1e-5


@pytest.fixture(scope="module")
def unchanged_model():
    return tiny_model()


@pytest.mark.parametrize(("objective", "term"), CASES)
@settings(max_examples=4)
@given(seed=st.integers(0, 10**6))
def test_any_micro_batch_gives_the_whole_batchs_gradient(unchanged_model, objective, term, seed):
    rng, model = random.Random(f"{objective}{term}{seed}"), unchanged_model
    model.zero_grad()
    rows = flat(make_episodes(model, rng, rng.randint(2, 5), most_turns=rng.choice([2, 9])))
    whole = GRPOLoss(model, objective=objective, micro_batch_size=len(rows), **TERMS[term])(stack(rows))
    total(whole).backward()
    expected = take_gradient(model)

    rng.shuffle(rows)
    limits = {}
    for name in ("micro_batch", "forward_micro_batch"):
        limits |= rng.choice([{f"{name}_size": rng.randint(1, 7)}, {f"{name}_tokens": rng.randint(1, 60)}])
    output = GRPOLoss(model, objective=objective, **limits, **TERMS[term]).backward(stack(rows))
    assert relative_error(take_gradient(model), expected) < 1e-5
    assert not any(value.requires_grad for value in output.values())
    torch.testing.assert_close(output.to_dict(), whole.detach().to_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["llama", "lfm2", "bloom"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_stop_token_that_is_also_the_pad_token_is_seen_and_trained(name, is_padded):
    model = tiny_model(name)
    assert model.config.pad_token_id == EOS
    sequences = [([EOS, 5, EOS, 6], [7, 8, EOS]), ([EOS, 5], [EOS]), ([9], [EOS, 7, 7, EOS])]
    rows = [row(prompt, response, advantage=[[1.0]]) for prompt, response in sequences]
    for one in rows:
        one["log_probs", "response"] = plain_log_probs(model, one).detach().float()
    batch = stack(rows)
    if is_padded:
        batch = FullSequences(prompt_width=6, response_width=6, pad_token_id=EOS)(batch)
    assert GRPOLoss(model, objective="dapo").backward(batch)["scored_tokens"] == 8
    gradient = take_gradient(model)
    (-torch.cat([plain_log_probs(model, one) for one in rows]).mean()).backward()
    assert relative_error(gradient, take_gradient(model)) < 1e-5


@pytest.mark.parametrize("name", ["bloom", "lfm2"])
def test_the_padded_path_and_a_hybrid_give_the_same_gradient(name):
    model = tiny_model(name)
    episodes = make_episodes(model, random.Random(0), 6)
    options = {"likelihood_coeff": 0.5, "entropy_coeff": 0.1}
    GRPOLoss(model, objective="gspo", micro_batch_size=2, **options).backward(stack(flat(episodes)))
    gradient = take_gradient(model)
    total(expected_terms(model, episodes, "gspo", **options)).backward()
    assert relative_error(gradient, take_gradient(model)) < 1e-5


@pytest.mark.parametrize(
    ("aggregation", "expected"), [("token_mean", 3.5), ("episode_mean", 3), ("fixed_length", 14 / 2048)]
)
def test_aggregations_are_over_the_whole_batch(model, aggregation, expected):
    rows = [on_policy(model, [3], [4], -2.0), on_policy(model, [5], [4, 5, 6], -4.0)]
    output = GRPOLoss(model, aggregation=aggregation, micro_batch_size=1).backward(stack(rows))
    assert output["loss_objective"].item() == pytest.approx(expected, rel=1e-5)


def test_each_pass_has_its_own_size(model):
    rows = [on_policy(model, [3 + index], [4], 1.0) for index in range(7)]
    reference = tiny_model(seed=1)
    training, forward = TokenCounter(model), TokenCounter(reference)
    sizes = {"micro_batch_size": 3, "forward_micro_batch_tokens": 5}
    GRPOLoss(model, kl_to_ref_coeff=0.1, ref_model=reference, **sizes).backward(stack(rows))
    assert (training.passes, forward.passes) == ([3, 3, 1], [5, 2])


def test_only_an_episode_that_spans_micro_batches_takes_an_extra_pass(model):
    turns = [
        on_policy(model, [3 + turn], [4], 1.0, episode_id=0, turn=turn, done=turn == 2) for turn in range(3)
    ]
    batch, counter = stack([*turns, on_policy(model, [9], [4], 1.0)]), TokenCounter(model)
    for objective, size, passes in [("grpo", 2, [2, 2]), ("gspo", 4, [4]), ("gspo", 2, [3, 2, 2])]:
        counter.passes.clear()
        GRPOLoss(model, objective=objective, micro_batch_size=size, forward_micro_batch_size=9).backward(
            batch
        )
        assert counter.passes == passes


def test_zero_advantages_skip_the_model_unless_a_term_needs_them(model):
    batch = stack([on_policy(model, [3, 4], [5], 1.0), on_policy(model, [6, 7, 8], [9], 0.0)])
    counter = TokenCounter(model)
    GRPOLoss(model).backward(batch)
    skipping = take_gradient(model)
    GRPOLoss(model, objective=lambda new, old, advantage: -(new - old).exp() * advantage).backward(batch)
    assert relative_error(skipping, take_gradient(model)) < 1e-5
    GRPOLoss(model, entropy_coeff=0.1).backward(batch)
    assert counter.passes == [2, 5, 5]


@pytest.mark.parametrize("count", [0, 2])
def test_an_all_flat_or_empty_batch_gives_zero_gradients(model, count):
    batch = stack(on_policy(model, [3], [4], 0.0) for _ in range(count))
    counter, loss = TokenCounter(model), GRPOLoss(model)
    for run in (lambda: total(loss(batch)).backward(), lambda: loss.backward(batch)):
        model.zero_grad()
        run()
        assert all(
            parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters()
        )
    assert counter.passes == []
    assert all(value == 0 for value in loss(batch).values())


def test_metrics_are_means_over_response_tokens_only(model):
    shifts = torch.tensor([0.0, 0.5, -0.5, 0.1])
    for prompt in ([3], [3] * 40):
        one = on_policy(model, prompt, [4, 5, 6, 7], 1.0)
        one["ref_log_probs", "response"] = one["log_probs", "response"] + 1
        one["log_probs", "response"] = one["log_probs", "response"] - shifts
        output = GRPOLoss(model, kl_to_ref_coeff=1.0)(stack([one]))
        expected = {
            "clip_fraction": 0.25,
            "kl_to_ref": torch.e - 2,
            "kl_to_inference": (shifts.exp() - shifts - 1).mean(),
            "entropy": plain_entropy(model, one).mean().detach(),
            "ESS": shifts.exp().sum() ** 2 / (4 * (2 * shifts).exp().sum()),
            "log_prob_gap": 0.275,
            "scored_tokens": 4,
        }
        for name, value in expected.items():
            assert output[name].item() == pytest.approx(float(value), abs=1e-4), name


def test_the_gap_counts_only_rows_that_the_current_weights_sampled(model):
    rows = [
        on_policy(model, [3], [4], 1.0, policy_version=v, replayed=r)
        for v, r in [(2, False), (1, False), (2, True)]
    ]
    for one in rows[1:]:
        one["log_probs", "response"] -= 1
    loss = GRPOLoss(model)
    loss.policy_version = 2
    output = loss(stack(rows))
    assert (output["log_prob_gap"].item(), output["fresh_tokens"]) == (pytest.approx(0, abs=1e-5), 1)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("junk", [-200.0, -torch.inf, torch.nan])
def test_junk_at_an_untrained_position_changes_nothing(model, objective, junk):
    one = on_policy(model, [3], [4, 5, 6], 1.0).set("advantage", torch.tensor([1.0, 0.0, -2.0]))
    loss = GRPOLoss(model, objective=objective)
    clean, expected = loss.backward(one), take_gradient(model)
    one["log_probs", "response"][1] = junk
    one["ref_log_probs", "response"] = torch.full((3,), junk)
    assert loss.backward(one)["loss_objective"].item() == pytest.approx(
        clean["loss_objective"].item(), rel=1e-5
    )
    assert relative_error(take_gradient(model), expected) < 1e-5


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("gap", [100.0, -100.0])
def test_log_probs_far_apart_give_a_finite_loss_and_gradient(model, objective, gap):
    one = on_policy(model, [3], [4, 5], -1.0)
    one["ref_log_probs", "response"] = one["log_probs", "response"] + gap
    one["log_probs", "response"] = one["log_probs", "response"] - gap
    output = GRPOLoss(model, objective=objective, kl_to_ref_coeff=1, kl_to_inference_coeff=0.5).backward(one)
    assert all(value.isfinite() for value in output.values())
    assert 0 < take_gradient(model).norm() < torch.inf


def test_cispo_weights_the_gradient_by_the_capped_ratio():
    log_prob = torch.tensor([-2.0, -1.0, 0.0, 2.0], requires_grad=True)
    cispo(log_prob, torch.full((4,), -1.0), torch.ones(4))[0].sum().backward()
    assert log_prob.grad.tolist() == pytest.approx([-0.368, -1, -2.718, -5], abs=1e-3)


def test_with_dropout_the_kl_to_an_equal_reference_is_zero_and_the_ratio_one():
    model = tiny_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)
    one = on_policy(model, [3, 4], [5, 6, 7], 1.0)
    loss = GRPOLoss(model.train(), kl_to_ref_coeff=1, ref_model=copy.deepcopy(model))
    output = loss(one)
    assert output["kl_to_ref"] < 1e-9
    assert output["log_prob_gap"] < 1e-5
    assert len(list(loss.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_an_adapter_that_changed_its_base_needs_a_reference_of_its_own(start):
    model = get_peft_model(tiny_model(), LoraConfig(target_modules=["v_proj"], init_lora_weights=start))
    batch = stack(one.exclude("ref_log_probs") for one in flat(make_episodes(model, random.Random(0), 2)))
    GRPOLoss(model).backward(batch)
    with pytest.raises(ValueError, match="has changed the base weights"):
        GRPOLoss(model, kl_to_ref_coeff=0.5).backward(batch)
    assert GRPOLoss(model, kl_to_ref_coeff=0.5, ref_model=tiny_model()).backward(batch)["kl_to_ref"] < 1e-8


def test_with_lora_the_reference_is_the_model_without_its_adapter():
    model = get_peft_model(
        tiny_model(), LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    ).eval()
    episodes = make_episodes(model, random.Random(0), 4)
    batch = stack(one.exclude("ref_log_probs") for one in flat(episodes))
    output = GRPOLoss(model, kl_to_ref_coeff=0.5).backward(batch)
    gradient = take_gradient(model)
    for one in flat(episodes):
        one["ref_log_probs", "response"] = plain_log_probs(tiny_model(), one).detach()
    expected = expected_terms(model, episodes, kl_to_ref_coeff=0.5)
    total(expected).backward()
    assert output["loss_kl_to_ref"].item() == pytest.approx(expected["loss_kl_to_ref"].item(), rel=1e-4)
    assert relative_error(gradient, take_gradient(model)) < 1e-5


def test_prepare_fixes_the_proximal_policy_and_the_reference_in_a_copy(model):
    episodes, reference = make_episodes(model, random.Random(1), 5), tiny_model(seed=1)
    batch = stack(one.exclude("ref_log_probs", "proximal_log_probs") for one in flat(episodes))
    options = {"correction": ImportanceCorrection(), "kl_to_ref_coeff": 0.1}
    loss = GRPOLoss(model, ref_model=reference, **options)
    prepared = loss.prepare(batch)
    assert "proximal_log_probs" not in batch[0]
    loss.backward(batch)
    unprepared = take_gradient(model)
    loss.backward(prepared)
    assert relative_error(take_gradient(model), unprepared) < 1e-5

    with torch.no_grad():
        for one in flat(episodes):
            one["proximal_log_probs", "response"] = plain_log_probs(model, one)
            one["ref_log_probs", "response"] = plain_log_probs(reference, one)
        model.model.norm.weight.mul_(1.5)
    counter = TokenCounter(reference)
    assert loss.backward(prepared)["clip_fraction"] > 0
    gradient = take_gradient(model)
    total(expected_terms(model, episodes, **options)).backward()
    assert relative_error(gradient, take_gradient(model)) < 1e-5
    assert counter.passes == []


@pytest.mark.parametrize("objective", ["grpo", "gspo"])
@pytest.mark.parametrize("numbered", [True, False])
def test_an_episode_drawn_twice_counts_twice(model, objective, numbered):
    episodes = make_episodes(model, random.Random(5), 4)
    episodes += episodes[:2]
    assert len(episodes[0]) > 1
    rows = [one if numbered else one.exclude("turn") for one in flat(episodes)]
    GRPOLoss(model, objective=objective).backward(stack(rows))
    gradient = take_gradient(model)
    total(expected_terms(model, episodes, objective)).backward()
    assert relative_error(gradient, take_gradient(model)) < 1e-5


def test_a_repeat_is_told_without_turn_or_done(model):
    twice, once = (
        on_policy(model, [3], [4], -2.0, episode_id=0),
        on_policy(model, [3], [5], -8.0, episode_id=1),
    )
    assert GRPOLoss(model)(stack([twice, twice, once]))["loss_objective"].item() == pytest.approx(4, rel=1e-5)


def test_a_likelihood_mask_may_cover_the_whole_row(model):
    one = on_policy(model, [3, 4], [5], 0.0).set(("masks", "likelihood"), torch.ones(3, dtype=torch.bool))
    expected = -plain_log_probs(model, row([3], [4, 5])).mean().item()
    assert GRPOLoss(model, likelihood_coeff=1)(one)["loss_likelihood"].item() == pytest.approx(
        expected, rel=1e-5
    )


def test_the_lora_reference_leaves_frozen_adapter_weights_frozen():
    model = get_peft_model(tiny_model(), LoraConfig(target_modules=["v_proj"]))
    frozen = [p.requires_grad_(False) for name, p in model.named_parameters() if "lora_A" in name]
    GRPOLoss(model, kl_to_ref_coeff=0.1).backward(on_policy(model, [3], [4], 1.0))
    assert [parameter.requires_grad for parameter in frozen] == [False, False]


@pytest.mark.parametrize("name", ["entropy_coeff", "kl_to_ref_coeff", "clip_epsilon"])
def test_a_setting_that_is_assigned_later_is_said_to_have_no_effect(model, name):
    with pytest.warns(UserWarning, match=f"setting {name} has no effect"):
        setattr(GRPOLoss(model), name, 0.5)
