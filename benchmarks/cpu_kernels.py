"""Times sampling and the training pass with each choice of CPU kernels. They take turns on the same model.

Then it times decode steps with this machine's own choice, beside the time that reading the weights takes.
"""

import argparse
import statistics
import time

import torch
from _peer import MODEL
from machine import memory_bandwidth
from tensordict import TensorDict, lazy_stack
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchrl_llm as llm
from torchrl_llm.modules.cpu.choice import resolved

CHOICES = ["torch", "torch/layers:native", "onednn", "native"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=CHOICES)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
    if options.bf16:
        llm.use_mixed_precision(model)
    print(f"This machine's choice: {resolved('auto')}")
    policy, loss = (
        llm.TransformersPolicy(model, tokenizer, max_new_tokens=16, ignore_eos=True),
        llm.GRPOLoss(model),
    )

    def rows(groups: int, prompt_tokens: int) -> TensorDict:
        prompts = torch.randint(500, 5000, (groups, prompt_tokens)).repeat_interleave(8, 0)
        tokens = [{"prompt": prompt, "response": torch.randint(500, 5000, (64,))} for prompt in prompts]
        return lazy_stack(
            [TensorDict(tokens=own, log_probs={"response": -torch.ones(64)}, advantage=1.0) for own in tokens]
        )

    works = {
        "16 tokens for 32 rows": lambda: policy(rows(4, 8)),
        "training on 640 tokens": lambda: loss.backward(rows(1, 128)),
    }
    for work in works.values():
        work()
    times = {kernels: {name: [] for name in works} for kernels in options.kernels}
    for _ in range(options.rounds):
        for kernels in list(times):
            try:
                llm.use_cpu_kernels(model, kernels)
            except ValueError as error:
                print(error)
                del times[kernels]
                continue
            for name, work in works.items():
                began = time.perf_counter()
                work()
                times[kernels][name].append(time.perf_counter() - began)
    for kernels, own in times.items():
        parts = (
            f"{name} {statistics.median(all):.2f} s ({min(all):.2f} to {max(all):.2f})"
            for name, all in own.items()
        )
        print(f"{kernels}: {', '.join(parts)}")
    llm.use_cpu_kernels(model)
    time_decoding(model, tokenizer, options.bf16)


def time_decoding(model, tokenizer, is_bf16: bool) -> None:
    """A step's time is the difference between responses of 8 and of 28 tokens, on a short prompt."""
    head = model.get_output_embeddings().weight.numel()
    size = 4 * head + (2 if is_bf16 else 4) * (model.num_parameters(exclude_embeddings=True))
    for count in (1, 8, 16, 32):
        steps, bandwidths = [], []
        for _ in range(3):
            seconds = []
            for tokens in (8, 28):
                policy = llm.TransformersPolicy(model, tokenizer, max_new_tokens=tokens, ignore_eos=True)
                began = time.perf_counter()
                policy(
                    lazy_stack([TensorDict(tokens={"prompt": torch.arange(500, 508)}) for _ in range(count)])
                )
                seconds.append(time.perf_counter() - began)
            steps.append((seconds[1] - seconds[0]) / 20)
            bandwidths.append(memory_bandwidth())
        step, bandwidth = statistics.median(steps), statistics.median(bandwidths)
        share = size / step / bandwidth
        print(f"{count} rows: {step * 1e3:.0f} ms a step, {share:.0%} of {bandwidth / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
