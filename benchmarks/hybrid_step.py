"""A whole step (sampling, the loss's passes, AdamW) on a random hybrid, with shared prefixes and padded.

    python benchmarks/hybrid_step.py [--prompts 1 --samples 8 --prompt-tokens 256 --new-tokens 32]

The model has the shapes of LFM2-350M: ten convolutional layers and six of attention. Both sides sample in the
same way, and take turns on the same weights.
"""

import argparse
import dataclasses
import statistics
import time
from unittest import mock

import torch
from tensordict import TensorDict, lazy_stack
from transformers import AutoConfig, AutoModelForCausalLM

from torchrl_llm import GRPOLoss, TransformersPolicy
from torchrl_llm.modules import scorer
from torchrl_llm.modules.capabilities import find_capabilities

SHAPES = {"hidden_size": 1024, "intermediate_size": 6656, "vocab_size": 65536, "num_hidden_layers": 16}
SHAPES |= {"num_attention_heads": 16, "num_key_value_heads": 8}
LAYERS = ["full_attention" if index in (2, 5, 8, 10, 12, 14) else "conv" for index in range(16)]
HYBRID = AutoConfig.for_model("lfm2", layer_types=LAYERS, **SHAPES)


class Digits:
    def decode(self, tokens: list[int], **options: object) -> str:
        return str(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in {
        "prompts": 1,
        "samples": 8,
        "prompt-tokens": 256,
        "new-tokens": 32,
        "steps": 2,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(HYBRID)
    print(f"{model.num_parameters() / 1e6:.0f}M parameters")
    policy = TransformersPolicy(model, Digits(), max_new_tokens=options.new_tokens, ignore_eos=True, seed=0)
    loss, optimizer = GRPOLoss(model), torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    found = find_capabilities(model)
    assert found.packed and found.mixers

    def step(packed: bool) -> list[float]:
        prompts = torch.randint(1000, 60000, (options.prompts, options.prompt_tokens))
        rows = [
            TensorDict(tokens={"prompt": prompt}, advantage=torch.randn(()))
            for prompt in prompts.repeat_interleave(options.samples, 0)
        ]
        began = time.perf_counter()
        batch = policy(lazy_stack(rows))
        sampled = time.perf_counter()
        with mock.patch.object(
            scorer, "find_capabilities", lambda _: dataclasses.replace(found, packed=packed)
        ):
            loss.backward(batch)
        optimizer.step()
        optimizer.zero_grad()
        ended = time.perf_counter()
        return [ended - began, sampled - began, ended - sampled, loss._tokens_run]

    step(True)
    results = [(step(True), step(False)) for _ in range(options.steps)]
    for name, steps in zip(("shared", "padded"), zip(*results, strict=True), strict=True):
        whole, sampling, training, tokens = map(statistics.median, zip(*steps, strict=True))
        print(
            f"{name}: {whole:.1f} s (sampling {sampling:.1f}, training {training:.1f}), {tokens:.0f} tokens"
        )


if __name__ == "__main__":
    main()
