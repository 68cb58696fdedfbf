model:
  name: Qwen/Qwen2.5-0.5B-Instruct
lora:
  enabled: true
train:
  lr: 1.0e-5
