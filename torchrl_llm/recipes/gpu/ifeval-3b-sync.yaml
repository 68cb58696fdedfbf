# For one 80 GB GPU, which the learner and vLLM take in turns.
defaults: [_common.yaml, _ifeval.yaml, _3b.yaml]
