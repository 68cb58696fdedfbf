"""Collectors, which drive a policy through an environment."""
