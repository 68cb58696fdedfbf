# MATH at a size that a laptop can run.
task: math
data:
  max_prompt_tokens: 512
rollout:
  max_new_tokens: 384
train:
  lr: 5.0e-6
eval:
  prompts: 64
