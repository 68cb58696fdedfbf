# Forced Rethinking (arXiv 2504.08837) on GSM8K: a quarter of the responses get a prompt to reconsider, and the
# episodes that then end right are also trained by likelihood, with that prompt.
defaults: [gsm8k]
rethink:
  enabled: true
  probability: 0.25
loss:
  likelihood_coeff: 0.1
