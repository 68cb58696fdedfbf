"""A reward from a local sequence-classification model. Torch is imported only where the model is loaded."""

import functools
import math
import os
import threading
from typing import Any

from ...utils.checks import check_choice, check_count
from ..arguments import Sample
from ..functions import Prepared
from .conversation import conversation_of
from .encoding import FORMS, Encoder, Inputs

_DTYPES = ("float32", "bfloat16", "float16")
_NO_LIMIT = 10**9  # A tokenizer without a limit states a larger one.
# The threads of an async worker share a model and its tokenizer.
_lock = threading.RLock()


class RewardModel(Prepared):
    """A reward function that scores each episode with a sequence-classification model from transformers.

    The score is what the model gives that conversation alone, however it is batched. A conversation that is
    too long is never cut: its sample is left unscored. A model that is given by name is loaded once, in the
    process that scores.

    Args:
        model: a name on the hub, a folder, or the model itself.
        tokenizer: the same. By default, the one that is stored with a named model.
        label: for a model with several labels, the name or the index of the one whose probability is the
            score. With one label, the score is its logit.
        form: what the model reads: the `chat` in its template, a `pair` of the earlier messages and the
            response, or the `response` alone.
        reasoning: whether the model sees the policy's reasoning.
        max_tokens: the longest input. By default, the limit that the model and its tokenizer state.
        batch_tokens: the most tokens in one forward pass, with padding. A longer input goes alone.
        device, dtype: for a model that is given by name. By default, `cpu` and `float32`.

    Example:
        >>> from transformers import AutoModelForSequenceClassification
        >>> from torchrl_llm import Reward, RewardModel
        >>> config = type(model.config)(**model.config.to_dict() | {"id2label": {0: "quality"}})
        >>> quality = RewardModel(AutoModelForSequenceClassification.from_config(config), tokenizer)
        >>> reward = Reward({"quality": quality})
        >>> messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        >>> [type(score) for score in quality([{"messages": messages, "response": "Hello"}])]
        [<class 'float'>]
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        label: str | int | None = None,
        form: str = "chat",
        reasoning: bool = False,
        max_tokens: int | None = None,
        batch_tokens: int = 4096,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        check_choice("form", form, FORMS)
        check_count("max_tokens", max_tokens, optional=True)
        check_count("batch_tokens", batch_tokens)
        self._dtype = str(dtype or "float32").removeprefix("torch.")
        check_choice("dtype", self._dtype, _DTYPES)
        if not _is_name(model):
            if not hasattr(model, "config") or hasattr(model, "lm_head"):
                raise TypeError(f"expected a sequence-classification model, not {type(model).__name__}")
            if tokenizer is None:
                raise ValueError("a reward model that is given as an object needs its tokenizer")
            if device is not None or dtype is not None:
                raise ValueError(
                    "device and dtype are for a model that is given by name: move this one first"
                )
        self._model, self._tokenizer = model, model if tokenizer is None else tokenizer
        self._label, self._form, self._reasoning, self._device = label, form, reasoning, device or "cpu"
        self._max_tokens, self._batch_tokens = max_tokens, batch_tokens

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loaded"}

    def prepare(self, timeout: float | None = None) -> None:
        """Load the model now, and check the arguments against it. `Reward` does so outside its timeout."""
        with _lock:
            _ = self._loaded

    def __call__(self, samples: list[Sample]) -> list[float | Exception]:
        with _lock:
            loaded = self._loaded
            results: dict[int, float | Exception] = {}
            inputs: dict[int, Inputs] = {}
            for place, sample in enumerate(samples):
                try:
                    inputs[place] = loaded.encode(sample, self._reasoning)
                except ValueError as error:
                    results[place] = error
            waiting = sorted(inputs, key=lambda place: -len(inputs[place]["input_ids"]))
            while waiting:
                fitting = self._batch_tokens // len(inputs[waiting[0]]["input_ids"])
                size = max(1, fitting) if loaded.can_pad else 1
                batch, waiting = waiting[:size], waiting[size:]
                results.update(zip(batch, loaded.scores([inputs[place] for place in batch]), strict=True))
        return [results[place] for place in range(len(samples))]

    @functools.cached_property
    def _loaded(self) -> "_Loaded":
        from transformers import AutoModelForSequenceClassification, AutoTokenizer
        from transformers.utils import find_adapter_config_file

        model, tokenizer = self._model, self._tokenizer
        if _is_name(model) and find_adapter_config_file(model) is not None:
            raise ValueError(  # transformers would not report a head that neither it nor its base has.
                f"{model} is a PEFT adapter: load it yourself and give the model, or save what its "
                "merge_and_unload() returns"
            )
        tokenizer = AutoTokenizer.from_pretrained(tokenizer) if _is_name(tokenizer) else tokenizer
        encoder = Encoder(tokenizer, self._form)
        if _is_name(model):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                model, dtype=self._dtype, output_loading_info=True
            )
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"{self._model} is no reward model: {missing[0]} would be drawn at random")
            model.to(self._device)
        limit = _limit(model.config.get_text_config(), tokenizer, self._max_tokens)
        return _Loaded(model, encoder, _label_index(model.config, self._label), limit)


class _Loaded:
    """A model that is ready to score. `label` is None if it has only one."""

    def __init__(self, model: Any, encoder: Encoder, label: int | None, limit: int) -> None:
        self._model, self._encoder, self._label, self._limit = model, encoder, label, limit
        # A decoder finds its last token by this id, whatever the tokenizer pads with.
        self._pad = getattr(model.config.get_text_config(), "pad_token_id", None)
        self.can_pad = self._pad is not None and self._pad >= 0 and self._ignores_padding()

    def encode(self, sample: Sample, reasoning: bool) -> Inputs:
        inputs = self._encoder.encode(conversation_of(sample, reasoning))
        if not 0 < (length := len(inputs["input_ids"])) <= self._limit:
            raise ValueError(f"the conversation has {length} tokens, and the model takes 1 to {self._limit}")
        return inputs

    def scores(self, batch: list[Inputs]) -> list[float | Exception]:
        logits = self._logits(batch)
        if self._label is None:
            values = logits[:, 0]
        elif self._model.config.problem_type == "regression":
            values = logits[:, self._label]
        elif self._model.config.problem_type == "multi_label_classification":
            values = logits[:, self._label].sigmoid()
        else:
            values = logits.softmax(-1)[:, self._label]
        # NaN would be read as "does not apply", and the other rewards would then be summed without this one.
        return [one if math.isfinite(one) else ValueError(f"the model gave {one}") for one in values.tolist()]

    def _ignores_padding(self) -> bool:
        """Some architectures read the last position, or have no mask. Those get one input at a time."""
        import torch

        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        inputs = self._encoder.encode(messages)
        alone, padded = self._logits([inputs]), self._logits([inputs], spare=5)
        tolerance = max(1e-4, 4 * torch.finfo(self._model.dtype).eps)
        return bool((alone - padded).abs().max() <= tolerance * alone.abs().max())

    def _logits(self, batch: list[Inputs], spare: int = 0) -> Any:
        """Padding goes on the right, where it moves no token's position."""
        import torch

        rows = [one | {"attention_mask": [1] * len(one["input_ids"])} for one in batch]
        width = max(len(row["input_ids"]) for row in rows) + spare
        tensors = {}
        for name in rows[0]:
            filler = self._pad if name == "input_ids" else 0
            padded = [row[name] + [filler] * (width - len(row[name])) for row in rows]
            tensors[name] = torch.tensor(padded, device=self._model.device)
        training = [module for module in self._model.modules() if module.training]
        self._model.eval()
        try:
            with torch.no_grad():
                return self._model(**tensors).logits.float()
        finally:
            for module in training:
                module.training = True


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _limit(config: Any, tokenizer: Any, wanted: int | None) -> int:
    positions = getattr(config, "max_position_embeddings", None) or 0
    if wanted is not None and 0 < positions < wanted:
        raise ValueError(f"max_tokens is {wanted}, but the reward model has only {positions} positions")
    stated = [one for one in (positions, tokenizer.model_max_length) if 0 < one < _NO_LIMIT]
    if wanted is None and not stated:
        raise ValueError("neither the reward model nor its tokenizer states a length limit: set max_tokens")
    return wanted or min(stated)


def _label_index(config: Any, label: str | int | None) -> int | None:
    names = [config.id2label[index] for index in range(config.num_labels)]
    if label is None and len(names) == 1:
        return None
    if label not in names and label not in range(len(names)):
        raise ValueError(f"label must be one of the reward model's, {names}, or its index, not {label!r}")
    return None if len(names) == 1 else names.index(label) if isinstance(label, str) else label
