"""Reads and checks a row's tokens, and the values that go with them."""

import math

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ._rows import PROMPT, RESPONSE, Key, read, refuse_media, token_ids

FULL = ("tokens", "full")
ATTENTION_MASK = ("masks", "all_attention_mask")


class Turn:
    """A row without its padding, which only rows in TorchRL's layout have.

    Attributes:
        tokens: the prompt's ids, then the response's.
        real: which of the row's stored prompt and response ids are not padding.
    """

    def __init__(self, row: TensorDictBase, prompt_key: Key = PROMPT, response_key: Key = RESPONSE) -> None:
        refuse_media(row)
        self.row = row
        prompt, response = (_ids(row, key) for key in (prompt_key, response_key))
        stored = torch.cat([prompt, response])
        full = read(row, FULL, None)
        if full is not None and not torch.equal(token_ids(full, FULL), stored):
            raise ValueError(
                f"a row's tokens don't add up: {FULL!r} ({len(full)} ids) is not its prompt ({len(prompt)}) "
                f"followed by its response ({len(response)}), so what the sampler saw is unknown"
            )
        self.real = _real_tokens(read(row, ATTENTION_MASK, None), len(stored))
        self._real_response = self.real[len(prompt) :]
        self.tokens: np.ndarray = stored[self.real].numpy()
        self.response_length = int(self._real_response.sum())
        self.prompt_length = len(self.tokens) - self.response_length
        if not self.prompt_length:
            raise ValueError("a row has an empty prompt, so nothing predicts its first response token")
        self.temperature = float(read(row, "temperature", 1.0))
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"a row has the temperature {self.temperature}")

    def per_response_token(self, key: Key) -> Tensor | None:
        return self._without_padding(key, self._real_response, "response token")

    def per_token(self, key: Key) -> Tensor | None:
        return self._without_padding(key, self.real, "prompt and response token")

    def _without_padding(self, key: Key, real: Tensor, unit: str) -> Tensor | None:
        values = read(self.row, key, None)
        if values is None:
            return None
        if values.numel() != len(real):
            raise ValueError(f"a row's {key!r} has {values.numel()} values for {len(real)} {unit}s")
        return values.detach().flatten().cpu()[real]

    def padded_like_response(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self._real_response)).masked_scatter_(self._real_response, values)


def _ids(row: TensorDictBase, key: Key) -> Tensor:
    if (value := read(row, key, None)) is None:
        raise KeyError(
            f"a row has no {key!r}: scoring needs the ids that were sampled, and text alone won't do"
        )
    return token_ids(value, key)


def _real_tokens(mask: Tensor | None, length: int) -> Tensor:
    if mask is None:
        return torch.ones(length, dtype=torch.bool)
    if mask.shape != (length,):
        raise ValueError(
            f"a row's tokens don't add up: {length} ids, but {ATTENTION_MASK!r} has {mask.numel()}"
        )
    mask = mask.cpu().bool()
    places = mask.nonzero()
    if len(places) and places[-1] - places[0] >= len(places):
        raise ValueError(
            f"a row's tokens don't add up: {ATTENTION_MASK!r} has gaps, as happens when the pad token is "
            "also the stop token, so what the sampler saw is unknown"
        )
    return mask
