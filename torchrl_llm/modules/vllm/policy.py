"""A policy that samples with vLLM."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from .._base_policy import BasePolicy
from .._micro_batches import Budget
from .._reference import has_adapter
from .._sampling import Group, Sample, plan_prefills
from .._weights import base_weights, check_same_names, copy_weights
from ._engine import Completion, Engine, Request
from .local import VLLMEngine

_LOWEST_TEMPERATURE = 0.01  # vLLM raises a lower one to this.
_MOST_STOP_STRINGS = 4  # A server refuses more. The others cut the response afterwards.


class VLLMPolicy(BasePolicy):
    """A `TransformersPolicy` that samples with vLLM: the same arguments, rows and stop rules.

    The engine starts with the weights that `model` has in memory, and gets later ones only through
    `update_weights`, which a collector's `update_policy_weights_` calls. Of a LoRA model, only the adapter is
    sent again. Without limits on micro-batches, the engine schedules all rows itself.

    Args:
        engine: a `VLLMEngine` (the default) or `VLLMServers`.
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
        engine: Engine | None = None,
    ) -> None:
        super().__init__(model, tokenizer, max_new_tokens, temperature, ignore_eos, stop, seed)
        if 0 < temperature < _LOWEST_TEMPERATURE:
            raise ValueError(f"temperature must be 0 or at least {_LOWEST_TEMPERATURE} with vLLM")
        _check_adapter(model)
        self._budget = Budget.of(micro_batch_size, micro_batch_tokens)
        self.engine = VLLMEngine() if engine is None else engine
        self.engine.start(model, tokenizer)
        try:
            if has_adapter(model):
                self.engine.load_adapter(model)
            self.engine.clear_prefix_cache()
        except BaseException:
            self.close()
            raise

    def _load(self, weights: Any) -> None:
        source = self.model
        if isinstance(weights, nn.Module) and has_adapter(weights) == has_adapter(self.model):
            check_same_names(base_weights(source := weights), base_weights(self.model))
        elif weights is not None:
            copy_weights(weights, self.model)
        if has_adapter(source):
            self.engine.load_adapter(source)
        else:
            self.engine.load_weights(source)
        # No update clears it, and it holds keys and values of the old weights.
        self.engine.clear_prefix_cache()

    def _complete(self, groups: list[Group]) -> None:
        new_tokens = self._stop.max_new_tokens
        longest = max((len(context) for context, _ in groups), default=0) + new_tokens
        if longest > self.engine.max_model_len:
            raise ValueError(
                f"a prompt and max_new_tokens come to {longest} tokens, but the engine's max_model_len is "
                f"{self.engine.max_model_len}"
            )
        for chosen, in_flight in plan_prefills(groups, self._budget, new_tokens, together=True):
            rows = [(context, sample) for context, samples in chosen for sample in samples]
            for start in range(0, len(rows), in_flight):
                wave = rows[start : start + in_flight]
                completions = self.engine.generate([self._request(*row) for row in wave])
                for (_, sample), completion in zip(wave, completions, strict=True):
                    self._fill(sample, completion)

    def _request(self, context: tuple[int, ...], sample: Sample) -> Request:
        # The neutral values override the defaults of a server that was started with a checkpoint's own.
        sampling = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "logprobs": 0}
        stopping = {
            "ignore_eos": True,
            "stop_token_ids": sorted(self._stop.tokens),
            "stop": list(self._stop.strings[:_MOST_STOP_STRINGS]),
        }
        text = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        own = {
            "max_tokens": self._stop.max_new_tokens,
            "temperature": self.temperature,
            "seed": sample.stream.getrandbits(62),
        }
        group = context if sample.group_id is None else int(sample.group_id)
        return Request(context, group, {**sampling, **stopping, **text, **own})

    def _fill(self, sample: Sample, completion: Completion) -> None:
        """Our rules decide where the response ends, since an engine may notice a stop string late."""
        for token, log_prob in zip(*completion, strict=True):
            sample.tokens.append(token)
            sample.log_probs.append(log_prob)
            if (reason := self._stop.reason(sample.tokens)) is not None:
                sample.finish_reason = reason
                return
        raise RuntimeError(
            f"vLLM ended a response after {len(sample.tokens)} tokens, before any stop: was it aborted?"
        )

    def rest(self) -> None:
        self.engine.rest()

    def close(self) -> None:
        self.engine.close()


def _check_adapter(model: Any) -> None:
    if not has_adapter(model):
        return
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    others = [name for name in trained if ".lora_A." not in name and ".lora_B." not in name]
    if others or not hasattr(model.active_peft_config, "lora_alpha") or model.active_adapter != "default":
        raise ValueError(
            f"vLLM takes only one plain LoRA adapter named 'default', but this model also trains {others[:2]}"
        )
