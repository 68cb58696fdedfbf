"""The two trainers that step.py times. Each imports only what its own environment has."""

import json
import random
import sys
import tempfile
import time
from typing import Any

import torch
from _peer import peak_memory
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

LEARNING_RATE = 1e-6


class Clock(TrainerCallback):
    """Waits for its turn before each step, and reports the step's time after it."""

    def __init__(self) -> None:
        self._answers, sys.stdout = sys.stdout, sys.stderr
        self._report: dict[str, float] = {}

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        print(json.dumps(self._report), file=self._answers, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._began, self._report = time.perf_counter(), {}

    def sampled(self, tokens: int) -> None:
        self._report = {"sampling": time.perf_counter() - self._began, "tokens": tokens}

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._report |= {"seconds": time.perf_counter() - self._began, "memory": peak_memory()}


def ours(job: dict[str, Any], model: Any, tokenizer: Any, clock: Clock) -> None:
    from torchrl.data import LazyStackStorage, ReplayBuffer
    from torchrl.envs import TransformedEnv

    from torchrl_llm import GRPOLoss, LLMEnv, MCAdvantage, Reward, SyncLLMCollector, TransformersPolicy

    tokenizer.chat_template = None  # TRL takes text prompts as they are.
    env = LLMEnv(
        job["texts"], tokenizer, group_size=job["samples"], prompts_per_batch=job["prompts"], shuffle=False
    )
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=job["new_tokens"], ignore_eos=True, seed=0)
    collector = SyncLLMCollector(TransformedEnv(env, Reward(lambda: random.random())), policy)
    buffer = ReplayBuffer(storage=LazyStackStorage(env.batch_size[0]), transform=MCAdvantage(job["samples"]))
    loss = GRPOLoss(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0, fused=True)
    while True:
        clock.on_step_begin()
        batch = collector.next()
        assert all(len(row["tokens", "prompt"]) == job["prompt_tokens"] for row in batch)
        clock.sampled(sum(len(row["tokens", "response"]) for row in batch))
        buffer.extend(batch)
        loss.backward(buffer[:])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        collector.update_policy_weights_()
        clock.on_step_end()


def trl(job: dict[str, Any], model: Any, tokenizer: Any, clock: Clock) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids: list[list[int]], **others: Any) -> list[float]:
        clock.sampled(sum(map(len, completion_ids)))
        return [random.random() for _ in completion_ids]

    config = GRPOConfig(
        output_dir=tempfile.gettempdir(),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        loss_type="grpo",
        beta=0.0,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["prompts"] * job["samples"] // job["micro_batch"],
        num_generations=job["samples"],
        max_completion_length=job["new_tokens"],
        generation_kwargs={"min_new_tokens": job["new_tokens"]},
        shuffle_dataset=False,
        max_steps=job["steps"] + 2,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = Dataset.from_dict({"prompt": job["texts"]})
    GRPOTrainer(model, reward, config, prompts, processing_class=tokenizer, callbacks=[clock]).train()


if __name__ == "__main__":
    job, clock = json.loads(sys.stdin.readline()), Clock()
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    {"ours": ours, "trl": trl}[sys.argv[1]](job, model, AutoTokenizer.from_pretrained(job["model"]), clock)
