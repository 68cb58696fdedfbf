# SmolLM2-135M learns to name the largest of four numbers and stop, in minutes on two CPU cores.
task: demo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
rollout:
  prompts: 4
  group_size: 8
  max_new_tokens: 16
train:
  steps: 40
  lr: 1.0e-5
eval:
  prompts: 96
