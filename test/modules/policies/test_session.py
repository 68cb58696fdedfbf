"""A session takes rows from any thread. A back end that can be held between steps forces each order."""

import copy
import signal
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from helpers import assert_sampler_is_exact, plain_log_probs, row, stack
from runs import wait_until

from torchrl_llm import GRPOLoss, TransformersPolicy

PATIENCE = 60


class Stepping:
    """Gives each request one token for each permit. A context that begins with 9 gets an error."""

    def __init__(self, version, wake):
        self.version, self.wake, self.requests = version, wake, []
        self.steps, self.failure, self.is_closed = 0, None, False

    def add(self, requests):
        self.requests += requests

    def cancel(self, request):
        self.requests.remove(request)

    def allow(self, steps, failure=None):
        self.steps, self.failure = steps, failure
        self.wake.set()

    def advance(self):
        if self.failure:
            raise self.failure
        if not self.steps:
            self.wake.wait(PATIENCE)
            return []
        for request in self.requests:
            request.append(5, 0.0, self.version)
            request.error = ValueError("refused") if request.context[0] == 9 else None
        ended = [one for one in self.requests if one.finish_reason or one.error]
        self.requests, self.steps = [one for one in self.requests if one not in ended], self.steps - 1
        return ended

    @contextmanager
    def updating(self, version):
        yield
        self.version = version

    def close(self):
        self.is_closed = True


@pytest.fixture
def policy(model, tokenizer):
    return TransformersPolicy(model, tokenizer, max_new_tokens=4, ignore_eos=True, seed=0)


@pytest.fixture
def backends(policy, monkeypatch):
    made, threads = [], set(threading.enumerate())
    monkeypatch.setattr(policy, "_backend", lambda *given: made.append(Stepping(*given)) or made[-1])
    yield made
    assert all(backend.is_closed for backend in made) and set(threading.enumerate()) <= threads


def in_flight(session, backends):
    return session.call(lambda: len(backends[-1].requests))


def test_rows_from_many_threads_get_what_their_seeds_give_alone(policy, model):
    def sample(seed):
        barrier.wait(PATIENCE)
        return session.submit(row([3, 4 + seed % 3]), seed=seed, max_new_tokens=2 + seed % 4).result(PATIENCE)

    with policy.session() as session, ThreadPoolExecutor(12) as pool:
        barrier = threading.Barrier(12)
        together = list(pool.map(sample, range(12)))
    with policy.session() as session:
        barrier = threading.Barrier(1)
        for seed, one in enumerate(together):
            assert len(one["tokens", "response"]) == 2 + seed % 4
            assert torch.equal(one["tokens", "response"], sample(seed)["tokens", "response"])
    assert_sampler_is_exact(model, stack(together))


def test_a_variants_session_has_its_settings_while_the_policys_is_open(policy):
    with policy.session() as session, policy.variant(temperature=0, max_new_tokens=2).session() as other:
        rows = [one.submit(row([3])).result(PATIENCE) for one in (session, other)]
        assert session.usage.prefilled == 1
    assert [(float(one["temperature"]), len(one["tokens", "response"])) for one in rows] == [(1, 4), (0, 2)]


def test_an_earlier_variant_neither_ages_nor_counts_the_policys_versions(policy):
    def versions():
        with early.session():
            return [int(one(row([3]))["policy_version"]) for one in (policy, early)]

    early = policy.variant(temperature=0)
    at_first = early.get_extra_state()
    policy.update_weights()
    assert versions() == [1, 1]
    early.update_weights()
    assert versions() == [1, 1]
    early.set_extra_state(at_first)
    policy.update_weights()
    with policy.session():
        early.update_weights()
        assert versions() == [2, 2]
    assert int(copy.deepcopy(early)(row([3]))["policy_version"]) == 2


def test_a_row_that_is_answered_again_loses_the_versions_of_its_earlier_response(policy):
    with policy.session() as session:
        one = session.submit(row([3]), max_new_tokens=2).result(PATIENCE)
    assert len(one["policy_versions", "response"]) == 2
    assert len(policy(one)["tokens", "response"]) == 4
    assert "policy_versions" not in one


def test_a_row_that_is_answered_again_loses_the_scores_of_its_earlier_response(policy, model):
    loss = GRPOLoss(model, kl_to_ref_coeff=1, ref_model=copy.deepcopy(model))
    batch = loss.prepare(policy(stack([row([3], advantage=[[1.0]])])))
    first = batch[0]["tokens", "response"].tolist()
    assert loss.backward(again := policy(batch))["kl_to_ref"] < 1e-8
    assert again[0]["tokens", "response"].tolist() != first


def test_cancelling_frees_a_place_and_leaves_the_row_and_the_others_alone(policy, backends):
    with policy.session() as session:
        dropped, kept = session.submit(given := row([3])), session.submit(row([4]))
        assert in_flight(session, backends) == 2 and dropped.cancel()
        assert in_flight(session, backends) == 1
        session.call(lambda: session.submit(row([5])).cancel())  # Before it reaches the back end.
        assert in_flight(session, backends) == 1
        backends[0].allow(4)
        assert kept.result(PATIENCE)["tokens", "response"].tolist() == [5] * 4
    assert ("tokens", "response") not in given.keys(True)


def test_an_error_costs_its_request_and_a_crash_those_in_flight(policy, backends):
    with policy.session() as session:
        refused, other = session.submit(row([9])), session.submit(row([3]))
        assert in_flight(session, backends) == 2
        backends[0].allow(1)
        assert str(refused.exception(PATIENCE)) == "refused" and not other.done()
        backends[0].allow(0, SystemExit("crashed"))
        assert str(other.exception(PATIENCE)) == "crashed"
        with pytest.raises(ZeroDivisionError):
            session.call(lambda: 1 / 0)
        later = session.submit(row([3]))
        assert in_flight(session, backends) == 1 and backends[0].is_closed
        backends[1].allow(4)
        assert later.result(PATIENCE)["finish_reason"] == "length"


@pytest.mark.parametrize("ending", ["done", "cancelled", "refused", "crashed"])
def test_rows_with_one_future_end_together_and_leave_the_others_alone(policy, backends, ending):
    rows = [row([3]), row([9 if ending == "refused" else 4]), row([5])]
    requests = policy._with_limit(1)._requests(rows[:1]) + policy._requests(rows[1:])
    with policy.session() as session:
        (future,), other = session._add_as_one(rows, requests), session.submit(row([6]))
        assert in_flight(session, backends) == 4
        backends[0].allow(1)
        wait_until(lambda: not backends[0].steps, PATIENCE)
        if ending == "cancelled":
            assert future.cancel()
        assert in_flight(session, backends) == (1 if ending in ("cancelled", "refused") else 3)
        backends[0].allow(3, ValueError("crashed") if ending == "crashed" else None)
        if ending == "done":
            assert [len(one["tokens", "response"]) for one in future.result(PATIENCE)] == [1, 4, 4]
        elif ending != "cancelled":
            assert str(future.exception(PATIENCE)) == ending
        assert (other.exception(PATIENCE) is None) == (ending != "crashed")


def test_a_response_goes_on_across_an_update_with_each_tokens_version(policy, backends):
    with policy.session() as session:
        future = session.submit(row([3]))
        assert in_flight(session, backends) == 1
        backends[0].allow(1)
        wait_until(lambda: not backends[0].steps, PATIENCE)
        policy.update_weights()
        backends[0].allow(3)
        assert future.result(PATIENCE)["policy_versions", "response"].tolist() == [0, 1, 1, 1]
    assert (int(future.result()["policy_version"]), policy.version) == (0, 1)


def test_no_cached_key_serves_a_row_after_an_update(policy, model):
    def change():
        model.model.layers[0].self_attn.k_proj.weight.data.neg_()
        policy.update_weights()

    with policy.session() as session, torch.no_grad():
        before = session.submit(row([3, 4, 5, 6]), seed=0).result(PATIENCE)
        session.call(change)
        after = session.submit(row([3, 4, 5, 6]), seed=0).result(PATIENCE)
    assert (plain_log_probs(model, before) - before["log_probs", "response"]).abs().max() > 1e-2
    assert_sampler_is_exact(model, stack([after]))


def test_closing_cancels_what_is_open_and_frees_those_who_wait(policy, backends):
    with ThreadPoolExecutor(1) as pool:
        with policy.session() as session:
            futures = session._add([given := row([3])], policy._requests([given]))
            waiting = pool.submit(session.wait, futures)
            wait_until(lambda: backends, PATIENCE)  # The other thread drives.
            last = session.submit(row([4]))
        assert isinstance(waiting.exception(PATIENCE), CancelledError) and last.cancelled()
    for late in (lambda: session.submit(row([3])), lambda: session.call(list)):
        with pytest.raises(RuntimeError, match="has been closed"):
            late()


def test_ctrl_c_ends_a_call_and_its_requests(policy, backends):
    def interrupt():
        wait_until(lambda: backends and backends[0].requests, PATIENCE)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        policy(row([3]))


def test_what_would_hang_or_cannot_be_sampled_is_refused(policy):
    with policy.session() as session:
        with pytest.raises(RuntimeError, match="between two of its own steps"):
            session.call(lambda: policy(row([3])))
        with pytest.raises(ValueError, match="one row"):
            session.submit(stack([row([3])]))
        assert len(policy(row([3]))["tokens", "response"]) == 4
