"""Decoding for models that cannot be packed. Rows continue a single prompt, so they need no padding."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache

from ._head import Head
from ._passes import input_device, run_model
from ._weights import inner_model


def _last_logits(model: nn.Module, head: Head, tokens: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
    def read(states: Tensor) -> Tensor:
        return head.logits(states.unflatten(0, tokens.shape)[:, -1])

    return run_model(model, head, read, input_ids=tokens, **inputs)


class CacheDecoder:
    """Prefills once, then gives each row a copy of the model's own cache."""

    def __init__(self, model: nn.Module, head: Head, prompts: Sequence[np.ndarray]) -> None:
        (prompt,) = prompts
        self._model, self._head, self._device = model, head, input_device(model)
        tokens = torch.as_tensor(prompt, device=self._device)[None]
        self._first_logits, output = _last_logits(model, head, tokens, use_cache=True)
        self._prompt_length = len(prompt)
        # The cache goes back in under the name it came out with, which varies among models and releases.
        self._argument, self._prompt_cache = next(
            (name, value) for name, value in output.items() if isinstance(value, Cache)
        )
        self._takes_positions = "position_ids" in inspect.signature(inner_model(model).forward).parameters

    def start(self, prompt_of_row: list[int]) -> Tensor:
        self._cache = copy.deepcopy(self._prompt_cache)
        self._keep(prompt_of_row)
        self._position = self._prompt_length
        return self._first_logits[prompt_of_row]

    def _keep(self, rows: list[int]) -> None:
        self._cache.reorder_cache(torch.tensor(rows, device=self._device))
        self._rows = len(rows)

    def step(self, kept: list[int], tokens: list[int]) -> Tensor:
        if kept != list(range(self._rows)):
            self._keep(kept)
        ids = torch.tensor(tokens, device=self._device)[:, None]
        inputs = {self._argument: self._cache, "use_cache": True}
        if self._takes_positions:
            inputs["position_ids"] = torch.full_like(ids, self._position)
        self._position += 1
        return _last_logits(self._model, self._head, ids, **inputs)[0]


class RecomputingDecoder:
    """Runs the whole sequence again for each token: slow, but it asks nothing of the model."""

    def __init__(self, model: nn.Module, head: Head, prompts: Sequence[np.ndarray]) -> None:
        (prompt,) = prompts
        self._model, self._head = model, head
        self._prompt = torch.as_tensor(prompt, device=input_device(model))[None]
        self._first_logits = self._logits(self._prompt)

    def _logits(self, tokens: Tensor) -> Tensor:
        mask = torch.ones_like(tokens)
        return _last_logits(self._model, self._head, tokens, attention_mask=mask, use_cache=False)[0]

    def start(self, prompt_of_row: list[int]) -> Tensor:
        self._tokens = self._prompt[prompt_of_row]
        return self._first_logits[prompt_of_row]

    def step(self, kept: list[int], tokens: list[int]) -> Tensor:
        self._tokens = torch.cat([self._tokens[kept], self._tokens.new_tensor(tokens)[:, None]], 1)
        return self._logits(self._tokens)
