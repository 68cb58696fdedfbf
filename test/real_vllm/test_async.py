"""vLLM inside async workers."""

import os
import signal
import time

import torch
from multi_turn import make_env
from policy_contract import contract_model, log_probs_by_version
from runs import (
    descendants,
    finish,
    has_ended,
    start,
    step_lines,
    wait_for_step,
    wait_until,
)

from torchrl_llm import AsyncLLMCollector, VLLMEngine, VLLMPolicy

SMALL = "rollout.backend=vllm vllm.options.kv_cache_memory_bytes=134217728"


def test_a_policys_engine_moves_to_the_worker_and_takes_weights_in_flight(tokenizer):
    model, models = contract_model(), [contract_model()]
    engine = VLLMEngine(kv_cache_memory_bytes=1 << 27)
    policy = VLLMPolicy(model, tokenizer, max_new_tokens=200, ignore_eos=True, engine=engine)
    env = make_env(tokenizer, group_size=2, prompts_per_batch=1)
    with AsyncLLMCollector(env, policy, max_staleness=1) as collector:
        for version in range(1, 12):
            batch = collector.next()
            for row in batch:
                expected = log_probs_by_version(models, row)
                torch.testing.assert_close(row["log_probs", "response"], expected, atol=1e-4, rtol=0)
            if any(len(row["policy_versions", "response"].unique()) > 1 for row in batch):
                return
            time.sleep(0.1 * version)  # For the group that the last update let begin to be under way.
            models.append(contract_model(seed=version))
            model.load_state_dict(models[-1].state_dict())
            collector.update_policy_weights_()
    raise AssertionError("no response was under way at any update")


def test_a_killed_learner_leaves_no_server_and_resumes_with_the_checkpoints_weights(arguments, tmp_path):
    changes = (
        f"{SMALL} mode=async max_staleness=0 vllm.servers=1 train.steps=500 checkpoint.every=2 train.lr=1e-2"
    )
    process = start("train", *arguments(changes))
    wait_for_step(tmp_path / "run", 3)
    children = descendants(process)
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, children)), 30)
    process.communicate()
    steps = (tmp_path / "run/metrics.jsonl").read_text().count("\n") + 1
    finish(start("resume", tmp_path / "run", "vllm.servers=0", f"train.steps={steps}"))
    assert [line["log_prob_gap"] < 1e-4 for line in step_lines(tmp_path / "run")] == [True] * steps
