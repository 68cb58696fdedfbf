# For two 24 GB GPUs: one learns, and one samples.
defaults: [_common.yaml, _ifeval.yaml, _0.5b-lora.yaml]
mode: async
max_staleness: 2
workers:
  gpus: [1]
