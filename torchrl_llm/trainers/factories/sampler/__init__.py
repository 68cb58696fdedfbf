"""From a config to what samples: its policy, the GPUs that it runs on, and its engine's sizes."""
