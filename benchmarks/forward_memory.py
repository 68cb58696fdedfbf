"""Peak memory of the pass without gradients, by batch and by micro-batch. Needs Linux."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import torch
from _peer import MODEL
from tensordict import TensorDict, lazy_stack
from transformers import AutoModelForCausalLM

from torchrl_llm import GRPOLoss

PROMPT_TOKENS, NEW_TOKENS = 64, 64
SHAPES = [(4, 4), (16, 4), (64, 4), (64, 16), (64, 64)]


def memory(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def measure(rows: int, micro_batch: int) -> int:
    """How far the resident memory rises while a reference scores the batch."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    reference = copy.copy(model)  # It shares the weights.
    loss = GRPOLoss(model, kl_to_ref_coeff=0.1, ref_model=reference, forward_micro_batch_size=micro_batch)
    torch.manual_seed(0)
    batch = lazy_stack(
        [
            TensorDict(
                tokens={
                    "prompt": torch.randint(999, (PROMPT_TOKENS,)),
                    "response": torch.randint(999, (NEW_TOKENS,)),
                },
                log_probs={"response": torch.zeros(NEW_TOKENS)},
                advantage=1.0,
            )
            for _ in range(rows)
        ]
    )
    with torch.no_grad():
        model(torch.tensor([[1]]))  # Brings every weight into memory.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory("VmRSS")
    loss.prepare(batch)
    return memory("VmHWM") - before


if __name__ == "__main__":
    if sys.argv[1:]:
        print(measure(*map(int, sys.argv[1:])))
    else:
        for rows, micro_batch in SHAPES:
            peak = int(subprocess.check_output([sys.executable, __file__, str(rows), str(micro_batch)]))
            print(f"{rows:3} rows in micro-batches of {micro_batch:2}: {peak / 1e6:.0f} MB", flush=True)
