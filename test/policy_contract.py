"""What every policy must do. A test class inherits this, and gives the fixture `base_policy`."""

import copy
import random

import pytest
import torch
from helpers import EOS, assert_sampler_is_exact, plain_distribution, row, stack, tiny_model
from multi_turn import make_env
from scipy.stats import chisquare
from torchrl.collectors import Collector

from torchrl_llm import GRPOLoss, MCAdvantage, SyncLLMCollector
from torchrl_llm.modules.micro_batches import Budget
from torchrl_llm.modules.policies.base import BasePolicy

SHORT = [30, 31, 32]
# Longer than a block of vLLM's prefix cache.
LONG = [random.Random(index).randrange(3, 260) for index in range(300)]


def contract_model(seed=0):
    """Heads are as narrow as vLLM's CPU back end allows, and the embeddings are tied."""
    return tiny_model(seed=seed, hidden_size=64, head_dim=32, max_position_embeddings=512)


def responses(batch):
    return [one["tokens", "response"].tolist() for one in batch]


def sample(policy, prompts):
    return policy(stack(row(prompt) for prompt in prompts))


def kept_sets(one):
    return [set(ids.tolist()) for ids in one["kept", "tokens"].split(one["kept", "counts"].tolist())]


def expected_set(log_probs, top_k, top_p):
    """In float64: the likeliest `top_k`, and of those the fewest that have `top_p` of their probability."""
    top, ids = log_probs.topk(min(top_k, len(log_probs)))
    count = 1 + int((top.softmax(-1).cumsum(-1) < top_p).sum()) if top_p < 1 else len(ids)
    return ids[:count]


def in_flight(session, policy, prompt, length):
    """A row that is under way, and its future. A shorter one that began with it has just ended."""
    rows = [row(prompt), row(SHORT)]
    limits = zip(rows, (length, 40), strict=True)
    requests = [policy._with_limit(limit)._requests([one])[0] for one, limit in limits]
    future, short = session._add(rows, requests, with_versions=True)
    session.wait([short])
    return future


@torch.no_grad()
def log_probs_by_version(models, one):
    """Each token from the weights of its version, on the keys and values that earlier weights have left."""
    prompt, response = one["tokens", "prompt"], one["tokens", "response"]
    ids, start, end, cache, logits = torch.cat([prompt, response])[None], 0, len(prompt) - 1, None, []
    versions, counts = one["policy_versions", "response"].unique_consecutive(return_counts=True)
    for version, count in zip(versions.tolist(), counts.tolist(), strict=True):
        end += count
        output = models[version](ids[:, start:end], past_key_values=cache, use_cache=True)
        start, cache = end, output.past_key_values
        logits.append(output.logits[0, -count:])
    return torch.cat(logits).double().log_softmax(-1).gather(1, response[:, None]).squeeze(1).float()


class PolicyContract:
    @pytest.fixture
    def make(self, base_policy, tokenizer):
        """A policy with these options and weights, on the one engine of the class."""

        def make_policy(model=None, micro_batch_size=None, micro_batch_tokens=None, **options):
            settings = {"max_new_tokens": 12, "temperature": 1.0, "ignore_eos": False, "stop": (), "seed": 0}
            policy, kept = copy.copy(base_policy), dict(vars(base_policy))
            BasePolicy.__init__(policy, model or contract_model(), tokenizer, **settings | options)
            vars(policy).update({name: kept[name] for name in kept.keys() - vars(policy).keys()})
            policy._budget = Budget.of(micro_batch_size, micro_batch_tokens)
            policy._update(lambda: policy._load(None), 0)
            return policy

        return make_policy

    @pytest.mark.parametrize("temperature", [0, 0.5, 1.0])
    def test_log_probs_match_a_plain_forward_pass(self, make, temperature):
        policy = make(temperature=temperature)
        batch = sample(policy, [LONG, SHORT, LONG, [7]])
        assert [one["tokens", "prompt"].tolist() for one in batch] == [LONG, SHORT, LONG, [7]]
        assert batch["temperature"].tolist() == [temperature] * 4
        assert_sampler_is_exact(policy.model, batch)

    def test_the_greedy_twin_equals_generate(self, make):
        policy = make()
        expected = policy.model.generate(torch.tensor([SHORT]), max_new_tokens=12, do_sample=False)[0, 3:]
        assert responses(sample(policy.variant(temperature=0), [SHORT])) == [expected.tolist()]
        assert responses(sample(policy, [SHORT])) == responses(sample(make(), [SHORT]))

    def test_tokens_are_drawn_with_the_probabilities_that_are_reported(self, make):
        model = contract_model()
        expected = model(torch.tensor([SHORT])).logits[0, -1].detach().double().div(0.5).softmax(-1)
        drawn = torch.tensor(
            responses(sample(make(max_new_tokens=1, temperature=0.5), [SHORT] * 300))
        ).flatten()
        likeliest = expected.topk(3).indices
        counts, shares = [int((drawn == token).sum()) for token in likeliest], expected[likeliest].tolist()
        assert (
            chisquare([*counts, 300 - sum(counts)], [300 * p for p in [*shares, 1 - sum(shares)]]).pvalue
            > 0.01
        )

    @pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (40, 0.6), (512, 0.9)])
    def test_a_truncated_row_has_its_kept_tokens_and_log_probs_over_those(self, make, top_k, top_p):
        policy = make(temperature=0.7, top_k=top_k, top_p=top_p, ignore_eos=True, max_new_tokens=20)
        for for_training in (True, False):
            twin = policy.variant(temperature=0.7, top_k=top_k, top_p=top_p, for_training=False)
            for one in sample(policy if for_training else twin, [SHORT, LONG, SHORT]):
                full = plain_distribution(policy.model, one).detach()
                sets = [expected_set(log_probs, top_k, top_p) for log_probs in full]
                drawn = full.gather(1, one["tokens", "response"][:, None]).squeeze(1)
                totals = torch.stack([at[ids].logsumexp(0) for at, ids in zip(full, sets, strict=True)])
                torch.testing.assert_close(
                    one["log_probs", "response"], (drawn - totals).float(), atol=1e-4, rtol=0
                )
                assert all(token in ids for token, ids in zip(one["tokens", "response"], sets, strict=True))
                assert ("kept" in one) == for_training
                if for_training:
                    assert kept_sets(one) == [set(ids.tolist()) for ids in sets]

    def test_greedy_rows_share_a_batch_with_truncated_ones(self, make):
        policy = make(top_k=3, top_p=0.9)
        rows = [row(SHORT), row(SHORT)]
        requests = policy._requests(rows[:1]) + policy.variant(temperature=0)._requests(rows[1:])
        with policy.session() as session:
            truncated, greedy = session.wait(session._add(rows, requests))
        assert responses([greedy]) == responses(sample(make(temperature=0), [SHORT]))
        assert_sampler_is_exact(policy.model, stack([greedy]))
        assert max(map(len, kept_sets(truncated))) <= 3

    def test_a_response_stays_in_flight_across_an_update_and_lends_its_keys_to_no_new_one(self, make):
        policy, models = make(ignore_eos=True), [contract_model(), contract_model(seed=1)]
        with policy.session() as session:
            future = in_flight(session, policy, LONG[:140], 360)
            policy.update_weights(models[1])
            (straddling,) = session.wait([future])
            assert session.usage.prefilled == 140 + len(SHORT)
            # It has filled the cache for these tokens, before the update and after it.
            later = sample(policy, [LONG[:140] + responses([straddling])[0][:300]])
        assert straddling["policy_versions", "response"].unique_consecutive().tolist() == [0, 1]
        expected = log_probs_by_version(models, straddling)
        torch.testing.assert_close(straddling["log_probs", "response"], expected, atol=1e-4, rtol=0)
        assert_sampler_is_exact(models[1], later)

    def test_responses_stop_at_the_models_tokens_at_strings_and_at_the_limit(self, make, tokenizer):
        model, stops = contract_model(), list(range(EOS, 260, 20))
        model.generation_config.eos_token_id = stops
        strings = [chr(code) for code in range(ord("a"), ord("k"))]
        batch = sample(make(model, stop=strings), [SHORT] * 24)
        assert {one["finish_reason"] for one in batch} == {"stop_token", "stop_string", "length"}
        for one, (*earlier, last) in zip(batch, responses(batch), strict=True):
            assert not set(earlier) & set(stops)
            assert not set(tokenizer.decode(earlier)) & set(strings)
            by_string = "stop_string" if set(tokenizer.decode([last])) & set(strings) else "length"
            assert one["finish_reason"] == ("stop_token" if last in stops else by_string)
            assert one["text", "response"] == tokenizer.decode(earlier + [last] * (last not in stops))
        assert_sampler_is_exact(model, batch)
        assert {len(one) for one in responses(sample(make(model, ignore_eos=True), [SHORT] * 8))} == {12}

    def test_the_seed_decides_the_samples_and_batching_does_not(self, make):
        first = responses(sample(make(), [SHORT] * 4))
        assert len(set(map(tuple, first))) == 4
        assert first == responses(sample(make(micro_batch_size=3), [SHORT] * 4))
        assert first == responses(sample(make(micro_batch_tokens=30), [SHORT] * 4))
        assert first != responses(sample(make(seed=1), [SHORT] * 4))

    @pytest.mark.parametrize("form", [lambda model: model, lambda model: model.state_dict(), torch.compile])
    def test_after_a_sync_a_long_prompt_is_scored_by_the_new_weights_alone(self, make, form):
        policy, newer = make(), contract_model(seed=1)
        sample(policy, [LONG])
        policy.update_weights(form(newer))
        policy.rest()
        batch = sample(policy, [LONG])
        assert batch["policy_version"].tolist() == [1]
        assert_sampler_is_exact(newer, batch)

    def test_weights_that_do_not_fit_are_refused_whole(self, make):
        policy, weights = make(), contract_model(seed=1).state_dict()
        for bad in (
            {**weights, "extra.weight": torch.zeros(1)},
            dict(list(weights.items())[1:]),
            tiny_model("qwen3"),
        ):
            with pytest.raises(RuntimeError, match="don't fit"):
                policy.update_weights(bad)
        assert_sampler_is_exact(contract_model(), sample(policy, [SHORT]))

    @pytest.mark.parametrize("stock", [False, True])
    def test_training_keeps_the_gap_closed_and_the_embeddings_tied(self, make, tokenizer, stock):
        policy = make(max_new_tokens=4)
        if stock:
            options = {"use_buffers": False, "weight_updater": policy.weight_updater}
            collector = Collector(make_env(tokenizer), policy, frames_per_batch=6, **options)
        else:
            collector = SyncLLMCollector(make_env(tokenizer, turns=3), policy)
        loss, optimizer = (
            GRPOLoss(policy.model),
            torch.optim.AdamW(policy.model.parameters(), 1e-2, fused=True),
        )
        for version in range(3):
            batch = collector.next()
            assert (batch["policy_version"] == version).all()
            output = loss.backward(MCAdvantage(3).inv(batch))
            assert output["fresh_tokens"] > 0
            assert output["log_prob_gap"] < 1e-4
            optimizer.step()
            optimizer.zero_grad()
            collector.update_policy_weights_()
        assert policy.model.lm_head.weight is policy.model.model.embed_tokens.weight
