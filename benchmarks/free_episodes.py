"""How long a rollout takes when its tools wait unevenly, in lockstep and with free episodes.

There are 64 episodes, in 8 groups of 8. Each has four turns, and calls a tool after each of the first three.
One of an episode's calls waits 4 units, and the other two wait 1. Which is the long one goes round with the
episode. So every episode waits 6 units, while lockstep waits for a long call at every turn: 12 units, twice
what it need. As all episodes wait alike, each is a slowest one. The unit is set so that those 6 units are
`--share` times the rollout with instant tools.

The model samples every turn to its token limit. An untrained one writes no calls, so a parser makes one of
each response. The target is that the free rollout takes at most 1.2 times the longer of two bounds: the same
rollout with instant tools, and its slowest episode alone. With a share of 0.5 the first is the longer, and
with 4 the second. In both, lockstep takes about twice that bound. Near a share of 1 no schedule meets the
target: the last episode's waits begin only when all first turns are done, a quarter of the model's work.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from contextlib import ExitStack
from pathlib import Path

import torch
from _peer import MODEL
from torchrl.envs import Compose, Transform, TransformedEnv
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import torchrl_llm as llm

GROUPS, GROUP_SIZE, TURNS = 8, 8, 4
LONG, SHORT = 4, 1
UNITS = LONG + SHORT * (TURNS - 2)


def wait(seconds: float) -> str:
    """Waits.

    Args:
        seconds: How long.
    """
    time.sleep(seconds)
    return "ok"


def parse(response: str) -> list[dict]:
    _, found, seconds = response.rpartition("wait=")
    return [{"name": "wait", "arguments": {"seconds": float(seconds)}}] if found else []


class AsksToWait(Transform):
    """Ends the text of each response but the last with its episode's wait. The unit is read from a file."""

    def __init__(self, unit: Path, independent_episodes: bool) -> None:
        super().__init__()
        self.unit, self.independent_episodes = unit, independent_episodes

    def _step(self, tensordict, next_tensordict):
        unit = float(self.unit.read_text())
        for row, result in zip(tensordict.unbind(0), next_tensordict.unbind(0), strict=True):
            if (turn := int(row["turn"])) < TURNS - 1:
                units = LONG if int(row["episode_id"]) % (TURNS - 1) == turn else SHORT
                result["messages"][-1]["content"] += f" wait={units * unit}"
        return next_tensordict

    def _inv_call(self, tensordict):
        for row in tensordict.unbind(0):
            row["finish_reason"] = "stop_string"  # A response that was cut off would end its episode.
        return tensordict


async def no_reward() -> float:
    return 0.0


def make_collector(mode: str, policy, tokenizer, unit: Path, lockstep: bool, is_alone: bool = False):
    """A worker plays a group in lockstep if a transform does not say that its episodes are independent."""
    prompts = [f"What is {index} times {index + 7}?" for index in range(GROUPS)]
    sizes = {} if is_alone else {"group_size": GROUP_SIZE, "prompts_per_batch": GROUPS}
    transforms = (
        AsksToWait(unit, not lockstep),
        llm.Tools(wait, parser=parse, timeout=600),
        llm.Reward(no_reward),
    )
    env = TransformedEnv(llm.LLMEnv(prompts, tokenizer, seed=0, **sizes), Compose(*transforms))
    if mode == "sync":
        return llm.SyncLLMCollector(env, policy, lockstep=lockstep)
    return llm.AsyncLLMCollector(env, policy, max_staleness=0)


def seconds_a_rollout(collector, unit: Path, seconds: float, rounds: int) -> float:
    """Each rollout has new weights, so that none finds its prompts in the cache."""
    unit.write_text(str(seconds))
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        collector.update_policy_weights_()
        batch = collector.next()
        times.append(time.perf_counter() - began)
        assert len(batch) == TURNS * collector.env.batch_size[0]
        assert batch["next", "tools", "errors"].sum() == 0
    return statistics.median(times)


def compare(mode: str, policy, tokenizer, unit: Path, shares: list[float], rounds: int) -> None:
    with ExitStack() as stack:
        free, lockstep, alone = (
            stack.enter_context(make_collector(mode, policy, tokenizer, unit, *kind))
            for kind in ([False], [True], [False, True])
        )
        for collector in (alone, *[free, lockstep] * (mode == "async")):
            seconds_a_rollout(collector, unit, 0, 1)
        instant, in_step = (seconds_a_rollout(one, unit, 0, rounds) for one in (free, lockstep))
        print(f"{mode}, instant tools: free {instant:.2f} s, lockstep {in_step:.2f} s", flush=True)
        for share in shares:
            seconds = share * instant / UNITS
            freed, waited, slowest = (
                seconds_a_rollout(one, unit, seconds, rounds) for one in (free, lockstep, alone)
            )
            print(
                f"{mode}, waits {SHORT * seconds:.2f} and {LONG * seconds:.2f} s: lockstep {waited:.2f} s, "
                f"free {freed:.2f} s, slowest alone {slowest:.2f} s. "
                f"Free is {freed / max(instant, slowest):.2f}x the longer bound (target 1.2), "
                f"and lockstep {waited / freed:.2f}x free",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", action="store_true", help=f"use {MODEL}, and not a tiny random model")
    parser.add_argument("--modes", nargs="+", choices=["sync", "async"], default=["sync", "async"])
    parser.add_argument("--share", nargs="+", type=float, default=[0.5, 4.0])
    parser.add_argument("--tokens", type=int, default=8, help="in each turn")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "the episodes of a group wait for each other")
    if options.real:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
        config = AutoConfig.from_pretrained(MODEL, num_attention_heads=4, num_key_value_heads=2, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    policy = llm.TransformersPolicy(model, tokenizer, max_new_tokens=options.tokens, ignore_eos=True, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        for mode in options.modes:
            compare(mode, policy, tokenizer, Path(folder, "unit"), options.share, options.rounds)


if __name__ == "__main__":
    main()
