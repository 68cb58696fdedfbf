"""Sampling with vLLM, in this process or on servers. vLLM itself is imported only when an engine starts.

`policy.VLLMPolicy` drives an `engine.Engine`, which is a `local.VLLMEngine` or `servers.VLLMServers`. An
engine holds the weights, and makes a `backend.VLLMBackend` for each session's requests.
"""
