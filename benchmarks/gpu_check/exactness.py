"""Whole models: the scorer, the loss's gradient and the sampler, against plain passes over each row in fp32.

In bf16 the limit on an error is a multiple of the error that plain passes make under autocast themselves.
"""

from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from sides.job import enable_checkpointing
from tensordict import TensorDict, lazy_stack
from torch import Tensor

from torchrl_llm import GRPOLoss, TransformersPolicy, compute_log_probs, use_mixed_precision
from torchrl_llm.modules import scorer
from torchrl_llm.modules.capabilities import find_capabilities

from . import models
from .checker import Check, Checker
from .models import QWEN, TINY, relative_error, sizes, take_gradient
from .results import FELL_BACK

_LIMIT_IN_FP32, _TIMES_PLAIN_BF16 = 1e-4, 3


@dataclass(frozen=True)
class Case:
    """`tiny` has what a rehearsal changes in `shapes`, besides the sizes that every model has."""

    architecture: str
    shapes: dict[str, Any]
    tiny: dict[str, Any] = field(default_factory=dict)
    has_lora: bool = False
    attention: str | None = None


def _two_layers(width: int, inner: int, heads: int, key_heads: int, **others: Any) -> dict[str, Any]:
    return sizes(width, inner, 2, heads, key_heads, vocab_size=32768, **others)


_WINDOW = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
_TINY_WINDOW = {"sliding_window": 12, "head_dim": 8}
_LINEAR_HEADS = ("linear_num_key_heads", "linear_num_value_heads")
_LINEAR_WIDTHS = ("linear_key_head_dim", "linear_value_head_dim", "head_dim")
CASES = {
    "Qwen2.5-0.5B": Case("qwen2", QWEN["0.5B"]),
    "Qwen2.5-7B, 2 layers, with LoRA": Case("qwen2", _two_layers(3584, 18944, 28, 4), has_lora=True),
    # transformers' sdpa leaves a soft cap out.
    "Gemma 2, 2 layers: soft caps and a window": Case(
        "gemma2",
        _two_layers(2304, 9216, 8, 4, head_dim=256, attn_logit_softcapping=2.0, **_WINDOW),
        _TINY_WINDOW,
        attention="eager",
    ),
    "gpt-oss, 2 layers of 8 experts: a mixture, sinks and a window": Case(
        "gpt_oss",
        _two_layers(2880, 2880, 64, 8, head_dim=64, num_local_experts=8, num_experts_per_tok=2, **_WINDOW),
        _TINY_WINDOW | {"num_local_experts": 4},
    ),
    "Qwen3.5, 2 layers: a hybrid with linear attention": Case(
        "qwen3_5_text",
        _two_layers(2560, 9216, 16, 4, head_dim=256, layer_types=["linear_attention", "full_attention"]),
        dict.fromkeys(_LINEAR_HEADS, 2) | dict.fromkeys(_LINEAR_WIDTHS, 8),
    ),
}


def run(checker: Checker, precision: str) -> None:
    for name, case in CASES.items():
        checker.run(name, compare, checker, case, precision == "bf16")


def make_pair(checker: Checker, case: Case, bf16: bool) -> tuple[Any, Any]:
    """A model as a run would load it, and one with the same weights in fp32, without any fused kernel."""
    shapes = case.shapes if checker.is_real else case.shapes | TINY | case.tiny | {"initializer_range": 0.1}
    if bf16 and "num_local_experts" in shapes:
        # Rounding would send some tokens to other experts, and that error would hide all others.
        shapes = shapes | {"num_experts_per_tok": shapes["num_local_experts"]}
    dtype = torch.bfloat16 if bf16 and case.has_lora else torch.float32
    pair = [
        models.make_model(case.architecture, shapes, checker.device, **options)
        for options in (
            {"dtype": dtype, "attn_implementation": case.attention},
            {"attn_implementation": "eager", "experts_implementation": "eager"},
        )
    ]
    model, plain = map(models.with_lora, pair) if case.has_lora else pair
    plain.load_state_dict(model.state_dict())
    return use_mixed_precision(model) if bf16 else model, plain.eval()


def distance(found: list[Tensor], right: list[Tensor]) -> float:
    """The root of the mean squared difference."""
    return float((torch.cat(found).cpu() - torch.cat(right).cpu()).square().mean().sqrt())


def compare(check: Check, checker: Checker, case: Case, bf16: bool) -> None:
    model, plain = make_pair(checker, case, bf16)
    prompt, samples, response, turns = (301, 6, 67, 6) if checker.is_real else (40, 3, 8, 1)
    rows = models.group(prompt, samples, response) + models.episode(turns, response)
    right = models.plain_backward(plain, rows)
    right_gradient = take_gradient(plain)
    limit = gradient_limit = _LIMIT_IN_FP32
    if bf16:
        limit = _TIMES_PLAIN_BF16 * distance(models.plain_backward(plain, rows, bf16), right)
        gradient_limit = _TIMES_PLAIN_BF16 * relative_error(take_gradient(plain), right_gradient)

    capabilities = find_capabilities(model)
    if not capabilities.packed:
        check.note("the probe chose padded rows", FELL_BACK)
    if not capabilities.decoder.is_packed:
        check.note(f"the probe chose {capabilities.decoder.__name__}", FELL_BACK)
    batch = models.as_batch(rows, right)
    with torch.no_grad():
        check.error("log-probs", distance(compute_log_probs(model, batch), right), limit)

    def gradient_error(**limits: int) -> float:
        # A ratio that rounding has moved must not be clipped, since the reference's is not.
        GRPOLoss(model, clip_low=0.99, clip_high=100.0, **limits).backward(batch)
        return relative_error(take_gradient(model), right_gradient)

    check.error("gradient", gradient_error(micro_batch_size=len(rows)), gradient_limit)
    enable_checkpointing(model)
    with mock.patch.object(scorer, "KeptPrefix", wraps=scorer.KeptPrefix) as kept:
        check.error(
            "with kept prefixes and checkpointing", gradient_error(micro_batch_size=2), gradient_limit
        )
    if not kept.called:
        check.note("no prefix was kept", FELL_BACK)

    tokenizer = models.make_tokenizer(model.config.vocab_size)
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=response, ignore_eos=True, seed=0)
    sampled = policy(lazy_stack([TensorDict(tokens={"prompt": prompt}) for prompt, _ in rows]))
    recorded = [row["log_probs", "response"] for row in sampled]
    pairs = [(row["tokens", "prompt"], row["tokens", "response"]) for row in sampled]
    with torch.no_grad():
        right = [models.plain_log_probs(plain, *one) for one in pairs]
        if bf16:
            limit = _TIMES_PLAIN_BF16 * distance(
                [models.plain_log_probs(plain, *one, bf16) for one in pairs], right
            )
        check.error("sampler", distance(recorded, right), limit)
        check.error("sampler against scorer", distance(recorded, compute_log_probs(model, sampled)), limit)
