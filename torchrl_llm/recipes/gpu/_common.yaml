# What the GPU recipes share. None of them has run on a GPU: the settings are starting points, and are not tuned.
model:
  precision: bf16
  activation_checkpointing: true
rollout:
  backend: vllm
  prompts: 64
  group_size: 8
loss:
  objective: dapo
  correction:
    enabled: true  # In bf16, the engine's log-probs differ a little from the learner's.
train:
  warmup_steps: 10
  updates_per_epoch: 4
  micro_batch_tokens: 8192
eval:
  every: 25
