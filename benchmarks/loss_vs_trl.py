"""Compares each objective's loss and gradient with TRL's, on the same model and the same tensors."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from _peer import MODEL, python_of
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

ROWS, PROMPT_TOKENS, MOST_TOKENS = 16, 10, 12

# Our options, and TRL's settings for the same loss.
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "grpo": ({}, {"loss_type": "grpo"}),
    "dapo": ({"objective": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dr_grpo": ({"objective": "dr_grpo", "fixed_length": MOST_TOKENS}, {"loss_type": "dr_grpo"}),
    "gspo": (
        {"objective": "gspo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "cispo": ({"objective": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    "sapo": ({"objective": "sapo"}, {"loss_type": "sapo"}),
    "grpo, dual clip": ({"dual_clip": 1.25}, {"loss_type": "grpo", "delta": 1.25}),
    "grpo, KL": (
        {"kl_to_ref_coeff": 0.1},
        {"loss_type": "grpo", "beta": 0.1, "use_bias_correction_kl": False},
    ),
    "dapo, entropy": (
        {"objective": "dapo", "entropy_coeff": 0.1},
        {"loss_type": "dapo", "epsilon_high": 0.28, "entropy_coef": 0.1},
    ),
}


def take_gradient(model: Any) -> torch.Tensor:
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double()
    model.zero_grad()
    return gradient


def make_case(folder: Path) -> tuple[Any, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, **sizes)
    )
    prompts = torch.randint(20, 999, (ROWS // 4, PROMPT_TOKENS)).repeat_interleave(4, 0)
    responses = torch.randint(20, 999, (ROWS, MOST_TOKENS))
    with torch.no_grad():
        logits = model(torch.cat([prompts, responses], 1)).logits[:, PROMPT_TOKENS - 1 : -1]
    log_probs = logits.log_softmax(-1).gather(2, responses[..., None]).squeeze(2)
    # From rows within GSPO's narrow bounds to rows past CISPO's cap.
    drift = torch.tensor([1e-4, 0.1, 0.4, 1.5]).repeat(ROWS // 4)[:, None]
    mask = torch.arange(MOST_TOKENS) < torch.randint(1, MOST_TOKENS + 1, (ROWS, 1))
    tensors = {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": responses,
        "completion_mask": mask.long(),
        "num_items_in_batch": mask.sum(),
        "advantages": torch.randn(ROWS),
        "old_per_token_logps": log_probs + drift * torch.randn_like(log_probs),
        "ref_per_token_logps": log_probs + 0.3 * torch.randn_like(log_probs),
    }
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    torch.save(tensors, folder / "tensors.pt")
    return model, tensors


def run_trl(folder: Path) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    results = {}
    for name, (_, settings) in CASES.items():
        shape = {
            "per_device_train_batch_size": ROWS,
            "num_generations": 4,
            "max_completion_length": MOST_TOKENS,
        }
        config = GRPOConfig(str(folder), use_cpu=True, bf16=False, report_to="none", **shape, **settings)
        prompts = Dataset.from_dict({"prompt": ["unused"]})
        trainer = GRPOTrainer(str(folder), lambda completions, **_: [0.0] * len(completions), config, prompts)
        trainer.current_gradient_accumulation_steps = 1
        loss = trainer.compute_loss(trainer.model.train(), torch.load(folder / "tensors.pt"))
        loss.backward()
        results[name] = loss.item(), take_gradient(trainer.model)
    torch.save(results, folder / "trl.pt")


def compare(folder: Path) -> float:
    from tensordict import TensorDict, lazy_stack

    from torchrl_llm import GRPOLoss

    model, tensors = make_case(folder)
    subprocess.run([python_of("trl"), __file__, folder], check=True)
    keys = {
        "tokens": "completion_ids",
        "log_probs": "old_per_token_logps",
        "ref_log_probs": "ref_per_token_logps",
    }
    rows = []
    for index, mask in enumerate(tensors["completion_mask"].bool()):
        row = TensorDict({(ours, "response"): tensors[theirs][index, mask] for ours, theirs in keys.items()})
        row["tokens", "prompt"], row["advantage"] = tensors["prompt_ids"][index], tensors["advantages"][index]
        rows.append(row)

    worst = 0.0
    print(f"{'':16} {'our loss':>10} {'TRL':>10}  relative difference of the gradients")
    for name, (expected, gradient) in torch.load(folder / "trl.pt").items():
        output = GRPOLoss(model, micro_batch_size=3, **CASES[name][0]).backward(lazy_stack(rows))
        loss = sum(value.item() for key, value in output.items() if key.startswith("loss"))
        difference = float((take_gradient(model) - gradient).norm() / gradient.norm())
        worst = max(worst, difference, abs(loss - expected))
        print(f"{name:16} {loss:10.6f} {expected:10.6f}  {difference:.1e}")
    return worst


if __name__ == "__main__":
    if sys.argv[1:]:
        run_trl(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit("the losses differ" if compare(Path(scratch)) > 1e-5 else 0)
