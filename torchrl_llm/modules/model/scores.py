"""Log-probs and entropies from hidden states, a chunk of tokens at a time, with a hand-written backward pass.

With a large vocabulary, `[tokens, vocabulary]` logits are the largest tensor of a training pass, yet the loss
needs only one log-prob and one entropy for each token. So each chunk's logits are reduced at once, and the
backward pass recomputes the chunks that there was no room to keep. A chunk of truncated tokens needs only the
rows of the head that are in one of their kept sets.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.kept import KeptSets
from ..chunks import Chunk
from ..cpu.choice import Choice
from ..cpu.library import call, empty
from ..cpu.linear import takes_gradient_in_place
from ..cpu.products import product_into

# A chunk is 32 MB of fp32 logits, or 256 tokens if that is more. Up to 256 MB are kept for the backward pass.
_CHUNK_LOGITS = 1 << 23
_MIN_CHUNK_TOKENS = 256
_KEPT_LOGITS = 1 << 26
# Tensor cores need more tokens, 512 MB of logits, to spend longer on a product than on fetching the weights.
_CHUNK_LOGITS_IN_BF16 = 1 << 27


Expected = Callable[[Chunk, Tensor], Tensor]
"""From a chunk and its temperatures to a teacher's finite `[tokens, columns]` log-probs, in a new tensor."""


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its head's output x: cap * tanh(scale * x / cap), or scale * x without a cap."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def working_bytes(tokens: int, vocabulary: int, dtype: torch.dtype) -> int:
    """The most that logits take while this many tokens are trained on, if the factors have this dtype."""
    chunk = min(tokens, _chunk_tokens(vocabulary, dtype)) * vocabulary
    kept = min(tokens * vocabulary, _KEPT_LOGITS // chunk * chunk)
    return 4 * (2 * chunk + kept) + 2 * chunk * (dtype == torch.bfloat16)


def _chunk_tokens(vocabulary: int, dtype: torch.dtype) -> int:
    logits = _CHUNK_LOGITS_IN_BF16 if dtype == torch.bfloat16 else _CHUNK_LOGITS
    return max(_MIN_CHUNK_TOKENS, logits // vocabulary)


def multiply(left: Tensor, right: Tensor, out: Tensor, adds: bool = False) -> Tensor:
    """Write or add the product to `out`, which may have a wider dtype. That is exempt from autocast."""
    wider: dict[str, Any] = {} if out.dtype == left.dtype else {"out_dtype": out.dtype}
    if adds:
        return torch.addmm(out, left, right, **wider, out=out)
    return torch.mm(left, right, **wider, out=out)


class Work:
    """How some tokens are scored: in which chunks, and with which kernels.

    Attributes:
        in_place: whether our kernels for CPUs turn logits into log-probs, and those into their gradient.
        kept: how many of the first chunks keep their log-probs for the backward pass.
    """

    def __init__(
        self,
        states: Tensor,
        vocabulary: int,
        sets: KeptSets | None,
        logit_map: LogitMap,
        with_entropy: bool,
        choice: Choice | None,
        teacher: Expected | None = None,
    ) -> None:
        self.teacher = teacher
        self.logit_map, self.with_entropy, self._choice = logit_map, with_entropy, choice
        self.in_place = choice is not None and choice.is_fused
        # In place there is one buffer instead of two, so it can be twice as large.
        plain, size = (
            len(states) - len(sets or ()),
            _chunk_tokens(vocabulary, states.dtype if choice is None else torch.float32)
            * (1 + self.in_place),
        )
        # With a soft cap, the backward pass needs the logits themselves, so keeping log-probs is no use.
        room = _KEPT_LOGITS // vocabulary if torch.is_grad_enabled() and logit_map.cap is None else 0
        edges = [*range(0, plain, size), plain]
        self.chunks = [Chunk(slice(*ends), vocabulary) for ends in itertools.pairwise(edges)]
        self.kept = sum(edge <= room for edge in edges[1:])
        for start in range(plain, len(states), size):
            stop = min(start + size, len(states))
            own = sets and sets.take(np.arange(start, stop) - plain)
            self.chunks.append(Chunk(slice(start, stop), vocabulary, own, narrow_on=states.device))

    def factors(self, weight: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        """Each chunk's rows of the head in this dtype. The whole head is cast at most once."""
        source = weight.to(dtype) if any(chunk.ids is None for chunk in self.chunks) else weight
        return (chunk.rows_of(source).to(dtype) for chunk in self.chunks)

    def buffer(self, size: int, like: Tensor) -> Tensor:
        return empty((size,), like.dtype) if self.in_place else like.new_empty(size)

    def buffers(self, first_chunk: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """For the logits and for the log-probs of the chunks from this one on."""
        size = max((chunk.size for chunk in self.chunks[first_chunk if self.in_place else 0 :]), default=0)
        both = self.buffer(size * (2 - self.in_place), like).view(2 - self.in_place, size)
        return both[0], both[-1]

    def multiply(self, job: str, left: Tensor, right: Tensor, out: Tensor, adds: bool = False) -> Tensor:
        if self._choice is None:
            return multiply(left, right, out, adds)
        if not out.is_contiguous():
            return multiply(left.float(), right.float(), out, adds)
        with torch.autocast("cpu", enabled=False):
            route = getattr(self._choice.fp32, job) if left.dtype == torch.float32 else "native"
            return product_into(route, left, right.T, out, adds)

    def logits(
        self, chunk: Chunk, states: Tensor, factor: Tensor, bias: Tensor | None, buffer: Tensor
    ) -> Tensor:
        logits = self.multiply("forward", states[chunk.tokens], factor.T, chunk.view(buffer))
        return self.logit_map.apply_(logits if bias is None else logits.add_(chunk.rows_of(bias)))

    def normalise(
        self, chunk: Chunk, logits: Tensor, temperatures: Tensor, buffer: Tensor, entropy: Tensor | None
    ) -> Tensor:
        """Write the log-probs to the buffer, and the entropies if they have a place. `logits` is used up."""
        if self.in_place:
            call(
                "log_softmax",
                chunk.cut_(logits),
                temperatures,
                logits.new_empty(len(logits)) if entropy is None else entropy,
            )
            return logits
        log_probs = torch.log_softmax(chunk.cut_(logits.div_(temperatures)), -1, out=chunk.view(buffer))
        if entropy is not None:
            entropy.copy_(-torch.exp(log_probs, out=logits).mul_(log_probs).nansum(-1))
        return log_probs

    def weigh(
        self, chunk: Chunk, log_probs: Tensor, constant: Tensor, slope: Tensor | None, buffer: Tensor
    ) -> Tensor:
        """p (constant + slope log p), from `[tokens, 1]` factors. `log_probs` is used up."""
        if self.in_place:
            call(
                "softmax_backward",
                log_probs,
                torch.cat([constant, torch.zeros_like(constant) if slope is None else slope], 1),
            )
            return log_probs
        probs = torch.exp(log_probs, out=chunk.view(buffer))
        return probs.mul_(
            constant if slope is None else log_probs.clamp_min_(-1e4).mul_(slope).add_(constant)
        )

    def gap(self, chunk: Chunk, log_probs: Tensor, temperatures: Tensor) -> Tensor:
        """log p - log q for the teacher's q. It is finite also where p is 0."""
        assert self.teacher is not None
        return self.teacher(chunk, temperatures).neg_().add_(log_probs).clamp_min_(-1e4)


class ChunkedScores(torch.autograd.Function):
    """Gives the log-probs, the entropies and, with a teacher, the KL to it, each `[tokens]`.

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
        work: Work,
    ) -> tuple[Tensor, ...]:
        chosen, entropy = temperatures.new_empty(len(states)), temperatures.new_zeros(len(states))
        kl = None if work.teacher is None else torch.empty_like(chosen)
        first, second = work.buffers(work.kept, temperatures)
        kept = []
        for index, factor in enumerate(work.factors(weight, states.dtype)):
            own, is_kept = (chunk := work.chunks[index]).tokens, index < work.kept
            buffer = work.buffer(chunk.size, temperatures) if is_kept else second
            logits = work.logits(chunk, states, factor, bias, buffer if work.in_place else first)
            log_probs = work.normalise(
                chunk, logits, temperatures[own], buffer, entropy[own] if work.with_entropy else None
            )
            chosen[own] = log_probs.gather(1, chunk.columns_of(targets)).squeeze(1)
            if kl is not None:
                kl[own] = work.gap(chunk, log_probs, temperatures[own]).mul_(log_probs.exp()).sum(-1)
            if is_kept:
                kept.append(log_probs)
        # The weights are saved as they came: a copy in another dtype would stay until the backward pass.
        ctx.save_for_backward(states, weight, bias, targets, temperatures, entropy, kl, *kept)
        ctx.work, ctx.kept = work, len(kept)
        return (chosen, entropy) if kl is None else (chosen, entropy, kl)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, chosen_grad: Tensor, entropy_grad: Tensor, kl_grad: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        (states, weight, bias, targets, temperatures, entropy, kl, *kept), work = ctx.saved_tensors, ctx.work
        states_grad = torch.empty_like(states, dtype=entropy.dtype, memory_format=torch.contiguous_format)
        weight_grad, is_in_place = None, takes_gradient_in_place(weight) and entropy.dtype == torch.float32
        if ctx.needs_input_grad[1]:
            weight_grad = weight.grad if is_in_place else torch.zeros_like(weight, dtype=entropy.dtype)
        bias_grad = torch.zeros_like(bias, dtype=entropy.dtype) if ctx.needs_input_grad[2] else None
        trains_entropy = work.with_entropy and bool(entropy_grad.any())
        # What was kept is used up here, so a second backward pass recomputes it.
        kept, ctx.kept = kept[: ctx.kept], 0
        first, second = work.buffers(len(kept), temperatures)
        for index, factor in enumerate(work.factors(weight, states.dtype)):
            own, cap, cap_slope = (chunk := work.chunks[index]).tokens, work.logit_map.cap, None
            if index < len(kept):
                log_probs = kept[index].data
            else:
                logits = work.logits(chunk, states, factor, bias, first)
                cap_slope = None if cap is None else 1 - (logits / cap).square_()
                log_probs = work.normalise(chunk, logits, temperatures[own], second, None)

            # d log p(target) / dz = onehot - p, and d entropy / dz = -p (log p + entropy).
            scale = work.logit_map.scale / temperatures[own]
            target_grad = chosen_grad[own, None] * scale
            slope = -entropy_grad[own, None] * scale if trains_entropy else None
            constant = -target_grad if slope is None else slope * entropy[own, None] - target_grad
            of_kl = None
            if kl_grad is not None:  # d KL / dz = p (log p - log q - KL).
                of_kl = work.gap(chunk, log_probs, temperatures[own]).sub_(kl[own, None])
                of_kl.mul_(log_probs.exp()).mul_(kl_grad[own, None] * scale)
            grad = work.weigh(chunk, log_probs, constant, slope, first)
            grad = grad if of_kl is None else grad.add_(of_kl)
            grad.scatter_add_(1, chunk.columns_of(targets), target_grad)
            if cap_slope is not None:
                grad.mul_(cap_slope)

            if bias_grad is not None:
                with chunk.editing(bias_grad) as rows:
                    rows += grad.sum(0)
            grad = grad.to(states.dtype)
            work.multiply("input_grad", grad, factor, states_grad[own])
            if weight_grad is not None:
                with chunk.editing(weight_grad) as rows:
                    work.multiply("weight_grad", grad.T, states[own], rows, adds=True)
        return states_grad, None if is_in_place else weight_grad, bias_grad, None, None, None
