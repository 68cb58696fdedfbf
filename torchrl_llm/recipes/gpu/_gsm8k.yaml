task: gsm8k
data:
  max_prompt_tokens: 512
rollout:
  max_new_tokens: 1024
train:
  steps: 350  # About three passes over the prompts.
eval:
  prompts: 1319
