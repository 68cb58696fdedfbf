task: ifeval
data:
  max_prompt_tokens: 512
rollout:
  max_new_tokens: 1024
train:
  steps: 75  # About eleven passes, since there are few prompts.
eval:
  prompts: 109
