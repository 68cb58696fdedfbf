# Countdown at a size that a laptop can run.
task: countdown
data:
  max_prompt_tokens: 128
rollout:
  max_new_tokens: 192
train:
  lr: 5.0e-6
eval:
  prompts: 64
prompt:
  prefill: true
