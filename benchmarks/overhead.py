"""What a step costs without a model (env, rows, buffer, advantage), and how soon the command answers."""

import argparse
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from _peer import MODEL
from torchrl.data import LazyStackStorage, ReplayBuffer
from torchrl.envs import TransformedEnv
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchrl_llm as llm

GROUP_SIZE, NEW_TOKENS = 8, 64
REPEATS = {32: 21, 512: 5, 4096: 3}  # By the number of rows in a step.


class InstantBackend(list):
    add, close = list.extend, list.clear

    def advance(self):
        done, self[:] = self[:], []
        for one in done:
            one.tokens, one.log_probs, one.versions = ([value] * NEW_TOKENS for value in (500, -1.0, 0))
            one.finish_reason = "length"
        return done


class InstantPolicy(llm.TransformersPolicy):
    """Reads and writes rows as ever, but leaves the model out."""

    def _backend(self, version, wake):
        return InstantBackend()


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def make_step(rows: int, policy: llm.TransformersPolicy, tokenizer) -> Callable[[], object]:
    prompts = [f"{index}" + " word" * 100 for index in range(1024)]
    env = llm.LLMEnv(prompts, tokenizer, group_size=GROUP_SIZE, prompts_per_batch=rows // GROUP_SIZE)
    collector = llm.SyncLLMCollector(TransformedEnv(env, llm.Reward(lambda: random.random())), policy)
    buffer = ReplayBuffer(storage=LazyStackStorage(rows), transform=llm.MCAdvantage(GROUP_SIZE))

    batches = iter(collector)

    def step() -> None:
        buffer.extend(next(batches))
        assert len(buffer[:]) == rows

    return step


def time_commands() -> None:
    for arguments in (["--help"], ["train", "train.stepz=3"], ["train", "rollout.group_size=1"]):
        command = [sys.executable, "-m", "torchrl_llm", *arguments]
        seconds = median_seconds(lambda command=command: subprocess.run(command, capture_output=True), 5)
        print(f"torchrl-llm {' '.join(arguments)}: {seconds:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", choices=REPEATS, help="time only steps of these sizes")
    sizes = parser.parse_args().rows
    if sizes is None:
        time_commands()
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
    policy = InstantPolicy(model, tokenizer, max_new_tokens=NEW_TOKENS)
    for rows in sizes or REPEATS:
        seconds = median_seconds(make_step(rows, policy, tokenizer), REPEATS[rows])
        print(f"{rows} rows: {seconds * 1e3:.0f} ms, or {seconds / rows * 1e3:.2f} ms a row", flush=True)


if __name__ == "__main__":
    main()
