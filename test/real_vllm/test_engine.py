from collections import deque
from dataclasses import replace

import pytest
import torch
from helpers import assert_sampler_is_exact, row, stack
from policy_contract import (
    LONG,
    SHORT,
    PolicyContract,
    contract_model,
    in_flight,
    kept_sets,
    log_probs_by_version,
    sample,
)
from real_sleep import real_sleep  # noqa: F401

from torchrl_llm import VLLMEngine, VLLMPolicy
from torchrl_llm.modules.micro_batches import Budget


@pytest.fixture(scope="module")
def base_policy(tokenizer):
    model = contract_model(seed=2)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    policy = VLLMPolicy(
        model, tokenizer, max_new_tokens=4, engine=VLLMEngine(sleep=True, kv_cache_memory_bytes=1 << 27)
    )
    yield policy
    policy.close()


def test_it_starts_with_the_weights_in_memory_and_keeps_no_files(base_policy):
    assert_sampler_is_exact(contract_model(seed=2), sample(base_policy, [LONG]))
    assert not list(base_policy.engine._scratch.path.rglob("*.safetensors"))


def test_a_prompt_past_the_engines_limit_is_refused(base_policy):
    with pytest.raises(ValueError, match="604 tokens, but the engine's max_model_len is 512"):
        sample(base_policy, [LONG * 2])


class TestTheContract(PolicyContract):
    pass


def test_the_check_of_a_sync_would_notice_a_stale_prefix_cache(base_policy):
    base_policy.update_weights(contract_model(seed=3))
    sample(base_policy, [LONG])
    same_salt = base_policy.engine._weights
    base_policy.update_weights(newer := contract_model(seed=4))
    base_policy.engine._weights = same_salt
    with pytest.raises(AssertionError):
        assert_sampler_is_exact(newer, sample(base_policy, [LONG]))


@pytest.fixture
def computed(base_policy):
    """The number of tokens in each of the engine's forward passes."""
    counts = []
    (hook,) = base_policy.engine._llm.apply_model(
        lambda model: model.model.embed_tokens.register_forward_pre_hook(
            lambda module, inputs: counts.append(len(inputs[0]))
        )
    )
    yield counts
    hook.remove()


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_an_update_computes_no_token_twice(base_policy, computed, monkeypatch, runs_ahead):
    vllm = base_policy.engine._llm.llm_engine
    if runs_ahead:  # As on a GPU, a step's tokens are handed out only after the next has been begun.
        core = vllm.engine_core.engine_core
        queued = {"batch_queue": deque(), "batch_queue_size": 2, "step_fn": core.step_with_batch_queue}
        for name, value in queued.items():
            monkeypatch.setattr(core, name, value)
        monkeypatch.setattr(type(vllm.vllm_config), "max_concurrent_batches", 2)
    policy, models = base_policy.variant(temperature=1), {}
    policy._stop = replace(policy._stop, tokens=frozenset())

    backends, make = [], policy.engine._backend
    monkeypatch.setattr(
        policy.engine, "_backend", lambda *given: backends.append(make(*given)) or backends[-1]
    )

    def update(seed):
        policy.update_weights(model := contract_model(seed))
        models[policy.version] = model

    update(0)
    with policy.session() as session:
        future = in_flight(session, policy, LONG, 100)
        for seed in (1, 2, 3):
            policy.rest()
            session.call(backends[0]._poll)  # If it runs ahead, this step's token is still to come.
            update(seed)
            session.wait(session._add([one := row([seed])], policy._with_limit(seed)._requests([one])))
        (straddling,) = session.wait([future])
    assert straddling["policy_versions", "response"].unique_consecutive().tolist() == list(models)
    expected = log_probs_by_version(models, straddling)
    torch.testing.assert_close(straddling["log_probs", "response"], expected, atol=1e-4, rtol=0)
    assert session.usage.prefilled == len(LONG) + len(SHORT) + 3
    assert sum(computed) == session.usage.prefilled + session.usage.rows == 306 + 99 + 39 + 3


def test_a_request_that_waits_in_the_engine_at_an_update_is_a_new_one(base_policy, monkeypatch):
    scheduler = base_policy.engine._llm.llm_engine.engine_core.engine_core.scheduler
    monkeypatch.setattr(scheduler, "max_num_active_reqs", 1)
    base_policy.update_weights(contract_model())
    rows = [row(LONG), row(LONG)]
    with base_policy.session() as session:
        first, second = session._add(rows, base_policy._requests(rows))
        session.wait([first])
        assert scheduler.get_request_counts() == (0, 1)
        base_policy.update_weights(newer := contract_model(seed=1))
        assert_sampler_is_exact(newer, stack(session.wait([second])))


def test_the_budget_holds_at_each_step_and_a_cancelled_request_is_freed(base_policy, computed, monkeypatch):
    monkeypatch.setattr(base_policy, "_budget", Budget(2, None))
    vllm = base_policy.engine._llm.llm_engine
    with base_policy.session() as session:
        future = in_flight(session, base_policy.variant(temperature=0), [5], 400)
        computed.clear()
        sample(base_policy, [[7]] * 3)
        assert set(computed) == {2}
        future.cancel()
        session.call(lambda: None)
        assert vllm.engine_core.engine_core.scheduler.get_request_counts() == (0, 0)


def test_tokens_that_tie_with_the_last_of_top_k_are_reported_or_the_row_is_refused(base_policy):
    policy, model = base_policy.variant(temperature=1, top_k=2, max_new_tokens=1), contract_model()
    likeliest = int(model(torch.tensor([SHORT])).logits[0, -1].argmax())
    with torch.no_grad():
        model.lm_head.weight[100:105] = model.lm_head.weight[likeliest]
        policy.update_weights(model)
        assert kept_sets(policy(row(SHORT))) == [{likeliest, *range(100, 105)}]
        model.lm_head.weight[100:150] = model.lm_head.weight[likeliest]
        policy.update_weights(model)
    with pytest.raises(RuntimeError, match="tie with the last of top_k"):
        policy(row(SHORT))


def test_too_few_log_probs_for_the_kept_tokens_are_refused(base_policy, monkeypatch):
    monkeypatch.setattr(base_policy.engine._llm.llm_engine.model_config, "max_logprobs", 20)
    base_policy.variant(temperature=1, top_k=20, for_training=False)
    with pytest.raises(ValueError, match="top_k=20 needs a max_logprobs of at least 36"):
        base_policy.variant(temperature=1, top_k=20)


def test_weights_that_arrive_while_the_engine_sleeps_are_those_that_it_wakes_with(base_policy):
    def is_asleep():
        return base_policy.engine._llm.apply_model(lambda model: bool(model.lm_head.weight.isnan().all()))

    for seed in (5, 6):
        base_policy.rest()
        assert is_asleep() == [True]
        base_policy.update_weights(model := contract_model(seed=seed))
        for _ in range(2):
            assert_sampler_is_exact(model, sample(base_policy, [LONG]))
            base_policy.rest()
