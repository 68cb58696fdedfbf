# Dr. GRPO (arXiv 2503.20783) on the demo: it divides neither by a response's length nor by a group's deviation.
defaults: [demo]
loss:
  objective: dr_grpo
advantage:
  estimator: centered
