# For two 80 GB GPUs: one learns, and one samples.
defaults: [_common.yaml, _gsm8k.yaml, _3b.yaml]
mode: async
max_staleness: 2
workers:
  gpus: [1]
