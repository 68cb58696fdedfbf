"""A policy that samples from the user's own transformers model.

It needs no inference engine and no second copy of the weights, so it can share the model being trained.
"""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from ..micro_batches import Budget
from ..model.weights import copy_weights
from .base import BasePolicy
from .batching import ContinuousBatcher
from .requests import Backend

_DEFAULT_ROWS = 64


class TransformersPolicy(BasePolicy):
    """Samples a response to each row's context, and records the log-prob of every sampled token.

    Tokens come from the model's weights as they are at each call, and by default from the plain softmax at
    `temperature`, whatever the checkpoint's generation config says. A prefix that rows share is prefilled
    once, and a waiting row takes the place of each that ends.

    It reads the token ids in `context` or, without that key, in `("tokens", "prompt")`, and any `images`.
    A row's own `max_new_tokens` lowers the limit unless it is 0, and its `stop` is a tuple of further
    strings. It writes:

    - `("tokens", "prompt")`: `[prompt tokens]`, the ids that it continued.
    - `("tokens", "response")`: `[response tokens]`, with the stop token.
    - `("log_probs", "response")`: `[response tokens]`.
    - `("text", "response")`: the decoded response, without the stop token.
    - `finish_reason`: `"stop_token"`, `"stop_string"` or `"length"`.
    - `temperature` and `policy_version`: scalars.
    - `top_k` and `top_p`: scalars, if either is set. A row then has the next two as well.
    - `("kept", "counts")`: `[response tokens]`, how many tokens each draw was among.
    - `("kept", "tokens")`: their ids, end to end.

    Args:
        model: a causal language model from transformers, or a vision-language model.
        tokenizer: its tokenizer or its processor, used to decode responses.
        max_new_tokens: the most tokens in a response, its stop token included.
        temperature: 0 is greedy, which is for evaluation only: the loss refuses such rows.
        top_k: after the temperature, keep only so many of the likeliest tokens.
        top_p: then keep only the likeliest tokens that together have this probability. Log-probs are
            renormalised over what is kept. Without a `top_k`, it sets one of 512 and says so.
        ignore_eos: keep sampling past the model's stop tokens.
        stop: strings that end a response. They stay in its tokens and its text.
        micro_batch_size: the most rows that are decoded at once. With neither limit given, this is 64.
        micro_batch_tokens: the most tokens in the cache at once, counting each shared prefix once and
            `max_new_tokens` for each row.
        cuda_graphs: on CUDA, replay decode steps as graphs, if a trial shows that the model allows it.
        seed: of the policy's own generator. By default it is drawn from torch's, at the first call.

    Attributes:
        version: how often `update_weights` has been called. It is written to rows as `policy_version`.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_llm import TransformersPolicy, compute_log_probs
        >>> policy = TransformersPolicy(model, tokenizer, max_new_tokens=5, ignore_eos=True, seed=0)
        >>> row = policy(TensorDict(tokens={"prompt": torch.tensor(tokenizer.encode("Once upon"))}))
        >>> row["tokens", "response"].shape, row["finish_reason"]
        (torch.Size([5]), 'length')
        >>> torch.allclose(compute_log_probs(model, row)[0], row["log_probs", "response"], atol=1e-4)
        True
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        *,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        ignore_eos: bool = False,
        stop: str | Sequence[str] = (),
        micro_batch_size: int | None = None,
        micro_batch_tokens: int | None = None,
        cuda_graphs: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(model, tokenizer, max_new_tokens, temperature, ignore_eos, stop, seed, top_k, top_p)
        if micro_batch_size is None and micro_batch_tokens is None:
            micro_batch_size = _DEFAULT_ROWS
        self._budget = Budget.of(micro_batch_size, micro_batch_tokens)
        self._cuda_graphs = cuda_graphs

    def _load(self, weights: Any) -> None:
        if weights is not None:
            copy_weights(weights, self.model)

    def _between_turns(self) -> AbstractContextManager[None]:
        # The env may call the policy with an adapter switched off. What that caches must not serve episodes.
        return self._open.set_aside(self)

    def _backend(self, version: int, wake: threading.Event) -> Backend:
        return ContinuousBatcher(self.model, self._budget, self._cuda_graphs, version, wake)
