"""The environment and its transforms."""
