"""Prompts with their scorers."""
