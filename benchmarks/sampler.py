"""Times our sampler with and without each of its three savings, on forced response lengths.

- Continuous batching, against batches that each run to their end.
- Keys and values that are kept between turns, against a prefill of each whole turn.
- A hybrid's prompts in one batch, against one prompt at a time.
"""

import argparse
import random
import time
from collections.abc import Callable
from contextlib import nullcontext

import torch
from _peer import MODEL
from hybrid_step import LAYERS, SHAPES
from tensordict import TensorDict, lazy_stack
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import torchrl_llm as llm
from torchrl_llm.modules.policies.requests import Usage


class ForcedLengths(llm.TransformersPolicy):
    def _requests(self, rows, seeds=None):
        requests = super()._requests(rows, seeds)
        for request, row in zip(requests, rows, strict=True):
            request.max_new_tokens = int(row["length"])
        return requests


def ids(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(500, 5000) for _ in range(count)]


def sample(policy: ForcedLengths, contexts: list[list[int]], lengths: list[int]) -> tuple[list, Usage]:
    rows = [
        TensorDict(tokens={"prompt": torch.tensor(c)}, length=n)
        for c, n in zip(contexts, lengths, strict=True)
    ]
    with policy.session() as session:
        batch = policy(lazy_stack(rows))
    return [row["tokens", "response"].tolist() for row in batch], session.usage


def in_calls(policy: ForcedLengths, contexts: list[list[int]], lengths: list[int], size: int) -> Usage:
    parts = [slice(start, start + size) for start in range(0, len(contexts), size)]
    return sum((sample(policy, contexts[part], lengths[part])[1] for part in parts), Usage())


def turns(policy: ForcedLengths, keeps: bool, count: int = 20) -> Usage:
    rng, total = random.Random(0), Usage()
    contexts = [ids(rng, 128)] * 4
    with policy.session() if keeps else nullcontext():
        for _ in range(count):
            responses, usage = sample(policy, contexts, [4] * len(contexts))
            total = usage if keeps else total + usage
            contexts = [[*one, *new, *ids(rng, 8)] for one, new in zip(contexts, responses, strict=True)]
    return total


def compare(title: str, sides: dict[str, Callable[[], Usage]]) -> None:
    print(title, flush=True)
    first = None
    for name, work in sides.items():
        began = time.perf_counter()
        usage = work()
        seconds = time.perf_counter() - began
        first = first or seconds
        print(
            f"  {name}: {seconds:.1f} s ({first / seconds:.2f}x), {usage.prefilled:,} tokens prefilled, "
            f"{usage.steps:.0f} steps, occupancy {usage.filled / usage.steps:.0%}",
            flush=True,
        )


def load(model: torch.nn.Module, rows: int) -> ForcedLengths:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    policy = ForcedLengths(
        model, tokenizer, max_new_tokens=256, ignore_eos=True, micro_batch_size=rows, seed=0
    )
    sample(policy, [[500, 501]], [2])
    return policy


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    rng = random.Random(0)
    policy = load(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), 16)
    contexts = [prompt for prompt in [ids(rng, 64) for _ in range(8)] for _ in range(8)]
    lengths = [min(96, 1 + int(rng.expovariate(1 / 24))) for _ in contexts]
    compare(
        f"8 x 8 rows in 16 places, with {min(lengths)} to {max(lengths)} new tokens, {sum(lengths)} in all",
        {
            "batch by batch": lambda: in_calls(policy, contexts, lengths, 16),
            "continuous": lambda: in_calls(policy, contexts, lengths, len(contexts)),
        },
    )
    compare(
        "4 episodes of 20 turns, 128 + 20 x (4 + 8) tokens",
        {"each turn whole": lambda: turns(policy, False), "kept": lambda: turns(policy, True)},
    )
    policy = load(
        AutoModelForCausalLM.from_config(AutoConfig.for_model("lfm2", layer_types=LAYERS, **SHAPES)), 16
    )
    contexts = [prompt for prompt in [ids(rng, 64) for _ in range(4)] for _ in range(4)]
    compare(
        "A random hybrid with the shapes of LFM2-350M, 4 x 4 rows of 64 + 24 tokens",
        {
            "one prompt at a time": lambda: in_calls(policy, contexts, [24] * 16, 4),
            "one batch": lambda: in_calls(policy, contexts, [24] * 16, 16),
        },
    )


if __name__ == "__main__":
    main()
