"""Log-probs of rows under a model, with each shared prefix computed once."""

from typing import Literal, overload

from tensordict import TensorDictBase
from torch import Tensor, nn

from ..data._rows import rows_of
from ..data._turn import Turn
from ._micro_batches import Budget
from ._scorer import Request, Scorer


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
    """The log-prob of every response token, at its row's temperature: one 1-D tensor a row.

    Dropout is off. The results are differentiable; under `torch.no_grad()`, memory follows the size of a
    micro-batch alone.

    Args:
        model: a causal language model from transformers.
        batch: rows with `("tokens", "prompt")` and `("tokens", "response")`.
        micro_batch_size: the most rows in one pass.
        micro_batch_tokens: the most tokens in one pass, a shared prefix counted once. A longer row goes
            alone. With neither limit given, this is 2,048 (on a CPU, 1,024), or twice the longest row if that
            is more.
        return_entropy: return `(log_probs, entropies)`, with the entropy at each response position.
    """
    budget = Budget.of(micro_batch_size, micro_batch_tokens)
    requests = [Request.of(Turn(row)) for row in rows_of(batch)]
    scores = Scorer(model).score(requests, budget, return_entropy)
    log_probs = [score[0] for score in scores]
    return (log_probs, [score[1] for score in scores]) if return_entropy else log_probs
