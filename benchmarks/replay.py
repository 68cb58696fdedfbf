"""Times draws from a full SSRReplayBuffer of 10,000 rows and of 100,000."""

import random
import statistics
import time

import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack

from torchrl_llm import SSRReplayBuffer

BATCH, ROUNDS = 32, 200


def make_rows(count: int, version: int) -> TensorDictBase:
    """Three rows in four have no advantage, as late in a run."""
    tokens = {"prompt": torch.arange(128), "response": torch.arange(64)}
    advantages = [random.gauss(0, 1) * (random.random() < 0.25) for _ in range(count)]
    rows = [{"tokens": tokens, "advantage": [[value]], "policy_version": version} for value in advantages]
    return lazy_stack([TensorDict(row) for row in rows])


def main() -> None:
    random.seed(0)
    buffers = {
        size: SSRReplayBuffer(size, batch_size=BATCH, max_age=10**6, seed=0) for size in (10_000, 100_000)
    }
    for size, buffer in buffers.items():
        for version in range(size // 500):
            buffer.extend(make_rows(500, version))
            buffer.sample()

    for label, fresh in (("replay only", 0), (f"after a write of {BATCH} rows", BATCH)):
        seconds: dict[int, list[float]] = {size: [] for size in buffers}
        for version in range(1000, 1000 + ROUNDS):
            for size, buffer in buffers.items():
                if fresh:
                    buffer.extend(make_rows(fresh, version))
                began = time.perf_counter()
                assert len(buffer.sample()) == BATCH
                seconds[size].append(time.perf_counter() - began)
        small, large = (statistics.median(times) for times in seconds.values())
        print(
            f"{label}: {small * 1e3:.2f} ms at 10,000 rows, "
            f"{large * 1e3:.2f} ms at 100,000 ({large / small:.2f} times)"
        )


if __name__ == "__main__":
    main()
