"""A policy that samples from the user's own transformers model."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from .._checks import check_count, check_format, check_number
from ..data._rows import (
    LOG_PROBS,
    PROMPT,
    RESPONSE,
    TEXT,
    read,
    refuse_media,
    rows_of,
    stack_rows,
    token_ids,
    write_object,
)
from ..data._turn import FULL
from ._head import Head
from ._limits import check_ids, check_length
from ._micro_batches import Budget
from ._mode import borrowed
from ._probe import find_paths
from ._sampling import Sample, StopRules, decode, plan_prefills

_DEFAULT_ROWS = 64


class TransformersPolicy(TensorDictModuleBase):
    """Continues each row's `context` (without one, its `("tokens", "prompt")`) and writes the response keys.

    It samples from the plain softmax at `temperature`, whatever the checkpoint's generation config says,
    and from the model's weights as they are at each call. Rows with equal contexts share one prefill.

    Args:
        model: a causal language model from transformers.
        tokenizer: its tokenizer, used to decode responses.
        max_new_tokens: the longest response, its stop token included.
        temperature: 0 is greedy, which serves for evaluation only.
        ignore_eos: sample on through the model's stop tokens.
        stop: strings that end a response. They stay in its tokens and its text.
        micro_batch_size: the most rows in flight. With neither limit given, this is 64.
        micro_batch_tokens: the most tokens in flight, counting each prompt once and `max_new_tokens` a row.
        seed: of the policy's own generator. By default it is drawn from torch's, at the first call.

    Attributes:
        version: written to each row as `policy_version`. Our collectors raise it at each weight update.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        *,
        max_new_tokens: int,
        temperature: float = 1.0,
        ignore_eos: bool = False,
        stop: str | Sequence[str] = (),
        micro_batch_size: int | None = None,
        micro_batch_tokens: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        check_count("max_new_tokens", max_new_tokens)
        check_number("temperature", temperature)
        strings = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(f"stop must hold strings that are not empty, not {stop!r}")
        if micro_batch_size is None and micro_batch_tokens is None:
            micro_batch_size = _DEFAULT_ROWS
        self.model = model
        self.temperature = temperature
        self.version = 0
        self.in_keys = ["context"]
        self.out_keys = [PROMPT, RESPONSE, LOG_PROBS, TEXT, "finish_reason", "temperature", "policy_version"]
        self._budget = Budget.of(micro_batch_size, micro_batch_tokens)
        stop_tokens = frozenset() if ignore_eos else _stop_tokens(model, tokenizer)
        self._stop = StopRules(tokenizer, max_new_tokens, stop_tokens, strings)
        self.set_seed(seed)

    def set_seed(self, seed: int | None) -> None:
        check_count("seed", seed, minimum=0, optional=True)
        self._seed, self._rows_sampled = seed, 0

    def get_extra_state(self) -> dict[str, Any]:
        return {"format": 1, "seed": self._seed, "rows_sampled": self._rows_sampled, "version": self.version}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        check_format("TransformersPolicy", state, 1)
        self._seed, self._rows_sampled, self.version = state["seed"], state["rows_sampled"], state["version"]

    @torch.no_grad()
    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        """Write into a lazy stack or a single row. A dense batch cannot be ragged: it comes back lazy."""
        rows = rows_of(batch)
        contexts = [_context(row) for row in rows]
        for row, context, sample in zip(rows, contexts, self._sample(contexts), strict=True):
            shown = sample.tokens[:-1] if sample.finish_reason == "stop_token" else sample.tokens
            row.set(PROMPT, torch.tensor(context))
            row.set(RESPONSE, torch.tensor(sample.tokens))
            row.set(LOG_PROBS, torch.tensor(sample.log_probs))
            row.set("temperature", torch.tensor(float(self.temperature)))
            row.set("policy_version", torch.tensor(self.version))
            write_object(row, TEXT, self._stop.text(shown))
            write_object(row, "finish_reason", sample.finish_reason)
        if batch.ndim == 0 or not rows or (batch.ndim == 1 and isinstance(batch, LazyStackedTensorDict)):
            return batch
        for size in reversed(batch.shape):
            rows = [stack_rows(rows[start : start + size]) for start in range(0, len(rows), size)]
        return rows[0]

    def _sample(self, contexts: list[tuple[int, ...]]) -> list[Sample]:
        paths, new_tokens = find_paths(self.model), self._stop.max_new_tokens
        for context in set(contexts):
            check_ids(self.model, np.array(context))
            check_length(self.model, len(context) + new_tokens, "a prompt and max_new_tokens")

        samples = [Sample(self._next_stream()) for _ in contexts]
        groups: dict[tuple[int, ...], list[Sample]] = {}
        for context, sample in zip(contexts, samples, strict=True):
            groups.setdefault(context, []).append(sample)
        by_length = sorted(groups.items(), key=lambda group: -len(group[0]))

        head = Head(self.model, paths.logit_map)
        with borrowed(self.model, packed=paths.packed):
            for chosen, in_flight in plan_prefills(by_length, self._budget, new_tokens, paths.packed):
                decoder = paths.decoder(self.model, head, [np.array(context) for context, _ in chosen])
                rows = [(prompt, sample) for prompt, (_, group) in enumerate(chosen) for sample in group]
                for start in range(0, len(rows), in_flight):
                    decode(decoder, rows[start : start + in_flight], self.temperature, self._stop)
                del decoder  # Frees its cache before the next prefill.
        return samples

    def _next_stream(self) -> random.Random:
        if self._seed is None:
            # Drawn late, so that copies of one policy in several processes do not sample alike.
            self._seed = int(torch.randint(2**62, ()))
        self._rows_sampled += 1
        return random.Random(f"{self._seed}/{self._rows_sampled}")


def _context(row: TensorDictBase) -> tuple[int, ...]:
    refuse_media(row)
    if read(row, FULL, None) is not None:
        raise ValueError(f"a row has {FULL!r}, so it may be padded: the policy takes rows without that key")
    for key in ("context", PROMPT):
        if (value := read(row, key, None)) is not None:
            if not len(ids := token_ids(value, key)):
                raise ValueError(f"a row's {key!r} is empty: the model needs a token to continue from")
            return tuple(ids.tolist())
    raise KeyError(f"a row has neither 'context' nor {PROMPT!r}: the policy needs token ids to continue")


def _stop_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    tokens: set[int] = set()
    for source in (getattr(model, "generation_config", None) or model.config.get_text_config(), tokenizer):
        ids = getattr(source, "eos_token_id", None)
        tokens.update([ids] if isinstance(ids, int) else ids or [])
    return frozenset(tokens)
