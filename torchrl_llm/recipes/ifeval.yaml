# Instruction following at a size that a laptop can run.
task: ifeval
data:
  max_prompt_tokens: 320
rollout:
  max_new_tokens: 256
train:
  lr: 5.0e-6
eval:
  prompts: 64
