task: math
data:
  max_prompt_tokens: 1024
rollout:
  max_new_tokens: 2048
train:
  steps: 350  # About three passes over the prompts.
eval:
  prompts: 500
