"""Rewards that compute long get more processes, as far as the cores allow."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from runs import wait_until

from torchrl_llm.rewards import processes, widening
from torchrl_llm.rewards.runner import RewardRunner, make_row_sample
from torchrl_llm.rewards.widening import Widening, free_cores


def final_width(calls, seconds, cpu_share, batches=3, is_fixed=False):
    """`cpu_share` gives the part of a call's time that it computes, for a number of processes."""
    policy = Widening(1, is_fixed)
    for waiting in [*reversed(range(calls))] * batches:
        policy.note(waiting % policy.width, seconds, seconds * cpu_share(policy.width), waiting)
    return policy.width


def test_only_a_backlog_of_calls_that_compute_brings_more_processes(monkeypatch):
    monkeypatch.setattr(widening, "free_cores", lambda: 24)
    assert final_width(512, 0.2, lambda _: 1) == 24
    assert final_width(512, 0.01, lambda _: 1) in (4, 8)  # Each then has about a second of a batch.
    assert final_width(512, 0.2, lambda width: min(1, 2 / width)) == 4  # Others leave it two cores.
    assert final_width(512, 0.001, lambda _: 1) == 1
    assert final_width(512, 0.2, lambda _: 0.05) == 1
    assert final_width(512, 0.2, lambda _: 1, is_fixed=True) == 1


def test_a_first_call_that_imports_a_library_does_not_count(monkeypatch):
    monkeypatch.setattr(widening, "free_cores", lambda: 24)
    policy = Widening(1, is_fixed=False)
    for seconds in [5.0, 0.001, 0.001]:
        policy.note("the first", seconds, seconds, waiting=500)
    assert policy.width == 1


@pytest.mark.parametrize(
    ("groups", "files", "ranks", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 1, 16),
        ("0::/", {"cpu.max": "max 100000"}, 4, 13),
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 1, 3),
        ("0::/", {"cpu.max": "200000 100000"}, 8, 1),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "600000", "cpu/a/cpu.cfs_period_us": "100000"}, 1, 6),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 1, 16),
    ],
)
def test_the_free_cores_follow_affinity_quotas_and_ranks(
    groups, files, ranks, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    for name, text in (
        {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_cores(tmp_path) == expected


@pytest.mark.parametrize(("workers", "expected"), [(None, 2), (1, 1)])
def test_a_batch_spreads_over_new_processes_and_keeps_its_order(workers, expected, monkeypatch):
    monkeypatch.setattr(widening, "free_cores", lambda: 2)
    exchange = processes._exchange

    def as_if_slow(process, message, limit):
        answer = exchange(process, message, limit)
        return (answer[0], (1.0, 1.0)) if isinstance(message[0], int) else answer

    monkeypatch.setattr(processes, "_exchange", as_if_slow)
    samples = [make_row_sample({"prompt": "", "response": str(index)}, None) for index in range(20)]
    with closing(
        RewardRunner(lambda response: 100 * os.getpid() + int(response), timeout=60, workers=workers)
    ) as runner:
        values = [divmod(score.reward, 100) for score in runner.score(samples, range(20))]
    assert [index for _, index in values] == list(range(20))
    assert len({process for process, _ in values}) == expected


def test_a_slow_call_holds_up_no_other_caller_when_the_width_grows(tmp_path, monkeypatch):
    def reward(response):
        (tmp_path / response).touch()
        while response == "slow" and not (tmp_path / "other").exists():
            time.sleep(0.01)
        return 1.0

    def score(*responses):
        samples = [make_row_sample({"prompt": "", "response": one}, None) for one in responses]
        return [one.reward for one in runner.score(samples, [0] * len(samples))]

    monkeypatch.setattr(widening, "free_cores", lambda: 2)
    with closing(runner := RewardRunner(reward, timeout=20)), ThreadPoolExecutor() as pool:
        first = pool.submit(score, "slow", "quick")
        wait_until((tmp_path / "slow").exists)
        with (own := runner._processes[0])._changed:
            own._widening.width = 2
            own._add_worker()
            own._changed.notify_all()
        assert (score("other"), first.result()) == ([1], [1, 1])
