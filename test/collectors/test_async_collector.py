"""The async collector, with real worker processes."""

import copy
import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import assert_sampler_is_exact, row, stack, tiny_model
from multi_turn import first_token, make_env
from runs import computing_reports, has_ended, wait_until
from torchrl.data import LazyStackStorage, ReplayBuffer
from torchrl.envs import Compose, Transform, TransformedEnv

from torchrl_llm import (
    AsyncLLMCollector,
    Interaction,
    LLMEnv,
    MCAdvantage,
    Reward,
    SyncLLMCollector,
    Tools,
    TransformersPolicy,
)
from torchrl_llm.collectors.workers.messages import GroupRequest
from torchrl_llm.collectors.workers.worker import EnvPool


@pytest.fixture
def make(model, tokenizer):
    made = []

    def make_collector(env=None, policy=None, **options):
        policy = policy or TransformersPolicy(model, tokenizer, max_new_tokens=4, seed=0)
        made.append(AsyncLLMCollector(env or make_env(tokenizer), policy, **options))
        return made[-1]

    yield make_collector
    for collector in made:
        collector.shutdown()


def numbered_env(tokenizer, *transforms, prompts=1000, **options):
    options = {"group_size": 2, "prompts_per_batch": 2, "shuffle": False, "seed": 0, **options}
    return TransformedEnv(
        LLMEnv([str(index) for index in range(prompts)], tokenizer, **options), Compose(*transforms)
    )


def partner(on_reset):
    class Partner:
        def reset(self, prompt):
            on_reset(int(prompt["prompt"]))

        def step(self, response):
            return None, 0.0

    return Interaction(Partner)


def prompts_of(batch):
    return sorted(set(batch["prompt_id"].tolist()))


def workers_of(collector):
    return [psutil.Process(member.link._process.pid) for member in list(collector._pool.members.values())]


def test_at_staleness_0_it_collects_the_sync_collectors_groups_with_the_newest_weights(
    make, model, tokenizer
):
    collector = make(make_env(tokenizer, turns=3), max_staleness=0, total_batches=4, num_workers=2)
    sync = SyncLLMCollector(make_env(tokenizer), TransformersPolicy(model, tokenizer, max_new_tokens=1))
    forms = [None, model, model.state_dict(), None]
    for version, batch in enumerate(collector):
        assert set(batch["policy_version"].tolist()) == {version}
        assert_sampler_is_exact(model, batch)
        ids = [
            {(int(one["prompt_id"]), int(one["group_id"]), int(one["episode_id"])) for one in rows}
            for rows in (batch, sync.next())
        ]
        assert ids[0] == ids[1]
        assert len(MCAdvantage(3).inv(batch)) == len(batch)
        model.load_state_dict(tiny_model(seed=version + 1).state_dict())
        collector.update_policy_weights_(forms[version])
    assert (version, collector.stats()["groups_in_flight"]) == (3, 0)
    assert collector.stats()["frames"] > 4 * 6

    asked = stack(row([3, 4, first]) for first in (5, 6, 7))
    greedy = collector.variant(temperature=0, max_new_tokens=6)(copy.deepcopy(asked))
    expected = TransformersPolicy(model, tokenizer, max_new_tokens=6, temperature=0)(asked)
    assert [one["tokens", "response"].tolist() for one in greedy] == [
        one["tokens", "response"].tolist() for one in expected
    ]

    processes, folder = workers_of(collector), collector._host._folder
    assert len(collector._host._weights._spare) + len(collector._pool._loads) <= 3
    collector.shutdown()
    assert all(map(has_ended, processes)) and not folder.exists()


def test_workers_run_ahead_to_the_bound_and_no_further(make, tokenizer):
    collector = make(numbered_env(tokenizer), max_staleness=2, update_every=2)
    ages, seen = [], []
    for version in range(8):
        batch = collector.next()
        wait_until(lambda: collector.stats()["groups_in_flight"] == 0)
        assert collector.stats()["queue_depth"] == 2 * (2 - version % 2)
        assert not (batch["policy_version"] % 2).any()
        ages.append(version - int(batch["policy_version"].min()))
        seen += prompts_of(batch)
        collector.update_policy_weights_()
    assert (max(ages), len(set(seen)), collector.stats()["dropped_rows"]) == (2, 16, 0)

    # A learner that skips versions gets the same prompts, sampled again.
    for _ in range(4):
        collector.update_policy_weights_()
    late = [collector.next() for _ in range(3)]
    assert all(batch["policy_version"].min() >= 10 for batch in late)
    assert collector.stats()["dropped_rows"] >= 4

    state = collector.state_dict()
    seen += [prompt for batch in late for prompt in prompts_of(batch)]
    collector.next()
    collector.load_state_dict(state)
    waiting = [request[0] for request in state["tickets"]]
    assert sorted(seen + waiting) == list(range(len(seen) + len(waiting)))
    assert set(waiting) <= {prompt for _ in range(12) for prompt in prompts_of(collector.next())} | {
        request[0] for request in collector.state_dict()["tickets"]
    }


def test_a_slow_episode_holds_up_nobody_until_the_bound_where_it_is_waited_for(make, tokenizer, tmp_path):
    class Slow:
        def reset(self, prompt):
            self.is_slow = prompt["prompt"] == "0"

        def step(self, response):
            while self.is_slow and not (tmp_path / "go").exists():
                (tmp_path / "sampled").touch()
                time.sleep(0.01)
            return None, 0.0

    collector = make(numbered_env(tokenizer, Interaction(Slow)), max_staleness=2)
    for _ in range(2):
        assert 0 not in prompts_of(collector.next())
        wait_until((tmp_path / "sampled").exists)  # A group's age counts from its first token.
        collector.update_policy_weights_()
    wait_until(lambda: collector.stats()["groups_in_flight"] == 1)
    threading.Timer(0.5, (tmp_path / "go").touch).start()
    slow = [one for one in collector.next() if one["prompt_id"] == 0]
    assert [int(one["policy_version"]) for one in slow] == [0, 0]
    assert collector.stats()["dropped_rows"] == 0


def test_new_weights_arrive_in_the_middle_of_a_long_generation(make, model, tokenizer, tmp_path):
    class Pausing(TransformersPolicy):
        def _backend(self, version, wake):
            backend = super()._backend(version, wake)

            def pause(module, inputs):
                if module.weight.any() and backend._running and backend._running[0].tokens:
                    (tmp_path / "begun").touch()
                    wake.wait(180)  # Until the new weights are queued.

            self.model.model.norm.register_forward_pre_hook(pause)
            return backend

    collector = make(
        numbered_env(tokenizer, prompts_per_batch=1),
        Pausing(model, tokenizer, max_new_tokens=40, ignore_eos=True),
        total_batches=1,
        replay_buffer=(buffer := ReplayBuffer(storage=LazyStackStorage(9))),
    )
    reports = computing_reports(collector)
    collector.start()
    wait_until(lambda: reports and (tmp_path / "begun").exists())
    with torch.no_grad():
        model.model.norm.weight.zero_()  # From then on, all tokens are equally likely.
    collector.update_policy_weights_()
    collector.wait()
    is_new = (buffer[0]["log_probs", "response"] + torch.tensor(260.0).log()).abs() < 1e-5
    switch = int(is_new.int().argmax())
    assert 0 < switch < 40 and is_new[switch:].all()
    assert buffer[0]["policy_versions", "response"].tolist() == is_new.tolist()
    assert buffer[0]["policy_version"] == 0


def test_start_feeds_a_buffer_within_the_bound_and_makes_up_for_dropped_groups(make, tokenizer):
    env = numbered_env(
        tokenizer, Reward(lambda prompt, tokens: int(prompt) % 3 and tokens[0] + tokens[-1] / 999)
    )
    buffer = ReplayBuffer(storage=LazyStackStorage(99), transform=MCAdvantage(2, drop_flat_groups=True))
    collector = make(env, max_staleness=1, replay_buffer=buffer)
    with pytest.raises(RuntimeError, match=r"after start\(\)"):
        collector.wait()
    collector.start()
    for version in range(8):
        collector.wait()
        wait_until(lambda: collector._writer.has_fed(version + 1))  # noqa: B023
        time.sleep(0.05)
        assert len(buffer) == 4 * (version + 2)
        assert buffer[4 * version : 4 * version + 4]["policy_version"].min() >= version - 1
        with collector.pause():
            collector.update_policy_weights_()
            time.sleep(0.1)
            waiting = {request[0] for request in collector.state_dict()["tickets"]}
            known = waiting | set(prompts_of(buffer[:]))
            assert len(buffer) == 4 * (version + 2)
            assert known >= {prompt for prompt in range(max(known)) if prompt % 3}
    assert collector.stats()["dropped_rows"] == 0


def test_failing_and_overlong_prompts_are_replaced_until_all_fail(make, tokenizer, tmp_path):
    def fail(prompt):
        if prompt == 1 or (tmp_path / "all").exists():
            raise KeyError("the cause")

    class Failing(Transform):
        def _step(self, tensordict, next_tensordict):
            fail(int(tensordict[0]["prompt_id"]))
            return next_tensordict

    short = len(LLMEnv(["0"], tokenizer).reset()[0]["context"])
    env = numbered_env(tokenizer, Failing(), prompts=12, max_prompt_tokens=short)
    collector = make(env, max_staleness=0)
    with pytest.warns(UserWarning) as caught:
        batches = [prompts_of(collector.next()) for _ in range(5)]
    assert batches == [[0, 2], [3, 4], [5, 6], [7, 8], [0, 9]]
    assert (collector.stats()["failed_groups"], env.skipped_prompts) == (1, {10, 11})
    said = " ".join(str(warning.message) for warning in caught)
    assert "prompt 1 failed 2 times" in said and "max_prompt_tokens" in said
    (tmp_path / "all").touch()
    with (
        pytest.warns(UserWarning),
        pytest.raises(RuntimeError, match=r"(?s)16 prompts in a row.*the cause.*in fail"),
    ):
        collector.next()


def test_a_killed_worker_is_replaced_a_bounded_number_of_times_and_loses_no_prompt(
    make, model, tokenizer, tmp_path
):
    def trouble(prompt):
        if prompt == 3 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if prompt == 7:
            ctypes.string_at(0)

    collector = make(numbered_env(tokenizer, partner(trouble)), max_staleness=0, max_restarts=1)
    assert prompts_of(collector.next()) == [0, 1]
    collector.update_policy_weights_(learner := tiny_model(seed=1))
    with pytest.warns(UserWarning, match="started again.*Killed"):
        batch = collector.next()
    assert (prompts_of(batch), collector.stats()["worker_restarts"]) == ([2, 3], 1)
    assert_sampler_is_exact(learner, batch)
    assert prompts_of(collector.next()) == [4, 5]
    with pytest.raises(RuntimeError, match=r"(?s)after 1 restarts.*Segmentation fault.*in trouble"):
        collector.next()


def test_a_policy_that_raises_stops_the_run_with_its_traceback_and_never_ends_the_data(make, tokenizer):
    def policy(batch):
        for one in batch:
            one["text", "response"] = "a"
            if one["prompt_id"] == 2:
                raise StopIteration("the cause")
        return batch

    collector = make(numbered_env(tokenizer), policy, max_staleness=0, max_restarts=0)
    batch = collector.next()
    assert (batch[0]["next", "messages"][-1]["content"], batch["policy_version"].tolist()) == ("a", [0] * 4)
    with pytest.raises(RuntimeError, match=r"(?s)the cause.*Traceback.*in policy"):
        collector.next()
    with pytest.raises(RuntimeError, match="the cause"):
        collector.next()


def test_a_failure_of_the_model_is_the_workers_and_not_a_prompts(make, model, tokenizer):
    class Broken(TransformersPolicy):
        def _backend(self, version, wake):
            raise MemoryError("the cause")

    collector = make(make_env(tokenizer, turns=3), Broken(model, tokenizer, max_new_tokens=2), max_restarts=0)
    with pytest.raises(RuntimeError, match=r"(?s)after 0 restarts.*the cause.*in _backend"):
        collector.next()
    assert collector.stats()["failed_groups"] == 0


def test_a_worker_that_cannot_start_or_take_the_weights_is_not_tried_again(make, tokenizer):
    broken = AsyncLLMCollector(make_env(tokenizer), policy_factory=lambda: Path("/no/such/file").read_text())
    misfit = make(model=torch.compile(tiny_model(hidden_size=16)))
    unfed = AsyncLLMCollector(make_env(tokenizer), policy_factory=lambda: torch.nn.Linear(1, 1))
    unfed.update_policy_weights_()
    for collector, cause in [(broken, "No such file"), (misfit, "has the shape"), (unfed, "give model=")]:
        with pytest.raises(RuntimeError, match=f"worker 0 failed: .*{cause}"):
            collector.next()
        assert collector.stats()["worker_restarts"] == 0


@pytest.mark.fresh_interpreters
def test_a_scorer_can_use_signals_and_a_slow_one_holds_up_no_other_group(make, tokenizer, tmp_path):
    def with_signal(tokens, prompt):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        while prompt == "0" and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return tokens[0] / 260

    collector = make(numbered_env(tokenizer, Reward(with_signal)))
    batch = collector.next()
    (tmp_path / "go").touch()
    assert 0 not in prompts_of(batch)
    expected = [first_token(one["tokens", "response"].tolist()) for one in batch]
    assert batch["next", "reward"].flatten().tolist() == pytest.approx(expected)


def test_groups_share_the_object_behind_a_tool_and_have_their_own_state(tokenizer):
    class Index:
        def search(self, query: str):
            return query

    index = Index()
    pool = EnvPool(numbered_env(tokenizer, Tools(index.search), partner(print)))
    with pool.lease(GroupRequest(0, 0)) as first, pool.lease(GroupRequest(1, 9)) as second:
        assert all(env.transform[0]._functions["search"].__self__ is index for env in (first, second))
        assert first.transform[1]._partners is not second.transform[1]._partners


def test_the_learner_leaves_cores_to_a_computing_worker_and_takes_them_back(make, model, monkeypatch):
    threads = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    collector = make(threads=3)
    collector._publish()
    for computing in (1, 0, 1):
        collector._cores.computing_workers = lambda count=computing: count
        model.model.norm.weight.sum().backward()
    collector.shutdown()
    assert threads == [8, 5, 8, 5, 8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_staleness": 1, "update_every": 3}, "would deadlock"),
        ({"max_staleness": -1}, "max_staleness"),
        ({"num_workers": 2, "gpus": ["0"]}, "one entry for each"),
        ({"policy_factory": list}, "either a policy"),
        ({"policy": lambda batch, lock=threading.Lock(): batch}, "policy cannot be sent"),  # noqa: B008
        ({"max_stalenes": 1}, "max_stalenes"),
    ],
)
def test_what_cannot_work_is_refused(make, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(**options)


def test_a_function_that_wraps_a_policy_is_said_to_get_no_weights(make, model, tokenizer):
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=2)
    collector = make(numbered_env(tokenizer), lambda batch: policy(batch), max_staleness=0)
    collector.next()
    with pytest.warns(UserWarning, match="a model that it calls is never updated"):
        collector.update_policy_weights_()
        collector.next()


class Wrapping(TransformersPolicy):
    def forward(self, batch):
        return super().forward(batch)


def test_a_subclass_that_overrides_forward_gets_new_weights(make, model, tokenizer):
    collector = make(numbered_env(tokenizer), Wrapping(model, tokenizer, max_new_tokens=2), max_staleness=0)
    collector.next()
    with torch.no_grad():
        model.lm_head.weight.mul_(3)
    collector.update_policy_weights_()
    assert_sampler_is_exact(model, collector.next())
