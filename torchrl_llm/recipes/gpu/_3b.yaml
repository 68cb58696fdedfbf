model:
  name: Qwen/Qwen2.5-3B-Instruct
train:
  lr: 1.0e-6
