"""Times our sampler with and without CUDA graphs, while rows of uneven lengths take each other's places."""

import functools

import torch
from tensordict import TensorDict, lazy_stack

from torchrl_llm import TransformersPolicy, compute_log_probs, use_mixed_precision
from torchrl_llm.modules.capabilities import can_capture

from . import models
from .checker import Check, Checker
from .exactness import distance
from .models import QWEN, TINY
from .results import FELL_BACK

# A replay from the wrong keys is off by far more than rounding, which the steps without graphs show.
_TIMES_EAGER = 2


def run(checker: Checker) -> None:
    checker.run("Qwen2.5-0.5B, plain softmax", compare, checker, {})
    checker.run("Qwen2.5-0.5B, top-k and top-p", compare, checker, {"top_k": 50, "top_p": 0.95})


def compare(check: Check, checker: Checker, options: dict) -> None:
    prompts, length = (16, 256) if checker.is_real else (2, 4)
    shapes = QWEN["0.5B"] if checker.is_real else TINY
    model = use_mixed_precision(models.make_model("qwen2", shapes, checker.device))
    # One token in `length` ends a response.
    model.generation_config.eos_token_id = list(range(0, model.config.vocab_size, length))
    tokenizer = models.make_tokenizer(model.config.vocab_size)
    contexts = [prompt for _ in range(prompts) for prompt, _ in models.group(length, 8, 1)]
    if checker.is_real and not can_capture(model):
        check.note("the trial of a graph failed: see the log", FELL_BACK)
    gaps = []
    for graphs in (False, True):
        policy = TransformersPolicy(
            model, tokenizer, max_new_tokens=2 * length, cuda_graphs=graphs, seed=0, **options
        )
        batch = lazy_stack([TensorDict(tokens={"prompt": prompt}) for prompt in contexts])
        policy.variant(temperature=1, max_new_tokens=4)(batch[:2].clone())
        seconds = checker.seconds(functools.partial(policy, batch))
        recorded = [row["log_probs", "response"] for row in batch]
        check.note(
            f"{sum(map(len, recorded)) / seconds:,.0f} tokens/s {'with' if graphs else 'without'} graphs"
        )
        with torch.no_grad():
            gaps.append(distance(recorded, compute_log_probs(model, batch)))
    check.error("sampler against scorer", gaps[1], _TIMES_EAGER * gaps[0])
