"""Whole runs that sample with top-p."""

import pytest
from helpers import ROOT
from runs import finish, start, step_lines
from trainers.test_resume import EVERYTHING, assert_same_run

from torchrl_llm.cli import main

TRUNCATED = f"{EVERYTHING} rollout.top_p=0.8 rollout.top_k=40 rollout.group_size=2"


def assert_exact(steps):
    gaps = [line["log_prob_gap"] for line in steps if "log_prob_gap" in line]
    assert max(gaps) < 1e-4 and any(line["replay/share"] for line in steps)
    assert len(gaps) > 1 and steps[-1]["kl_to_ref"] > 0
    assert max(line.get("entropy", 0) for line in steps) < 3.5  # Of at most 32 tokens, and not of 260.


def test_a_run_with_replay_resumes_exactly(run, tmp_path):
    assert_exact(steps := run(f"{TRUNCATED} eval.every=0 train.steps=4", "whole", reward="rarely"))
    assert steps[1]["replay/share"] > 0  # The first step after the resume draws rows that were saved.
    run(f"{TRUNCATED} eval.every=0 train.steps=1", reward="rarely")
    assert main(["resume", "--traceback", str(tmp_path / "run"), "train.steps=4"]) == 0
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.sweep
def test_a_run_killed_20_times_ends_bit_identical(run, arguments, tmp_path):
    changes = f"{TRUNCATED} train.steps=1000 checkpoint.every=2 eval.every=0"
    killed = tmp_path / "killed"
    output = finish(start(ROOT / "test/kill_and_resume.py", killed, *arguments(changes, "killed", "rarely")))
    assert output.count("killed while") == 20
    assert_exact(run(f"{changes} train.steps={len(step_lines(killed))}", reward="rarely"))
    assert_same_run(killed, tmp_path / "run")


@pytest.mark.sweep
@pytest.mark.parametrize(("changes", "ranks"), [("mode=async max_staleness=0", 1), ("", 2)])
def test_the_sets_reach_the_learner_from_a_worker_and_its_other_ranks(changes, ranks, arguments, tmp_path):
    changes = f"{TRUNCATED} {changes} train.steps=6 eval.every=0"
    finish(start("train", *arguments(changes, reward="rarely"), ranks=ranks))
    assert_exact(step_lines(tmp_path / "run"))
