"""TorchRL's own TransformersWrapper and GRPOLoss, on bare tokens, with no env. Setting: `micro_batch`."""

import torch
from tensordict import TensorDict
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives.llm import GRPOLoss

from .clock import Clock

clock = Clock()
job, tokenizer, model = clock.job, clock.tokenizer, clock.load_model()
micro_batch = job.settings["micro_batch"]

# The wrapper takes the padding token for the end of a row, so it must never be sampled.
never = sorted({tokenizer.pad_token_id, tokenizer.eos_token_id})
settings = {"max_new_tokens": job.new_tokens, "do_sample": True, "top_k": None, "suppress_tokens": never}
shared = {"tokenizer": tokenizer, "input_mode": "tokens", "return_log_probs": True, "pad_output": True}
policy = TransformersWrapper(model, generate=True, generate_kwargs=settings, **shared)
loss = GRPOLoss(TransformersWrapper(model, generate=False, **shared), entropy_bonus=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=job.learning_rate, weight_decay=0, fused=True)

for prompts in torch.tensor(tokenizer(job.texts)["input_ids"], device=job.device).split(job.prompts):
    clock.begin_step()
    rows = TensorDict({("tokens", "prompt"): prompts.repeat_interleave(job.samples, 0)}, job.rows)
    with torch.no_grad():
        batch = policy(rows)
    clock.end("sampling", tokens=batch["tokens"].response.numel())
    # In this mode the wrapper scores only the response, and the loss reads the whole row's scores.
    scores = batch["log_probs"]
    scores.full = torch.nn.functional.pad(scores.response, (job.prompt_tokens, 0))
    rewards = torch.rand(job.prompts, job.samples, device=job.device)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    batch["advantage"] = advantages.view(-1, 1, 1)
    for part in batch.split(micro_batch):
        (loss(part).loss_objective * len(part) / job.rows).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    clock.end("training")
    optimizer.step()
    optimizer.zero_grad()
    clock.end("update")
clock.begin_step()
