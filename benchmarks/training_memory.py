"""Peak memory of two whole training steps, with each of the options that save memory."""

import subprocess
import sys

import torch
from _peer import peak_memory
from tensordict import TensorDict, lazy_stack

from torchrl_llm import GRPOLoss, TransformersPolicy
from torchrl_llm.trainers import load_config, parts

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 8, 512, 16
SETTINGS = {
    "full weights": "",
    "LoRA": "lora.enabled=true",
    "LoRA, checkpointing": "lora.enabled=true model.activation_checkpointing=true",
    "all that, 4-bit": "lora.enabled=true model.activation_checkpointing=true model.load_in_4bit=true",
}


def measure(settings: list[str]) -> None:
    config = load_config([f"model.name={MODEL}", "model.device=cpu", *settings])
    model, tokenizer = parts.load_model(config)
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=NEW_TOKENS, ignore_eos=True, seed=0)
    loss, optimizer = GRPOLoss(model), parts.make_optimizer(config, model)
    for _ in range(2):  # The second has the optimiser's state in memory.
        prompt = torch.randint(100, 9999, (PROMPT_TOKENS,))
        rows = [TensorDict(tokens={"prompt": prompt}, advantage=torch.randn(1, 1)) for _ in range(SAMPLES)]
        loss.backward(policy(lazy_stack(rows)))
        optimizer.step()
        optimizer.zero_grad()
    print(f"peak {peak_memory() / 1e9:.1f} GB, of which weights {model.get_memory_footprint() / 1e9:.2f} GB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2:])
    else:
        for name, settings in SETTINGS.items():
            result = subprocess.check_output(
                [sys.executable, __file__, "--measure", *settings.split()], text=True
            )
            print(f"{name}: {result.strip()}", flush=True)
