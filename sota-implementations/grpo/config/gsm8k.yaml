# Starts from the packaged recipe. Any key of docs/config.md can be changed here or on the command line.
defaults: [gsm8k]
loss:
  objective: grpo
  kl_to_ref_coeff: 0.0
