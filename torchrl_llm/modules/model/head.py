"""The output head, with its logits in fp32 and in chunks of tokens.

With a large vocabulary, `[tokens, vocabulary]` logits are the largest tensor of a training pass, yet the loss
needs only one log-prob and one entropy for each token. So each chunk's logits are reduced at once, and a
hand-written backward pass recomputes the chunks that there was no room to keep. A chunk of truncated tokens
needs only the rows of the head that are in one of their kept sets.

Logits are in fp32 because rounding them to bf16 would show in the importance ratio. So are the product's
factors, except on CUDA under bf16, where tensor cores multiply bf16 factors into an fp32 result. Sampling and
scoring round the factors in the same way.
"""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...data.kept import KeptSets
from ..chunks import Chunk
from .patching import is_mixed
from .products import linear

# A chunk is 32 MB of fp32 logits, or 256 tokens if that is more. Up to 256 MB are kept for the backward pass.
_CHUNK_LOGITS = 1 << 23
_MIN_CHUNK_TOKENS = 256
_KEPT_LOGITS = 1 << 26
# Tensor cores need more tokens, 512 MB of logits, to spend longer on a product than on fetching the weights.
_CHUNK_LOGITS_IN_BF16 = 1 << 27


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its head's output x: cap * tanh(scale * x / cap), or scale * x without a cap."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def linear_head(model: Any) -> nn.Linear | None:
    """The model's head, if it is a plain linear layer: not quantised, adapted, offloaded or sharded alone."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return head if type(head) is nn.Linear and "forward" not in vars(head) else None


class Head:
    """Turns hidden states into logits, for sampling, or into log-probs, for scoring.

    If `logit_map` is None, so is `layer`: the "states" are then the model's own logits. For sampling, weights
    that need another dtype are cached in it, so call `forget_weights` after they change.
    """

    def __init__(self, model: nn.Module, logit_map: LogitMap | None) -> None:
        self.layer = None if logit_map is None else linear_head(model)
        self._map = logit_map or LogitMap()
        self._is_mixed = self.layer is not None and is_mixed(model)

    def _factor(self, tensor: Tensor) -> Tensor:
        """The states or the weights, in the dtype in which they are multiplied."""
        assert self.layer is not None
        is_bf16 = self._is_mixed or self.layer.weight.dtype == torch.bfloat16
        if is_bf16 and tensor.is_cuda and wide_products_work(tensor.device):
            return tensor.bfloat16()
        return _at_least_fp32(tensor)

    @functools.cached_property
    def _weights(self) -> tuple[Tensor, Tensor | None]:
        assert self.layer is not None
        bias = self.layer.bias
        return self._factor(self.layer.weight), None if bias is None else _at_least_fp32(bias)

    def forget_weights(self) -> None:
        vars(self).pop("_weights", None)

    def logits(self, states: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, vocabulary], for sampling."""
        if self.layer is None:
            return _at_least_fp32(states)
        with torch.autocast(states.device.type, enabled=False):
            if (states := self._factor(states)).dtype != torch.bfloat16:
                return self._map.apply_(linear(states, *self._weights))
            weight, bias = self._weights
            logits = torch.mm(states, weight.T, out_dtype=torch.float32)
            return self._map.apply_(logits if bias is None else logits.add_(bias))

    def score(
        self,
        states: Tensor,
        targets: Tensor,
        temperatures: Tensor,
        entropy: bool,
        sets: KeptSets | None = None,
    ) -> Tensor:
        """Return `[2, tokens]`: each target's log-prob, and the entropy there (zeros unless `entropy`).

        `states` is `[tokens, width]`, and `targets` and `temperatures` are `[tokens]`. The last `len(sets)`
        tokens are scored over those sets, and the others over the whole vocabulary.
        """
        temperatures = temperatures.to(torch.promote_types(states.dtype, torch.float32))[:, None]
        if self.layer is not None:
            weights, keep = (self.layer.weight, self.layer.bias), torch.is_grad_enabled()
            states = self._factor(states)
            chunks = _chunks(states, len(self.layer.weight), sets)
            return torch.stack(
                _ChunkedScores.apply(
                    states, *weights, targets, temperatures, chunks, self._map, entropy, keep
                )
            )
        logits = _at_least_fp32(states) / temperatures
        if sets is not None:
            chunk = Chunk(slice(len(logits) - len(sets), len(logits)), logits.shape[1], sets)
            chunk.cut_((cut := torch.zeros_like(logits))[chunk.tokens])
            logits = cut.add_(logits)
        log_probs = logits.log_softmax(-1)
        chosen = log_probs.gather(1, targets[:, None]).squeeze(1)
        if not entropy:
            return torch.stack([chosen, torch.zeros_like(chosen)])
        # A token ruled out by a logit of -inf would make its term NaN.
        return torch.stack([chosen, -(log_probs.exp() * log_probs.clamp_min(-1e4)).sum(-1)])


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def working_bytes(tokens: int, vocabulary: int, dtype: torch.dtype) -> int:
    """The most that logits take while this many tokens are trained on, if the factors have this dtype."""
    chunk = min(tokens, _chunk_tokens(vocabulary, dtype)) * vocabulary
    kept = min(tokens * vocabulary, _KEPT_LOGITS // chunk * chunk)
    return 4 * (2 * chunk + kept) + 2 * chunk * (dtype == torch.bfloat16)


def _chunk_tokens(vocabulary: int, dtype: torch.dtype) -> int:
    logits = _CHUNK_LOGITS_IN_BF16 if dtype == torch.bfloat16 else _CHUNK_LOGITS
    return max(_MIN_CHUNK_TOKENS, logits // vocabulary)


def _chunks(states: Tensor, vocabulary: int, sets: KeptSets | None) -> list[Chunk]:
    plain, size = len(states) - len(sets or ()), _chunk_tokens(vocabulary, states.dtype)
    chunks = [Chunk(slice(start, min(start + size, plain)), vocabulary) for start in range(0, plain, size)]
    for start in range(plain, len(states), size):
        stop = min(start + size, len(states))
        own = sets and sets.take(np.arange(start, stop) - plain)
        chunks.append(Chunk(slice(start, stop), vocabulary, own, narrow_on=states.device))
    return chunks


def _multiply(left: Tensor, right: Tensor, out: Tensor, adds: bool = False) -> Tensor:
    """Write or add the product to `out`, which may have a wider dtype. That is exempt from autocast."""
    wider: dict[str, Any] = {} if out.dtype == left.dtype else {"out_dtype": out.dtype}
    if adds:
        return torch.addmm(out, left, right, **wider, out=out)
    return torch.mm(left, right, **wider, out=out)


@functools.cache
def wide_products_work(device: torch.device) -> bool:
    """Whether the device multiplies bf16 factors into fp32. If not, a warning says so once."""
    # Products of these integers are exact in fp32, and would be rounded in bf16.
    factor = (torch.arange(256, device="cpu").view(16, 16) * 37 % 101).float()
    try:
        given = factor.to(device, torch.bfloat16)
        result = _multiply(given, given.T, given.new_empty(16, 16, dtype=torch.float32))
        expected = (factor.long() @ factor.long().T + factor.long().T @ factor.long()).float()
        if torch.equal(_multiply(given.T, given, result, adds=True).cpu(), expected):
            return True
        reason = "its results are wrong"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
    warnings.warn(
        f"the product of bf16 into fp32 failed a trial on {device}, so the output head multiplies in fp32, "
        f"which is slower: {reason}",
        stacklevel=1,
    )
    return False


def _project(chunk: Chunk, states: Tensor, factor: Tensor, bias: Tensor | None, buffer: Tensor) -> Tensor:
    logits = _multiply(states[chunk.tokens], factor.T, chunk.view(buffer))
    return logits if bias is None else logits.add_(chunk.rows_of(bias))


def _factors(chunks: list[Chunk], weight: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Each chunk's rows of the head in this dtype. The whole head is cast once, and only if one needs it."""
    source = weight.to(dtype) if any(chunk.ids is None for chunk in chunks) else weight
    return (chunk.rows_of(source).to(dtype) for chunk in chunks)


class _ChunkedScores(torch.autograd.Function):
    """Log-probs and entropies, chunk by chunk, in two reused buffers.

    The first plain chunks' log-probs are kept, up to `_KEPT_LOGITS`. The backward pass recomputes the rest.
    `states` has the dtype of the products' factors, and `temperatures` that of their results.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperatures: Tensor,
        chunks: list[Chunk],
        logit_map: LogitMap,
        with_entropy: bool,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = temperatures.new_empty(len(states)), temperatures.new_zeros(len(states))
        first, second = temperatures.new_empty(2, max(chunk.size for chunk in chunks))
        kept = []
        for chunk, factor in zip(chunks, _factors(chunks, weight, states.dtype), strict=True):
            logits = logit_map.apply_(_project(chunk, states, factor, bias, first))
            own, log_probs = chunk.tokens, chunk.view(second)
            # With a soft cap, the backward pass needs the logits themselves, so keeping log-probs is no use.
            if keep and logit_map.cap is None and chunk.is_plain and own.stop * len(weight) <= _KEPT_LOGITS:
                kept.append(log_probs := torch.empty_like(logits))
            torch.log_softmax(chunk.cut_(logits.div_(temperatures[own])), -1, out=log_probs)
            chosen[own] = log_probs.gather(1, chunk.columns_of(targets)).squeeze(1)
            if with_entropy:
                entropy[own] = -torch.exp(log_probs, out=logits).mul_(log_probs).nansum(-1)
        # The weights are saved as they came: a copy in another dtype would stay until the backward pass.
        ctx.save_for_backward(states, weight, bias, targets, temperatures, entropy, *kept)
        ctx.chunks, ctx.logit_map, ctx.with_entropy = chunks, logit_map, with_entropy
        return chosen, entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, chosen_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets, temperatures, entropy, *kept = ctx.saved_tensors
        chunks, logit_map = ctx.chunks, ctx.logit_map
        states_grad = torch.empty_like(states, dtype=entropy.dtype)
        weight_grad = torch.zeros_like(weight, dtype=entropy.dtype) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=entropy.dtype) if ctx.needs_input_grad[2] else None
        trains_entropy = ctx.with_entropy and bool(entropy_grad.any())
        first, second = temperatures.new_empty(2, max(chunk.size for chunk in chunks))
        for index, factor in enumerate(_factors(chunks, weight, states.dtype)):
            own, cap_slope = (chunk := chunks[index]).tokens, None
            if index < len(kept):
                log_probs = kept[index]
            else:
                logits = logit_map.apply_(_project(chunk, states, factor, bias, first))
                cap_slope = None if logit_map.cap is None else 1 - (logits / logit_map.cap).square_()
                logits = chunk.cut_(logits.div_(temperatures[own]))
                log_probs = torch.log_softmax(logits, -1, out=chunk.view(second))

            # d log p(target) / dz = onehot - p, and d entropy / dz = -p (log p + entropy).
            scale = logit_map.scale / temperatures[own]
            target_grad = chosen_grad[own, None] * scale
            grad = torch.exp(log_probs, out=chunk.view(first))
            if trains_entropy:
                centred = torch.clamp_min(log_probs, -1e4, out=chunk.view(second)).add_(entropy[own, None])
                grad.mul_(centred.mul_(-entropy_grad[own, None] * scale).sub_(target_grad))
            else:
                grad.mul_(-target_grad)
            grad.scatter_add_(1, chunk.columns_of(targets), target_grad)
            if cap_slope is not None:
                grad.mul_(cap_slope)

            if bias_grad is not None:
                with chunk.editing(bias_grad) as rows:
                    rows += grad.sum(0)
            grad = grad.to(states.dtype)
            _multiply(grad, factor, states_grad[own])
            if weight_grad is not None:
                with chunk.editing(weight_grad) as rows:
                    _multiply(grad.T, states[own], rows, adds=True)
        return states_grad, weight_grad, bias_grad, None, None, None, None, None, None
