"""Evaluation's greedy and sampled episodes share a batch, and their seeds are the same in every mode."""

import pytest
from helpers import TokenCounter, plain_distribution, row, stack
from multi_turn import make_env

from torchrl_llm import AsyncLLMCollector, SyncLLMCollector, TransformersPolicy
from torchrl_llm.trainers import load_config
from torchrl_llm.trainers.evaluation import EvalPolicy


class OwnForward(TransformersPolicy):
    def forward(self, batch):
        return super().forward(batch).set("seen", batch["turn"])


def held_out(source, tokenizer, *changes, turns=3, **options):
    config = load_config(
        ["seed=5", "eval.samples=2", "eval.temperature=0.9", "eval.max_new_tokens=3", *changes]
    )
    return SyncLLMCollector(make_env(tokenizer, turns), EvalPolicy(source, config), **options).next()


def responses(rows):
    return [one["tokens", "response"].tolist() for one in rows]


@pytest.fixture
def policy(model, tokenizer):
    return TransformersPolicy(model, tokenizer, max_new_tokens=9, ignore_eos=True, seed=0)


def test_each_turn_has_the_seeds_of_one_variant_for_each_temperature(policy, model, tokenizer):
    batch = held_out(policy, tokenizer)
    for turn in range(3):
        sampled = [one for one in batch if one["turn"] == turn and one["temperature"]]
        variant = policy.variant(temperature=0.9, max_new_tokens=3, seed=(6 << 32) + (turn + 1 << 16))
        assert sampled and responses(variant(stack(row(one["context"]) for one in sampled))) == responses(
            sampled
        )
    assert [bool(one["temperature"]) for one in batch if not one["turn"]] == [False, True, True] * 2
    assert policy.get_extra_state()["rows_sampled"] == 0

    called = held_out(OwnForward(model, tokenizer, max_new_tokens=9, ignore_eos=True), tokenizer)
    assert responses(called) == responses(batch) and called["seen"].tolist() == batch["turn"].tolist()


def test_all_are_decoded_together_and_only_the_sampled_are_truncated(policy, model, tokenizer):
    policy(row([3]))
    counter = TokenCounter(model)
    batch = held_out(policy, tokenizer, "eval.top_k=2", "eval.top_p=0.99", turns=1)
    prefixes = {one["context"][: end + 1] for one in batch for end in range(len(one["context"]))}
    assert counter.passes == [len(prefixes), 6, 6]
    for one in batch:
        likeliest = plain_distribution(model, one).topk(2 if one["temperature"] else 1).indices
        assert (likeliest == one["tokens", "response"][:, None]).any(1).all()
        assert ("top_k" in one) == bool(one["temperature"]) and "kept" not in one


def test_workers_sample_what_sync_mode_does(policy, tokenizer):
    expected = [responses(held_out(policy, tokenizer, lockstep=how)) for how in (True, False)]
    with AsyncLLMCollector(make_env(tokenizer), policy, num_workers=2, total_batches=0) as collector:
        assert [responses(held_out(collector, tokenizer, lockstep=how)) for how in (True, False)] == expected
        by_workers, here = (
            source.variant(temperature=1, seed=3)(stack(row([3]) for _ in range(4)))
            for source in (collector, policy)
        )
    assert responses(by_workers) == responses(here)
