"""Rows, prompts, advantages and replay."""
