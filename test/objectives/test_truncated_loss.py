"""The loss and the KL in the reward, on batches that mix truncated and plain rows."""

import copy
import os
import random
import sys
from datetime import timedelta

import pytest
import torch
from helpers import plain_entropy, plain_log_probs, relative_error, row, stack, take_gradient, tiny_model
from kept_cases import kept_distribution, truncated_episodes, use_kept_sets, with_sets
from loss_cases import OBJECTIVES, Squared, expected_terms, flat, total, uncertain_only
from torchrl.envs import TransformedEnv

from torchrl_llm import GRPOLoss, ImportanceCorrection, KLReward, LLMEnv, TransformersPolicy, shard_model
from torchrl_llm.data.serialization import pack_rows, unpack_rows

TERMS = {"kl_to_ref_coeff": 0.3, "kl_to_inference_coeff": 0.2, "entropy_coeff": 0.1, "likelihood_coeff": 0.5}
CASES = [{"objective": name} for name in OBJECTIVES] + [{name: coeff} for name, coeff in TERMS.items()]
CASES += [{"correction": ImportanceCorrection(level=one, low=0.8, high=1.3)} for one in ("token", "episode")]


@pytest.fixture(autouse=True)
def _references_use_kept_sets(monkeypatch):
    use_kept_sets(monkeypatch)


@pytest.fixture(scope="module")
def case():
    return (model := tiny_model()), truncated_episodes(model, random.Random(3), 6)


@pytest.mark.parametrize("options", CASES, ids=str)
def test_loss_and_gradient_match_the_formula_in_any_micro_batches(case, options):
    (model, episodes), precise = case, copy.deepcopy(case[0]).double()
    total(expected := expected_terms(precise, episodes, **options)).backward()
    gradient = take_gradient(precise)
    for size in (None, 2):
        loss, batch = GRPOLoss(model, micro_batch_size=size, **options), stack(flat(episodes))
        output = loss.backward(batch) if size else loss(batch)
        if not size:
            total(output).backward()
        for name, value in expected.items():
            assert output[name].item() == pytest.approx(value.item(), rel=1e-4, abs=1e-7)
        assert relative_error(take_gradient(model), gradient) < 1e-5


def test_a_subclass_gets_the_same_scores(case):
    (model, episodes), precise = case, copy.deepcopy(case[0]).double()
    expected = expected_terms(precise, episodes, **TERMS)
    total(expected | {"loss_objective": (expected["loss_objective"] + 1).square()}).backward()
    Squared(model, micro_batch_size=3, **TERMS).backward(stack(flat(episodes)))
    assert relative_error(take_gradient(model), take_gradient(precise)) < 1e-5


def test_reference_proximal_and_rescored_passes_use_the_sets(case):
    model, reference, rows = (
        case[0],
        tiny_model(seed=1),
        [one.exclude("ref_log_probs") for one in flat(case[1])],
    )
    rows[0]["tokens", "padded"] = False  # As TorchRL's own wrappers mark their rows.
    loss = GRPOLoss(model, ref_model=reference, kl_to_ref_coeff=0.1, correction=ImportanceCorrection())
    prepared = loss.prepare(stack(rows))
    checks = [(prepared[0], "rescored_log_probs", model)]
    checks += [
        (one, *of) for one in prepared for of in (("ref_log_probs", reference), ("proximal_log_probs", model))
    ]
    for one, name, scorer in checks:
        torch.testing.assert_close(
            one[name, "response"], plain_log_probs(scorer, one).float(), atol=1e-4, rtol=0
        )


def test_a_statistic_tells_apart_tokens_that_differ_only_in_their_sets(model):
    rows = [
        with_sets(row([3], [4], log_probs=[-1.0], advantage=1.0), [range(4, 4 + size)]) for size in (1, 3, 99)
    ]
    entropies = torch.cat([plain_entropy(model, one) for one in rows])
    output = GRPOLoss(model, objective=uncertain_only).backward(stack(rows))
    assert output["entropy"].item() == pytest.approx(entropies.mean().item(), abs=1e-5)
    gradient = take_gradient(model)
    (-plain_log_probs(model, rows[entropies.argmax()]).sum() / 3).backward()
    assert relative_error(gradient, take_gradient(model)) < 1e-4


def test_over_the_samplers_draws_the_kl_terms_average_to_the_kls_within_the_set(model):
    ids, reference, sampler = [9, 40, 200], tiny_model(seed=1), tiny_model(seed=2)
    rows = [with_sets(row([3], [token], advantage=1.0), [ids]) for token in ids]
    with torch.no_grad():
        own, of_reference, of_sampler = (
            kept_distribution(one, rows[0])[0, ids] for one in (model, reference, sampler)
        )
        loss = GRPOLoss(model, ref_model=reference, kl_to_ref_coeff=1)
        outputs = stack(
            loss(one.set(("log_probs", "response"), old[None]))
            for one, old in zip(rows, of_sampler, strict=True)
        )
    for name, first, second in [("kl_to_ref", own, of_reference), ("kl_to_inference", of_sampler, own)]:
        expected = (first.exp() * (first - second)).sum().item()
        assert (first.exp() * outputs[name]).sum().item() == pytest.approx(expected, rel=1e-4)


def test_the_kl_in_the_reward_is_within_the_sets_and_0_at_the_reference(model, tokenizer):
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=6, top_k=8, top_p=0.7, seed=0)
    for reference in (copy.deepcopy(model), tiny_model(seed=1)):
        env = TransformedEnv(LLMEnv(["a"], tokenizer, group_size=2), KLReward(reference, coeff=0.5))
        for one in env.step(policy(env.reset())):
            expected = (plain_log_probs(model, one) - plain_log_probs(reference, one)).sum().item()
            assert one["next", "reward"].item() == pytest.approx(-0.5 * expected, abs=1e-4)


def test_a_row_that_would_skip_the_model_is_checked_too(model):
    bad = with_sets(row([3], [4], log_probs=[-1.0], advantage=0.0), [[5, 6]])
    with pytest.raises(ValueError, match="not in its kept set"):
        GRPOLoss(model).backward(bad)


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    plain, model = tiny_model("phi"), shard_model(tiny_model("phi"))
    rows = flat(truncated_episodes(plain, random.Random(0), 5))
    rows = [one.exclude("episode_id") for one in rows]
    for options in ({"objective": "dapo", **TERMS}, {"objective": uncertain_only}):
        GRPOLoss(plain, **options).backward(stack(rows))
        expected = take_gradient(plain)
        # Rank 1 has no row at all, and then the plain ones.
        for ranks in ([0] * len(rows), [int(one.get("kept", None) is None) for one in rows]):
            own = unpack_rows(pack_rows(one for one, to in zip(rows, ranks, strict=True) if to == rank))
            GRPOLoss(model, micro_batch_size=2, **options).backward(stack(own))
            gradient = torch.cat([parameter.grad.full_tensor().flatten() for parameter in model.parameters()])
            model.zero_grad()
            assert relative_error(gradient, expected) < 1e-5
    torch.distributed.destroy_process_group()


@pytest.mark.sweep
def test_sharded_ranks_stay_in_step_if_only_one_has_truncated_rows(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
