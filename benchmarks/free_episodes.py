"""How long a rollout takes when its tools wait unevenly, in lockstep and with free episodes.

There are 64 episodes, in 8 groups of 8. Each has four turns, and calls a tool after each of the first three.
The model samples every turn to its token limit. An untrained one writes no calls, so a parser makes one of
each response. The target is that the free rollout takes at most 1.2 times the longer of two bounds: the same
rollout with instant tools, and its slowest episode alone.

Waits are set from the time W of the rollout with instant tools, so that lockstep takes about twice the bound:

- `slow`: one of each episode's calls waits 8/3 W, and the two others 2/3 W. Which is the long one goes round
  with the episode. So an episode waits 4 W in all, and lockstep 8 W.
- `stragglers`: at each turn, another episode of each group waits W/3, and the seven others W/48. Lockstep
  adds W to the model's work.
- `quick`: as `slow`, but with W/3 and W/12. Lockstep adds W here too. Responses of
  one length end together, and the model then has nothing to do until the first tool returns.
- `level`: as `slow`, but with 2/3 W and W/6. Here the two bounds are equal, and lockstep takes three times as
  long. No schedule reaches the bound, since all first turns have to be sampled before the last wait can
  begin.
"""

import argparse
import json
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
# The long and the short wait as shares of W, and among how many episodes one has the long wait at a turn.
CASES = {"slow": (8 / 3, 2 / 3, 3), "stragglers": (1 / 3, 1 / 48, 8), "quick": (1 / 3, 1 / 12, 3)}
CASES["level"] = 2 / 3, 1 / 6, 3
INSTANT = 0, 0, 1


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
    """Ends the text of each response but the last with its episode's wait. A file says what the waits are."""

    def __init__(self, file: Path, independent_episodes: bool) -> None:
        super().__init__()
        self.file, self.independent_episodes = file, independent_episodes

    def _step(self, tensordict, next_tensordict):
        long, short, period = json.loads(self.file.read_text())
        for row, result in zip(tensordict.unbind(0), next_tensordict.unbind(0), strict=True):
            if (turn := int(row["turn"])) < TURNS - 1:
                seconds = long if int(row["episode_id"]) % period == turn else short
                result["messages"][-1]["content"] += f" wait={seconds}"
        return next_tensordict

    def _inv_call(self, tensordict):
        for row in tensordict.unbind(0):
            row["finish_reason"] = "stop_string"  # A response that was cut off would end its episode.
        return tensordict


async def no_reward() -> float:
    return 0.0


def make_collector(mode: str, policy, tokenizer, file: Path, lockstep: bool, is_alone: bool = False):
    """A worker plays a group in lockstep if a transform does not say that its episodes are independent."""
    prompts = [f"What is {index} times {index + 7}?" for index in range(GROUPS)]
    sizes = {} if is_alone else {"group_size": GROUP_SIZE, "prompts_per_batch": GROUPS}
    transforms = (
        AsksToWait(file, not lockstep),
        llm.Tools(wait, parser=parse, timeout=600),
        llm.Reward(no_reward),
    )
    env = TransformedEnv(llm.LLMEnv(prompts, tokenizer, seed=0, **sizes), Compose(*transforms))
    if mode == "sync":
        return llm.SyncLLMCollector(env, policy, lockstep=lockstep)
    return llm.AsyncLLMCollector(env, policy, max_staleness=0)


def seconds_a_rollout(collector, file: Path, waits: tuple, rounds: int) -> float:
    """Each rollout has new weights, so that none finds its prompts in the cache."""
    file.write_text(json.dumps(waits))
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        collector.update_policy_weights_()
        batch = collector.next()
        times.append(time.perf_counter() - began)
        assert len(batch) == TURNS * collector.env.batch_size[0]
        assert batch["next", "tools", "errors"].sum() == 0
    return statistics.median(times)


def compare(mode: str, policy, tokenizer, file: Path, cases: list[str], rounds: int) -> None:
    with ExitStack() as stack:
        free, lockstep, alone = (
            stack.enter_context(make_collector(mode, policy, tokenizer, file, *kind))
            for kind in ([False], [True], [False, True])
        )
        for collector in (alone, *[free, lockstep] * (mode == "async")):
            seconds_a_rollout(collector, file, INSTANT, 1)
        instant, in_step = (seconds_a_rollout(one, file, INSTANT, rounds) for one in (free, lockstep))
        print(f"{mode}, instant tools: free {instant:.2f} s, lockstep {in_step:.2f} s", flush=True)
        for case in cases:
            long, short, period = CASES[case]
            long, short = long * instant, short * instant
            freed, waited = (
                seconds_a_rollout(one, file, (long, short, period), rounds) for one in (free, lockstep)
            )
            slowest = seconds_a_rollout(
                alone, file, (long, short, TURNS - 1), rounds
            )  # It has one long wait.
            print(
                f"{case}, waits of {long:.2f} and {short:.2f} s: lockstep {waited:.2f} s, "
                f"free {freed:.2f} s, slowest alone {slowest:.2f} s. "
                f"Free is {freed / max(instant, slowest):.2f}x the longer bound (target 1.2), "
                f"and lockstep {waited / max(instant, slowest):.2f}x",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", action="store_true", help=f"use {MODEL}, and not a tiny random model")
    parser.add_argument("--mode", choices=["sync", "async"], default="sync")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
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
        compare(options.mode, policy, tokenizer, Path(folder, "waits"), options.cases, options.rounds)


if __name__ == "__main__":
    main()
