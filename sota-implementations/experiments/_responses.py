"""Samples responses into a file that grows as they finish, so that a kill loses only those under way."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.progress import track
from tensordict import TensorDict
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchrl_llm import TransformersPolicy, use_mixed_precision

_ROWS = 96


class Job(NamedTuple):
    """`sample` tells apart several samples of one prompt."""

    prompt: str
    max_new_tokens: int
    sample: int = 0


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]


def read_responses(file: Path) -> dict[str, dict[str, Any]]:
    """By their job's digest. A last line without its line break was cut off by a kill, and is ignored."""
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    return {line["job"]: line for line in map(json.loads, lines)}


def respond(
    name: str, jobs: Sequence[Job], file: Path, precision: str, temperature: float = 0.0
) -> list[dict[str, Any]]:
    """Each job's `response`, `finish_reason` and number of `tokens`. Those in the file are reused."""
    done = read_responses(file)
    if missing := {digest(job): job for job in jobs if digest(job) not in done}:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if precision == "bf16":
            use_mixed_precision(model)
        longest = max(job.max_new_tokens for job in jobs)
        policy = TransformersPolicy(
            model, tokenizer, max_new_tokens=longest, temperature=temperature, micro_batch_size=_ROWS, seed=0
        )
        with file.open("ab") as output, policy.session() as session:
            output.truncate(file.read_bytes().rfind(b"\n") + 1)
            futures = {}
            for key, job in missing.items():
                messages = [{"role": "user", "content": job.prompt}]
                ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
                row = TensorDict(tokens={"prompt": torch.tensor(ids)})
                futures[session.submit(row, seed=key, max_new_tokens=job.max_new_tokens)] = key
            for future in track(as_completed(futures), f"Sampling {file.parent.name}", total=len(futures)):
                key, row = futures[future], future.result()
                done[key] = {
                    "job": key,
                    "response": row["text", "response"],
                    "finish_reason": row["finish_reason"],
                    "tokens": len(row["tokens", "response"]),
                }
                output.write(json.dumps(done[key]).encode() + b"\n")
                output.flush()
    return [done[digest(job)] for job in jobs]
