"""Steps per second of the demo, sync and async, without waiting and with a reward that waits.

The modes take turns, each run in a process of its own. The wait is set to the median sync step without it.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from torchrl_llm.trainers import read_metrics

MODES = {
    "sync": [],
    "async 1": ["mode=async", "max_staleness=1"],
    "async 2": ["mode=async", "max_staleness=2"],
}
EPISODES = 32
# The pipeline is filling in the first steps, and draining in the last.
SKIPPED_FIRST, SKIPPED_LAST = 3, 2

REWARD = """
import random, time

def noise():
    time.sleep({seconds})
    return random.random()
"""


def seconds_a_step(mode: str, wait: float, steps: int) -> float:
    """Rewards are random and the rate is tiny, so that every step does the same work."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "reward.py").write_text(REWARD.format(seconds=wait / EPISODES))
        settings = [f"reward={folder}/reward.py:noise", f"run.dir={folder}/run", "train.lr=1e-9"]
        settings += ["scoring.workers=1"]  # Async mode must not gain by waiting in parallel.
        settings += [
            f"train.steps={SKIPPED_FIRST + steps + SKIPPED_LAST}",
            "eval.every=0",
            "checkpoint.every=0",
        ]
        command = [sys.executable, "-m", "torchrl_llm", "train", "demo", *settings, *MODES[mode]]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        lines = read_metrics(Path(folder, "run"))[SKIPPED_FIRST:-SKIPPED_LAST]
    parts = [name for name in lines[0] if name.startswith("seconds/")]
    profile = ", ".join(f"{name[8:]} {statistics.fmean(line[name] for line in lines):.2f}" for name in parts)
    seconds = statistics.fmean(line["seconds"] for line in lines)
    print(f"  {mode}: {seconds:.2f} s ({profile})", flush=True)
    return seconds


def compare(wait: float, steps: int, rounds: int) -> float:
    print(f"The reward waits {wait:.2f} s a step")
    results = [{mode: seconds_a_step(mode, wait, steps) for mode in MODES} for _ in range(rounds)]
    for mode in list(MODES)[1:]:
        ratios = sorted(result["sync"] / result[mode] for result in results)
        print(f"{mode}: {statistics.median(ratios):.2f}x sync ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    return statistics.median(result["sync"] for result in results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    compare(compare(0, options.steps, options.rounds), options.steps, options.rounds)
