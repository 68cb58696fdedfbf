"""Computes the log-probs that a model gives to sampled tokens.

The rows of a GRPO batch share long prefixes: a group shares its prompt, and each turn of an episode repeats
the turns before it. So rows are split into micro-batches that keep such prefixes together, and each
micro-batch runs as a prefix tree, in which a shared token goes through the model once. A model that cannot
run as a tree (see `capabilities`) gets padded rows, with the same results.

`compute_log_probs` is the public entry, and `Scorer` (scorer.py) does the work. `Frozen` scores without
gradients, for a reference model.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, overload

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..data.rows import Turn, rows_of
from .fitting import FittedBudget
from .scorer import Request, Scorer
from .sharding import is_sharded

# A pass patches its model, and the threads of an async worker share one reference model.
_lock = threading.RLock()
# These values of PEFT's `init_lora_weights` rewrite the weights under the adapter.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@overload
def compute_log_probs(
    model: nn.Module,
    batch: TensorDictBase,
    *,
    micro_batch_size: int | None = None,
    micro_batch_tokens: int | None = None,
    return_entropy: Literal[False] = False,
) -> list[Tensor]: ...


@overload
def compute_log_probs(
    model: nn.Module,
    batch: TensorDictBase,
    *,
    micro_batch_size: int | None = None,
    micro_batch_tokens: int | None = None,
    return_entropy: Literal[True],
) -> tuple[list[Tensor], list[Tensor]]: ...


def compute_log_probs(
    model: nn.Module,
    batch: TensorDictBase,
    *,
    micro_batch_size: int | None = None,
    micro_batch_tokens: int | None = None,
    return_entropy: bool = False,
) -> list[Tensor] | tuple[list[Tensor], list[Tensor]]:
    """Return the log-prob of every response token, at the temperature that its row was sampled at.

    A row that was sampled with `top_k` or `top_p` is scored over the tokens that its sampler kept, whichever
    model scores it. For the whole softmax, pass `batch.exclude("top_k", "top_p", "kept")`.

    Dropout is off, and the results are differentiable. Under `torch.no_grad()`, peak memory depends on the
    size of a micro-batch, and not on the size of the batch.

    Args:
        model: a causal language model from transformers.
        batch: rows with 1-D ids under `("tokens", "prompt")` and `("tokens", "response")`, and optionally a
            scalar `temperature`. A missing temperature, or 0 (greedy), is scored as 1.
        micro_batch_size: the most rows in one forward pass.
        micro_batch_tokens: the most tokens in one forward pass, with a shared prefix counted once. A longer
            row gets a pass of its own. With neither limit given, this is what fits on the device. On a CPU it
            is 1,024, or the longest row and up to 1,024 more.
        return_entropy: also return the entropy of that same distribution at each response position.

    Returns:
        A list with one `[response tokens]` tensor for each row. With `return_entropy`, a pair of such lists,
            `(log_probs, entropies)`.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict, lazy_stack
        >>> from torchrl_llm import compute_log_probs
        >>> prompt, responses = torch.tensor([5, 6, 7]), [torch.tensor([8, 9]), torch.tensor([10])]
        >>> batch = lazy_stack([TensorDict(tokens={"prompt": prompt, "response": r}) for r in responses])
        >>> log_probs = compute_log_probs(model, batch)
        >>> [one.shape for one in log_probs]
        [torch.Size([2]), torch.Size([1])]
        >>> plain = model(prompt[None]).logits[0, -1].log_softmax(-1)
        >>> torch.allclose(log_probs[1], plain[10], atol=1e-5)
        True
    """
    budget = FittedBudget(micro_batch_size, micro_batch_tokens)
    requests = [Request.of(Turn(row)) for row in rows_of(batch)]
    scores = Scorer(model).score(requests, budget, return_entropy)
    log_probs = [score[0] for score in scores]
    return (log_probs, [score[1] for score in scores]) if return_entropy else log_probs


@dataclass(frozen=True)
class Frozen:
    """A model that scores without gradients, such as the reference of a KL term.

    This is not an `nn.Module`, so the model stays out of its owner's `parameters()` and `state_dict()`. With
    `adapter_off`, a PEFT model scores as its base model.
    """

    model: Any
    adapter_off: bool = False

    @torch.no_grad()
    def log_probs(self, turns: Sequence[Turn], budget: FittedBudget) -> list[Tensor]:
        """One `[response tokens]` tensor for each turn, in fp32 on the CPU, over any kept sets."""
        if not turns and not is_sharded(self.model):
            return []
        with _lock, _adapter_off(self.model) if self.adapter_off else nullcontext():
            scores = Scorer(self.model).score([Request.of(turn) for turn in turns], budget)
        return [score[0].float().cpu() for score in scores]


def has_adapter(model: Any) -> bool:
    """Whether this is a PEFT model whose adapter can be switched off."""
    return callable(getattr(model, "disable_adapter", None))


@contextmanager
def _adapter_off(model: Any) -> Iterator[None]:
    for settings in getattr(model, "peft_config", {}).values():
        if str(start := getattr(settings, "init_lora_weights", "")).lower().startswith(_CHANGE_THE_BASE):
            raise ValueError(
                f"init_lora_weights={start!r} has changed the base weights, so the model without its adapter "
                "is not the one that training began with: pass a copy of that one as ref_model"
            )
    # When PEFT turns the adapter on again, it also unfreezes adapter parameters that the user had frozen.
    trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        with model.disable_adapter():
            yield
    finally:
        for parameter, requires_grad in trained:
            parameter.requires_grad_(requires_grad)
