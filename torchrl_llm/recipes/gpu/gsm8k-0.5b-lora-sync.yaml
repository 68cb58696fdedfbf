# For one 24 GB GPU, which the learner and vLLM take in turns.
defaults: [_common.yaml, _gsm8k.yaml, _0.5b-lora.yaml]
