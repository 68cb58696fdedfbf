model:
  name: Qwen/Qwen2.5-7B-Instruct
train:
  lr: 1.0e-6
