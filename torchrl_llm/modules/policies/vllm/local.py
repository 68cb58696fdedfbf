"""A vLLM engine in the learner's own process, which takes turns with the learner on one GPU."""

import functools
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ....data.images.processing import preprocessor_of
from ...micro_batches import Budget
from ...model.unwrapping import compute_dtype
from ...model.weights import checkpoint_weights
from ..requests import Backend, Distribution
from .backend import Flight, VLLMBackend, is_over
from .engine import (
    SHARE_BESIDE_LEARNER,
    Engine,
    Scratch,
    Weights,
    check_options,
    engine_arguments,
    local_environment,
    require_vllm,
)
from .images import NO_TOWER, Items, engine_input

_PARTS = ("weights", "kv_cache")
# By logger. The rotary embedding has no weights, the encoder's cache is reset between steps, and an adapter
# that has layers of the tower is never sent as one.
_ROUTINE_WARNINGS = {
    "vllm.model_executor.model_loader.reload.layerwise": "RotaryEmbedding: Failed to load weights",
    "vllm.v1.engine.core": "Resetting the encoder cache when requests are in progress",
    "vllm.lora.model_manager": "no matching PunicaWrapper is found",
}


class VLLMEngine(Engine):
    """Runs vLLM in this process, for `VLLMPolicy(engine=...)`. It starts when the policy is made.

    Weight updates are read straight from the learner's memory. A LoRA adapter goes through a temporary file.

    Args:
        sleep: free the engine's GPU memory between batches. By default, it does whenever there is a GPU.
        **options: vLLM's engine arguments, such as `max_model_len` (by default the model's, or the most
            that the cache holds) and `gpu_memory_utilization` (by default 0.4).

    Example:
        >>> from torchrl_llm import VLLMEngine, VLLMPolicy
        >>> engine = VLLMEngine(max_model_len=1024, gpu_memory_utilization=0.3)  # doctest: +SKIP
        >>> policy = VLLMPolicy(model, tokenizer, max_new_tokens=256, engine=engine)  # doctest: +SKIP
        >>> policy.close()  # doctest: +SKIP
    """

    def __init__(self, *, sleep: bool | None = None, **options: Any) -> None:
        super().__init__()
        require_vllm()
        check_options(options)
        self._options = options
        self._remake: Callable[[], Engine] = functools.partial(VLLMEngine, sleep=False, **options)
        self._sleeps = torch.cuda.is_available() if sleep is None else sleep
        self._asleep: set[str] = set()
        self._llm: Any = None

    def _start(self, model: nn.Module, tokenizer: Any) -> None:
        if self._llm is not None:
            raise ValueError("this engine already serves a policy: use policy.variant for a second one")
        on_gpu = {"gpu_memory_utilization": SHARE_BESIDE_LEARNER, "enable_sleep_mode": self._sleeps}
        options = (on_gpu if torch.cuda.is_available() else {}) | self._options
        if preprocessor_of(tokenizer):
            # Each request brings its images' tensors, so that cache is never read.
            options = {"mm_processor_cache_gb": 0} | options
        arguments = engine_arguments(model, tokenizer, options)
        self._scratch = Scratch(None)
        folder = self._scratch.first_checkpoint(model, tokenizer)

        # vLLM reads these variables later too, so they stay set. Only the network interface is put back,
        # for the learner's own process groups. Multiprocessing is off so that tensors can be handed over.
        chose_interface = "GLOO_SOCKET_IFNAME" in os.environ
        os.environ.update(local_environment(), VLLM_ENABLE_V1_MULTIPROCESSING="0")
        for name in _ROUTINE_WARNINGS:
            logging.getLogger(name).addFilter(_is_not_routine)
        try:
            from vllm import LLM

            with torch.random.fork_rng():  # An engine seeds the global generators.
                self._llm = LLM(str(folder), use_tqdm_on_load=False, **arguments)
        finally:
            if not chose_interface:
                del os.environ["GLOO_SOCKET_IFNAME"]
        config = self._llm.llm_engine.model_config
        self._max_model_len, self._vocabulary = config.max_model_len, config.get_vocab_size()
        self._scratch.drop_older()
        if preprocessor_of(tokenizer):
            self._why_no_images = NO_TOWER
            if config.multimodal_config and config.multimodal_config.get_limit_per_prompt("image"):
                self._images = self._scratch.image_items(model, tokenizer, arguments, over_http=False)

    def _backend(self, budget: Budget, version: int, wake: threading.Event) -> Backend:
        self._wake()
        return _LocalBackend(self, budget, version, wake)

    def _check_distribution(self, distribution: Distribution) -> None:
        self._wake()
        needed = self._log_probs_needed(distribution)
        if 0 <= (limit := self._llm.llm_engine.model_config.max_logprobs) < needed:
            raise ValueError(
                f"training with top_k={distribution.top_k} needs a max_logprobs of at least {needed}, for "
                f"vLLM to report the tokens that it keeps, but the engine's is {limit}"
            )

    def _load_weights(self, model: nn.Module) -> None:
        self._wake("weights")
        self._weights = self._next_weights()
        weights = checkpoint_weights(model, compute_dtype(model), self._merges)
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if self._images:  # The worker has dropped its encoded images, but the scheduler still counts on them.
            self._llm.llm_engine.reset_encoder_cache()

    def _add_adapter(self, weights: Weights) -> None:
        self._wake("weights")
        self._llm.llm_engine.add_lora(_lora_request(weights))

    def _remove_adapter(self, weights: Weights) -> None:
        self._llm.llm_engine.remove_lora(weights.number)

    def _rest(self) -> None:
        if self._sleeps and self._asleep != set(_PARTS):
            self._wake(*_PARTS)
            if self._llm.llm_engine.has_unfinished_requests():  # Sleep would abort them.
                return
            # Level 1 keeps the weights in the CPU's memory. Level 2 would lose the synced ones.
            self._llm.sleep(level=1)
            self._asleep = set(_PARTS)

    def _wake(self, *parts: str) -> None:
        if self._llm is None:
            raise RuntimeError("the vLLM engine has been closed")
        if sleeping := [part for part in parts if part in self._asleep]:
            if torch.cuda.is_available():
                torch.cuda.empty_cache()
            self._llm.wake_up(tags=sleeping)
            self._asleep -= set(sleeping)

    def close(self) -> None:
        """Shut the engine down, and remove its temporary files."""
        if self._llm is not None:
            llm, self._llm = self._llm, None
            self._scratch.remove()
            llm.llm_engine.engine_core.shutdown()


class _LocalBackend(VLLMBackend):
    """Steps the engine itself, so weights change only between steps, and each token's version is exact."""

    _engine: VLLMEngine

    def __init__(self, engine: VLLMEngine, budget: Budget, version: int, wake: threading.Event) -> None:
        super().__init__(engine, budget, version, wake)
        self._vllm = engine._llm.llm_engine

    def _send(self, flight: Flight, images: Items) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._engine._wake(*_PARTS)
        ids = list(flight.request.prompt)
        prompt: dict[str, Any] = engine_input(ids, images) if images else {"prompt_token_ids": ids}
        prompt["cache_salt"] = flight.weights.label
        settings = SamplingParams(
            **self._sampling(flight),
            detokenize=False,
            flat_logprobs=True,
            output_kind=RequestOutputKind.DELTA,
        )
        self._vllm.add_request(flight.id, prompt, settings, lora_request=_lora_request(flight.weights))

    def _abort(self, flight: Flight) -> None:
        if self._engine._llm is not None:
            self._vllm.abort_request([flight.id])

    def _poll(self) -> None:
        self._engine._wake()
        stepped = [(self._sent[output.request_id], output) for output in self._vllm.step()]
        self._count_step([flight for flight, _ in stepped if flight.request.tokens])
        for flight, output in stepped:
            request, (new,) = flight.request, output.outputs
            if not request.tokens:
                request.usage.prefilled += len(request.context) - (output.num_cached_tokens or 0)
            log_probs = ({token: one.logprob for token, one in at.items()} for at in new.logprobs or ())
            version = flight.version if flight.weights.adapter else self._version
            self._take(flight, zip(new.token_ids, log_probs, strict=True), version)
            if is_over(request) and not output.finished:
                self._abort(flight)
            if is_over(request) or output.finished:
                self._end(flight)

    def _count_step(self, flights: list[Flight]) -> None:
        rows = min(self._vllm.vllm_config.scheduler_config.max_num_seqs, self._budget.rows or math.inf)
        tokens = (self._contexts.total + self._reserved) / (self._budget.tokens or math.inf)
        for usage in (flight.request.usage for flight in flights):
            usage.steps += 1 / len(flights)
            usage.rows += 1
            usage.filled += min(1.0, max(len(flights) / rows, tokens)) / len(flights)

    @contextmanager
    def _held(self) -> Iterator[None]:
        """On a GPU, vLLM begins a step before it has handed out the last one's tokens. Those are old."""
        if not self._sent:
            yield
            return
        self._engine._wake()
        self._vllm.sleep(level=0, mode="keep")  # This only stops the scheduler.
        try:
            for _ in range(self._vllm.vllm_config.max_concurrent_batches - 1):
                self._poll()
            yield
        finally:
            self._vllm.wake_up(["scheduling"])


def _lora_request(weights: Weights) -> Any:
    from vllm.lora.request import LoRARequest

    return weights.adapter and LoRARequest(weights.label, weights.number, str(weights.adapter))


def _is_not_routine(record: logging.LogRecord) -> bool:
    return _ROUTINE_WARNINGS[record.name] not in record.getMessage()
