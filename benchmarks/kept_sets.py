"""Measures the kept sets of top-p sampling on a real model: their size, and the head's work in scoring them.

python benchmarks/kept_sets.py
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchrl_llm import LLMEnv, TransformersPolicy, compute_log_probs
from torchrl_llm.data.kept import KeptSets
from torchrl_llm.data.rows import KEPT_COUNTS, KEPT_TOKENS, LOG_PROBS, Turn, stack_rows
from torchrl_llm.modules.model.head import _chunks

PROMPTS = {
    "maths": [
        "A box holds 12 eggs. Ana buys 7 boxes and breaks 5 eggs. How many are left? Think step by step.",
        "A train covers 180 km in 2.5 hours. How far does it get in 4 hours? Think step by step.",
    ],
    "prose": ["Write a short story about a lighthouse.", "What should I think of before moving abroad?"],
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--top-k", type=int, default=512)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer, vocabulary = AutoTokenizer.from_pretrained(options.model), model.config.vocab_size
    policy = TransformersPolicy(
        model, tokenizer, max_new_tokens=128, top_k=options.top_k, top_p=options.top_p, seed=0
    )
    for name, prompts in PROMPTS.items():
        envs = [LLMEnv([prompt], tokenizer, group_size=4) for prompt in prompts]
        batch = policy(stack_rows(row for env in envs for row in env.reset()))
        sets = KeptSets.joined([KeptSets.of(Turn(row)) for row in batch])
        size = sum(row[key].nbytes for row in batch for key in (KEPT_TOKENS, KEPT_COUNTS))
        logits = sum(chunk.size for chunk in _chunks(torch.empty(len(sets)), vocabulary, sets))
        scored = torch.cat(compute_log_probs(model, batch))
        gaps = (scored - torch.cat([row[LOG_PROBS] for row in batch])).abs()
        print(
            f"{name}: {len(sets)} tokens, sets of {sets.counts.mean():.1f} "
            f"(median {np.median(sets.counts):g}), "
            f"{size / len(sets):.0f} bytes a token, {(sets.counts == 1).mean():.1%} of one token, "
            f"{(sets.counts >= options.top_k).mean():.1%} at top_k, largest {sets.counts.max()}, "
            f"{logits / len(sets) / vocabulary:.1%} of the head's logits, largest gap {gaps.max():.1e}"
        )


if __name__ == "__main__":
    main()
