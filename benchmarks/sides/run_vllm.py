"""vLLM's compiled CPU build, which only samples. Its settings are arguments of the engine."""

import os

import torch

from .clock import Clock

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
from vllm import LLM, SamplingParams

clock = Clock()
job, threads = clock.job, torch.get_num_threads()
sizes = {"max_model_len": job.prompt_tokens + job.new_tokens, "kv_cache_memory_bytes": 1 << 31}
engine = LLM(job.model, dtype="float32", generation_config="vllm", **sizes, **job.settings)
assert torch.get_num_threads() == threads
options = {"ignore_eos": True, "logprobs": 0, "detokenize": False}
prompts = [{"prompt_token_ids": ids} for ids in clock.tokenizer(job.texts)["input_ids"]]
# A request has one length, so uneven rows are requests of their own. They still share their prompt's cache.
repeats = job.samples if job.uneven else 1
sampling = [
    SamplingParams(n=job.samples // repeats, max_tokens=length, **options)
    for length in job.lengths[:: job.samples // repeats]
]

for start in range(0, len(prompts), job.prompts):
    clock.begin_step()
    requests = [prompt for prompt in prompts[start : start + job.prompts] for _ in range(repeats)]
    results = engine.generate(requests, sampling, use_tqdm=False)
    clock.end("sampling", tokens=sum(len(one.token_ids) for result in results for one in result.outputs))
clock.begin_step()
