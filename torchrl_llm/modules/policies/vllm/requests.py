"""Turns samples into vLLM requests, and appends the tokens that come back.

A sync collector asks for whole responses. An async worker uses `ChunkStream`, which asks for 128 tokens at a
time, so that new weights can be loaded in the middle of a long response.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...micro_batches import Budget
from ..requests import Request as Sample
from .engine import Engine, Request

_MOST_STOP_STRINGS = 4  # A server refuses more. The rest are applied by cutting the response.
_CHUNK_TOKENS = 128


def _request(sample: Sample, most_tokens: int) -> Request:
    # The neutral values override the defaults of a server that was started with a checkpoint's own.
    sampling = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "logprobs": 0}
    stopping = {
        "ignore_eos": True,
        "stop_token_ids": sorted(sample.stop.tokens),
        "stop": list(sample.stop.strings[:_MOST_STOP_STRINGS]),
    }
    text = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    own = {
        "max_tokens": min(most_tokens, sample.max_new_tokens - len(sample.tokens)),
        "temperature": sample.distribution.temperature,
        "seed": sample.stream.getrandbits(62),
    }
    return Request((*sample.context, *sample.tokens), sample.group, {**sampling, **stopping, **text, **own})


class ChunkBackend:
    def __init__(self, engine: Engine, budget: Budget, version: int) -> None:
        self._engine, self._budget, self._version = engine, budget, version
        self._samples: list[Sample] = []

    def add(self, requests: Sequence[Sample]) -> None:
        self._samples += requests

    def cancel(self, request: Sample) -> None:
        self._samples.remove(request)

    def advance(self) -> list[Sample]:
        samples = self._samples[: self._budget.rows]
        completions = self._engine._generate([_request(one, _CHUNK_TOKENS) for one in samples])
        for sample, completion in zip(samples, completions, strict=True):
            for token, log_prob in zip(*completion, strict=True):
                if sample.finish_reason is None:
                    sample.append(token, log_prob, self._version)
            if sample.finish_reason is None and len(completion[0]) < _CHUNK_TOKENS:
                raise RuntimeError(
                    f"vLLM ended a response after {len(sample.tokens)} tokens, before any stop: "
                    "was it aborted?"
                )
        self._samples = [one for one in self._samples if one.finish_reason is None]
        return [one for one in samples if one.finish_reason]

    @contextmanager
    def updating(self, version: int) -> Iterator[None]:
        yield
        self._version = version

    def close(self) -> None:
        self._samples = []
