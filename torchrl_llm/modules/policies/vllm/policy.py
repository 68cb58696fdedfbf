"""A policy that samples with vLLM, and keeps the engine's copy of the weights in step with the learner's."""

import copy
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from torch import nn

from ....data.images.keys import images_among
from ...log_probs import has_adapter
from ...micro_batches import Budget
from ...model.unwrapping import compute_dtype
from ...model.weights import StreamedWeights, base_weights, check_same_names, copy_weights, link_weights
from ..base import BasePolicy
from ..requests import Backend
from .engine import Engine, needs_merging
from .local import VLLMEngine

_LOWEST_TEMPERATURE = 0.01  # vLLM raises a lower one to this.
_BYTES_A_LOG_PROB, _MUCH_FOR_A_RESPONSE = 115, 1 << 25


class VLLMPolicy(BasePolicy):
    """Samples with vLLM. It reads and writes the same keys as `TransformersPolicy`, and stops alike.

    The engine starts with the weights that `model` has in memory. It gets later ones only through
    `update_weights`, which a collector's `update_policy_weights_` calls. For a LoRA model, an update sends
    only the adapter, and responses that are under way end on the one that they began on. An adapter of
    stacked experts, or of a tower that is shown images, is merged in and sent as full weights.

    For rows with images, give it the model's processor as `tokenizer`. Otherwise vLLM loads no tower.

    Args:
        model, tokenizer, max_new_tokens, top_k, top_p, ignore_eos, stop, seed: as in `TransformersPolicy`.
        temperature: 0 for greedy sampling, or at least 0.01.
        micro_batch_size, micro_batch_tokens: limits on what the engine has at once. By default there are
            none, and the engine schedules all rows itself.
        engine: a `VLLMEngine` or `VLLMServers`. By default, a new `VLLMEngine`.

    Attributes:
        version: how often the engine's weights were updated. It is written to rows as `policy_version`.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_llm import VLLMPolicy
        >>> row = TensorDict(tokens={"prompt": torch.tensor(tokenizer.encode("Once upon"))})
        >>> policy = VLLMPolicy(model, tokenizer, max_new_tokens=5)  # doctest: +SKIP
        >>> policy.update_weights()  # After an optimiser step on `model`.  # doctest: +SKIP
        >>> policy(row)["policy_version"]  # doctest: +SKIP
        tensor(1)
        >>> policy.close()  # doctest: +SKIP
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
        seed: int | None = None,
        engine: Engine | None = None,
    ) -> None:
        super().__init__(model, tokenizer, max_new_tokens, temperature, ignore_eos, stop, seed, top_k, top_p)
        _check_adapter(model)
        self._budget = Budget.of(micro_batch_size, micro_batch_tokens)
        self._start(VLLMEngine() if engine is None else engine)

    def _start(self, engine: Engine) -> Self:
        self.engine, engine._merges = engine, needs_merging(self.model, self._stop.tokenizer)
        engine._start(self.model, self._stop.tokenizer)
        try:
            self._check_distribution()
            if has_adapter(self.model) and not engine._merges:
                engine._load_adapter(self.model)
        except BaseException:
            self.close()
            raise
        return self

    def _as_factory(self) -> Callable[[], BasePolicy]:
        """An engine cannot be pickled, so this one stops, and each process starts one like it."""
        twin, make_engine = copy.copy(self), self.engine._remake
        del twin.engine
        self.close()
        return lambda: twin._start(make_engine())

    def _set_distribution(self, temperature: float, top_k: int | None, top_p: float, records: bool) -> None:
        super()._set_distribution(temperature, top_k, top_p, records)
        if hasattr(self, "engine"):
            self._check_distribution()

    def _check_distribution(self) -> None:
        self.engine._check_distribution(distribution := self._distribution)
        size = self.engine._log_probs_needed(distribution) * self._max_new_tokens * _BYTES_A_LOG_PROB
        if size > _MUCH_FOR_A_RESPONSE:
            warnings.warn(
                f"with top_k={distribution.top_k}, vLLM holds up to {size >> 20} MiB of log-probs in the "
                "host's memory for each response that is under way: a lower top_k takes less",
                stacklevel=4,
            )

    def _check_temperature(self, temperature: float) -> None:
        super()._check_temperature(temperature)
        if 0 < temperature < _LOWEST_TEMPERATURE:
            raise ValueError(f"temperature must be 0 or at least {_LOWEST_TEMPERATURE} with vLLM")

    def _check_context(self, context: tuple[int, ...]) -> None:
        super()._check_context(context)
        if self.engine._images is None and images_among(np.array(context)):
            raise ValueError(f"a row has images, but vLLM takes none: {self.engine._why_no_images}")
        if (length := len(context) + self._max_new_tokens) > self.engine._max_model_len:
            raise ValueError(
                f"a prompt and max_new_tokens come to {length} tokens, but the engine's max_model_len is "
                f"{self.engine._max_model_len}"
            )

    def _load(self, weights: Any) -> None:
        source = self.model
        if isinstance(weights, nn.Module) and has_adapter(weights) == has_adapter(self.model):
            check_same_names(base_weights(source := weights), base_weights(self.model))
        elif isinstance(weights, StreamedWeights) and not has_adapter(self.model):
            link_weights(weights, self.model, compute_dtype(self.model))
        elif weights is not None:
            copy_weights(weights, self.model)
        if has_adapter(source) and not self.engine._merges:
            self.engine._load_adapter(source)
        else:
            self.engine._load_weights(source)

    def _backend(self, version: int, wake: threading.Event) -> Backend:
        return self.engine._backend(self._budget, version, wake)

    def rest(self) -> None:
        """Put a `VLLMEngine` to sleep until the next call, if it was made to sleep and is idle."""
        with self.session() as session:
            session.call(self.engine._rest)

    def close(self) -> None:
        """Stop the engine. A variant does nothing, since the engine belongs to the original policy."""
        if not self._is_variant:
            self.engine.close()


def _check_adapter(model: Any) -> None:
    """Refuse a PEFT model whose trained weights vLLM could not load as a LoRA adapter."""
    if not has_adapter(model):
        return
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if others := [name for name in trained if ".lora_A." not in name and ".lora_B." not in name]:
        problem = f"this model also trains {others[:2]}"
    elif not hasattr(model.active_peft_config, "lora_alpha"):
        problem = f"this model's comes from a {type(model.active_peft_config).__name__}"
    elif model.active_adapter != "default":
        problem = f"this model's is named {model.active_adapter!r}"
    else:
        return
    raise ValueError(f"vLLM takes only one plain LoRA adapter named 'default', but {problem}")
