"""The output head, with its logits in fp32: all of them for sampling, and in chunks for scoring (scores.py).

Logits are in fp32 because rounding them to bf16 would show in the importance ratio. So are the product's
factors, except under bf16 where a kernel multiplies bf16 factors into an fp32 result, as CUDA's and our own
for CPUs do. Sampling and scoring round the factors in the same way.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ...data.kept import KeptSets
from ..chunks import Chunk
from ..cpu.choice import Choice, choice_of
from ..cpu.library import empty, is_plain
from ..cpu.products import product, product_into
from .scores import ChunkedScores, Expected, Work, multiply
from .scores import LogitMap as LogitMap
from .unwrapping import is_mixed, unsharded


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
        self._choice = choice_of(model)
        self.device: torch.device | None = None

    def _choice_for(self, states: Tensor, weight: Tensor) -> Choice | None:
        return self._choice if is_plain(states) and is_plain(weight) else None

    def _factor(self, tensor: Tensor, weight: Tensor) -> Tensor:
        """The states or the whole `weight`, in the dtype in which they are multiplied."""
        is_bf16 = self._is_mixed or weight.dtype == torch.bfloat16
        if tensor.is_cuda:
            is_bf16 = is_bf16 and wide_products_work(tensor.device)
        else:
            choice = self._choice_for(tensor, weight)
            is_bf16 = is_bf16 and choice is not None and choice.bf16.decode == "native"
        return tensor.bfloat16() if is_bf16 else _at_least_fp32(tensor)

    @functools.cached_property
    def _weights(self) -> tuple[Tensor, Tensor | None]:
        assert self.layer is not None
        weight, bias = unsharded(self.layer.weight), self.layer.bias
        return self._factor(weight, weight), None if bias is None else _at_least_fp32(unsharded(bias))

    def with_own_weights(self) -> "Head":
        """Gather and cache the weights. All ranks must call this, and each can then use `logits` alone."""
        self.device = None if self.layer is None else self._weights[0].device
        return self

    def forget_weights(self) -> None:
        vars(self).pop("_weights", None)

    def logits(self, states: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, vocabulary], for sampling."""
        if self.layer is None:
            return _at_least_fp32(states)
        with torch.autocast(states.device.type, enabled=False):
            weight, bias = self._weights
            states = self._factor(states, weight)
            if choice := self._choice_for(states, weight):
                if states.dtype == torch.float32:
                    return self._map.apply_(product(choice.fp32.for_rows(len(states)), states, weight, bias))
                logits = product_into(
                    "native", states, weight, empty((len(states), len(weight)), torch.float32)
                )
            elif states.dtype == torch.bfloat16:
                logits = torch.mm(states, weight.T, out_dtype=torch.float32)
            else:
                logits = nn.functional.linear(states, weight.to(states.dtype))
            return self._map.apply_(logits if bias is None else logits.add_(bias))

    def score(
        self,
        states: Tensor,
        targets: Tensor,
        temperatures: Tensor,
        entropy: bool,
        sets: KeptSets | None = None,
        teacher: Expected | None = None,
    ) -> Tensor:
        """Return `[2, tokens]`: each target's log-prob, and the entropy there (zeros unless `entropy`).

        `states` is `[tokens, width]`, and `targets` and `temperatures` are `[tokens]`. The last `len(sets)`
        tokens are scored over those sets, and the others over the whole vocabulary. With a `teacher`, a third
        row has the KL from that distribution to the teacher's.
        """
        temperatures = temperatures.to(torch.promote_types(states.dtype, torch.float32))[:, None]
        if self.layer is not None:
            states = self._factor(states, weight := self.layer.weight)
            choice = self._choice_for(states, weight)
            work = Work(states, len(weight), sets, self._map, entropy, choice, teacher)
            return torch.stack(
                ChunkedScores.apply(states, weight, self.layer.bias, targets, temperatures, work)
            )
        logits = _at_least_fp32(states) / temperatures
        chunks = [Chunk(slice(0, plain := len(logits) - len(sets or ())), logits.shape[1])]
        if sets is not None:
            chunks.append(chunk := Chunk(slice(plain, len(logits)), logits.shape[1], sets))
            chunk.cut_((cut := torch.zeros_like(logits))[chunk.tokens])
            logits = cut.add_(logits)
        log_probs = logits.log_softmax(-1)
        chosen = log_probs.gather(1, targets[:, None]).squeeze(1)
        if not entropy and teacher is None:
            return torch.stack([chosen, torch.zeros_like(chosen)])
        # A token ruled out by a logit of -inf would make its term NaN.
        probs, log_probs = log_probs.exp(), log_probs.clamp_min(-1e4)
        scores = [chosen, -(probs * log_probs).sum(-1)]
        if teacher is not None:
            expected = torch.cat([teacher(one, temperatures[one.tokens]) for one in chunks])
            scores.append((probs * (log_probs - expected)).sum(-1))
        return torch.stack(scores)


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@functools.cache
def wide_products_work(device: torch.device) -> bool:
    """Whether the device multiplies bf16 factors into fp32. If not, a warning says so once."""
    # Products of these integers are exact in fp32, and would be rounded in bf16.
    factor = (torch.arange(256, device="cpu").view(16, 16) * 37 % 101).float()
    try:
        given = factor.to(device, torch.bfloat16)
        result = multiply(given, given.T, given.new_empty(16, 16, dtype=torch.float32))
        expected = (factor.long() @ factor.long().T + factor.long().T @ factor.long()).float()
        if torch.equal(multiply(given.T, given, result, adds=True).cpu(), expected):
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
