# DAPO (arXiv 2503.14476) on the demo: a higher upper clip, a token mean, dynamic sampling, a soft length penalty.
defaults: [demo]
loss:
  objective: dapo
advantage:
  drop_flat_groups: true
  max_refills: 1
scoring:
  length_penalty: [12, 16]
train:
  steps: 25
