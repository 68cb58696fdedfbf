"""The base of both policies: it reads contexts from rows, and writes the responses back.

A policy is a TensorDict module that plays one turn. `BasePolicy` makes a request of each row, with a seed of
its own, and keeps count of weight updates. A subclass supplies the back end that samples (`_backend`) and the
loading of weights (`_load`).
"""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from ...data.chat.conventions import Conventions
from ...data.images.keys import keyed
from ...data.images.processing import Placed, tokenizer_of
from ...data.rows import (
    FULL,
    KEPT_COUNTS,
    KEPT_TOKENS,
    LOG_PROBS,
    PROMPT,
    RESPONSE,
    TEXT,
    images_of_row,
    limits_of_row,
    read,
    rows_of,
    stack_rows,
    token_ids,
)
from ...utils.checks import KEPT_CAP, check_count, check_format, check_number, check_truncation
from ..model.limits import check_ids, check_length, check_model
from .requests import Backend, Distribution, Request, StopRules
from .session import OpenSession, Session


class BasePolicy(TensorDictModuleBase):
    """What `TransformersPolicy` and `VLLMPolicy` share. The former documents the arguments and the keys."""

    _is_variant = False

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        max_new_tokens: int,
        temperature: float,
        ignore_eos: bool,
        stop: str | Sequence[str],
        seed: int | None,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> None:
        super().__init__()
        check_model(model)
        check_count("max_new_tokens", max_new_tokens)
        strings = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(f"stop must hold strings that are not empty, not {stop!r}")
        self.model = model
        self._open = OpenSession()
        self.version = 0
        self.in_keys = ["context"]
        self._set_distribution(temperature, top_k, top_p, records=True)
        tokenizer = tokenizer_of(tokenizer)
        stop_tokens = frozenset() if ignore_eos else _stop_tokens(model, tokenizer)
        self._stop, self._max_new_tokens = StopRules(tokenizer, stop_tokens, strings), max_new_tokens
        self.set_seed(seed)

    def _set_distribution(self, temperature: float, top_k: int | None, top_p: float, records: bool) -> None:
        self._check_temperature(temperature)
        check_truncation(top_k, top_p)
        if records and temperature and top_p < 1 and top_k is None:
            top_k = KEPT_CAP
            warnings.warn(
                f"top_p={top_p} comes with top_k={top_k}, since training stores the tokens that each draw "
                "was among: give a top_k to choose another limit, or to silence this",
                stacklevel=4,
            )
        self.temperature, self.top_k, self.top_p, self._records = temperature, top_k, top_p, records
        keys = [PROMPT, RESPONSE, LOG_PROBS, TEXT, "finish_reason", "temperature", "policy_version"]
        keys += ["top_k", "top_p"] * self._distribution.truncates
        self.out_keys = keys + [KEPT_TOKENS, KEPT_COUNTS] * self._distribution.records

    @property
    def version(self) -> int:
        """How often `update_weights` has been called."""
        return self._own_version

    @version.setter
    def version(self, version: int) -> None:
        self._own_version = version
        if not self._is_variant:
            self._open.version = version

    def _for_rows(self, version: int) -> int:
        """A variant samples from the original's weights, so its rows are never older than those."""
        return max(version, self._open.version) if self._is_variant else version

    @property
    def _distribution(self) -> Distribution:
        if not self.temperature or (self.top_k is None and self.top_p == 1):
            return Distribution(self.temperature)
        top_k = self.top_k or (KEPT_CAP if self._records else None)
        return Distribution(self.temperature, top_k, self.top_p, self._records)

    def _backend(self, version: int, wake: threading.Event) -> Backend:
        """Make a back end that samples from the present weights."""
        raise NotImplementedError

    def _between_turns(self) -> AbstractContextManager[None]:
        """A collector steps its env within this context, and the env may call the policy meanwhile."""
        return nullcontext()

    @contextmanager
    def session(self) -> Iterator[Session]:
        """Open a `Session`, which takes single rows at any time and from any thread.

        While it is open, calls of this policy and of its variants go through it too, and keys and values are
        kept from one call to the next. So meanwhile the weights must change only through `update_weights`, or
        within the session's `call`, followed there by `update_weights`.
        """
        with self._open.use(self) as session:
            session._driver.has_turns = True
            yield session

    def _as_factory(self) -> Callable[[], "BasePolicy"]:
        """A function that another process can call to get this policy."""
        return lambda: self

    def _load(self, weights: Any) -> None:
        """Sample from these weights from now on. None means the model's current weights."""
        raise NotImplementedError

    def update_weights(self, weights: Any = None) -> None:
        """Sample from new weights from now on, and add 1 to `version`.

        A collector's `update_policy_weights_` calls this.

        Args:
            weights: a module, a state dict or a TensorDict. By default, the model's current weights.
        """
        if isinstance(weights, BasePolicy):
            weights = weights.model
        self._update(lambda: self._load(None if weights is self.model else weights), self.version + 1)

    def _update(self, load: Callable[[], None], version: int) -> None:
        """Have `load` replace the weights, between two steps of any requests that are in flight."""
        with self._open.use(self) as session:
            session._update(load, self._for_rows(version))
        self.version = version

    def weight_updater(self) -> Any:
        """Make a weight updater for TorchRL's own collectors: pass `weight_updater=policy.weight_updater`."""
        from .weight_updater import PolicyUpdater  # Loads all of TorchRL's collectors.

        return PolicyUpdater(self.update_weights)

    def variant(
        self,
        *,
        temperature: float,
        top_k: int | None = None,
        top_p: float = 1.0,
        max_new_tokens: int | None = None,
        seed: int = 0,
        for_training: bool = True,
    ) -> Self:
        """Return a policy with other sampling settings, on the same model and engine.

        It has its own random generator, so evaluating with it does not change the samples of training. Its
        `version` starts at this policy's, and does not follow this policy's later updates, but its rows do.

        Args:
            temperature: 0 is greedy.
            top_k, top_p: by default none, whatever this policy has.
            max_new_tokens: by default, this policy's.
            seed: of the variant's generator.
            for_training: if False, truncated rows don't store the tokens that were kept, so the loss refuses
                them. A `top_p` then needs no `top_k`.
        """
        twin = self._with_limit(max_new_tokens)
        twin._set_distribution(temperature, top_k, top_p, for_training)
        twin.set_seed(seed)
        return twin

    def _with_limit(self, max_new_tokens: int | None) -> Self:
        check_count("max_new_tokens", max_new_tokens, optional=True)
        twin = copy.copy(self)
        twin._max_new_tokens, twin._is_variant = max_new_tokens or self._max_new_tokens, True
        return twin

    def _check_temperature(self, temperature: float) -> None:
        check_number("temperature", temperature)

    def rest(self) -> None:
        """Free the engine's GPU memory for the learner until the next call, if the engine can sleep."""

    def close(self) -> None:
        """Stop any engine or server that the policy has started."""

    def set_seed(self, seed: int | None) -> None:
        """Restart the policy's generator. With None, a seed is drawn from torch's at the next call."""
        check_count("seed", seed, minimum=0, optional=True)
        self._seed, self._rows_sampled = seed, 0

    def get_extra_state(self) -> dict[str, Any]:
        return {"format": 1, "seed": self._seed, "rows_sampled": self._rows_sampled, "version": self.version}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        check_format("policy", state, 1)
        self._seed, self._rows_sampled, self.version = state["seed"], state["rows_sampled"], state["version"]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        """Sample a response for each row, and return the batch with the response keys written.

        A single row or a 1-D lazy stack is changed in place. Any other batch comes back as a new lazy stack
        of the same shape, since responses differ in length.
        """
        rows = rows_of(batch)
        requests = self._requests(rows)
        with self._open.use(self) as session:
            session.wait(session._add_as_one(rows, requests))
        if batch.ndim == 0 or not rows or (batch.ndim == 1 and isinstance(batch, LazyStackedTensorDict)):
            return batch
        for size in reversed(batch.shape):
            rows = [stack_rows(rows[start : start + size]) for start in range(0, len(rows), size)]
        return rows[0]

    def _check_context(self, context: tuple[int, ...]) -> None:
        check_ids(self.model, np.array(context))
        check_length(self.model, len(context) + self._max_new_tokens, "a prompt and max_new_tokens")

    def _requests(self, rows: Sequence[TensorDictBase], seeds: Sequence[str] | None = None) -> list[Request]:
        """Check the rows, and make a request of each. By default, its seed is the policy's next one."""
        images = list(map(images_of_row, rows))
        contexts = list(map(_context, rows, images))
        for context in set(contexts):
            self._check_context(context)
        distribution = self._distribution
        groups = [read(row, "group_id", None) for row in rows]
        return [
            Request(
                context,
                min(limit or self._max_new_tokens, self._max_new_tokens),
                distribution,
                self._stop.with_strings(stop),
                seed,
                int(group) if torch.is_tensor(group) and group.numel() == 1 else context,
                own,
            )
            for (limit, stop), context, seed, group, own in zip(
                map(limits_of_row, rows),
                contexts,
                seeds or self._next_seeds(len(rows)),
                groups,
                images,
                strict=True,
            )
        ]

    def _next_seeds(self, count: int) -> list[str]:
        with self._open.lock:
            self._rows_sampled += count
            numbers = range(self._rows_sampled - count + 1, self._rows_sampled + 1)
            return [self._seed_for(number) for number in numbers]

    def _seed_for(self, name: object) -> str:
        with self._open.lock:
            if self._seed is None:
                # Drawn late, so that copies of one policy in several processes do not sample alike.
                self._seed = int(torch.randint(2**62, ()))
            return f"{self._seed}/{name}"


def _context(row: TensorDictBase, images: Placed) -> tuple[int, ...]:
    if read(row, FULL, None) is not None:
        raise ValueError(f"a row has {FULL!r}, so it may be padded: the policy takes rows without that key")
    for key in ("context", PROMPT):
        if (value := read(row, key, None)) is not None:
            # The env's own contexts need no round trip through a tensor, and a group keeps sharing one.
            is_plain = type(value) is tuple and set(map(type, value)) == {int}
            if not (ids := value if is_plain else tuple(token_ids(value, key).tolist())):
                raise ValueError(f"a row's {key!r} is empty: the model needs a token to continue from")
            return tuple(keyed(ids, images).tolist()) if images else ids
    raise KeyError(f"a row has neither 'context' nor {PROMPT!r}: the policy needs token ids to continue")


def _stop_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    """A model's config may lack the tokens with which its chat template ends a turn."""
    tokens = set(Conventions(tokenizer).stop_ids)
    for source in (getattr(model, "generation_config", None) or model.config.get_text_config(), tokenizer):
        ids = getattr(source, "eos_token_id", None)
        tokens.update([ids] if isinstance(ids, int) else ids or [])
    return frozenset(tokens)
