# GSM8K at a size that a laptop can run.
task: gsm8k
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  max_prompt_tokens: 320
rollout:
  prompts: 4
  group_size: 8
  max_new_tokens: 192
train:
  steps: 100
  lr: 5.0e-6
eval:
  prompts: 64
