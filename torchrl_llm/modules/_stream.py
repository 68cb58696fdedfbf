"""Sampling in small steps, between which rows can join and the weights can change."""

import itertools
from collections.abc import Sequence
from typing import Protocol, cast

import numpy as np
from torch import nn

from ._head import Head
from ._micro_batches import Budget
from ._mode import borrowed
from ._probe import find_paths
from ._products import sampling_products
from ._sampling import Cohort, Group, Sample, plan_prefills
from ._shared_decoder import SharedPromptDecoder, step_together


class Stream(Protocol):
    def add(self, groups: Sequence[Group]) -> None: ...

    def advance(self, version: int) -> None:
        """Do a short piece of the work, with weights of this version."""


class DecodingStream:
    """A row keeps the keys and values that it has when the weights change."""

    def __init__(self, model: nn.Module, budget: Budget) -> None:
        self._model, self._budget, self._paths = model, budget, find_paths(model)
        self._head = Head(model, self._paths.logit_map)
        self._waiting: list[Group] = []
        self._prompt_tokens: dict[Cohort, int] = {}
        self._version: int | None = None

    def add(self, groups: Sequence[Group]) -> None:
        self._waiting += groups

    def advance(self, version: int) -> None:
        if version != self._version:
            self._version = version
            self._head.forget_weights()
        with borrowed(self._model, packed=self._paths.packed), sampling_products(self._model):
            if groups := self._admit():
                self._prefill(groups, version)
            else:
                self._decode(list(self._prompt_tokens))
        self._prompt_tokens = {one: tokens for one, tokens in self._prompt_tokens.items() if one.running}

    def _admit(self) -> list[Group]:
        """The longest-waiting rows that fit beside the running ones, and that are sampled alike."""
        if not self._waiting:
            return []
        settings = _settings(self._waiting[0][1][0])
        alike = list(itertools.takewhile(lambda group: _settings(group[1][0]) == settings, self._waiting))
        room = self._room()
        chosen, in_flight = next(plan_prefills(alike, room, settings[1], self._paths.packed))
        context, samples = chosen[0]
        fits = room.allows(len(samples), len(context) + len(samples) * settings[1])
        if not fits and self._prompt_tokens:
            return []
        del self._waiting[: len(chosen)]
        if in_flight >= len(samples):
            return chosen
        self._waiting.insert(0, (context, samples[in_flight:]))
        return [(context, samples[:in_flight])]

    def _room(self) -> Budget:
        running = [sample for cohort in self._prompt_tokens for sample in cohort.running]
        used = sum(self._prompt_tokens.values()) + sum(sample.stop.max_new_tokens for sample in running)
        rows, tokens = self._budget.rows, self._budget.tokens
        return Budget(rows and rows - len(running), tokens and tokens - used)

    def _prefill(self, groups: list[Group], version: int) -> None:
        rows = [(prompt, sample) for prompt, (_, samples) in enumerate(groups) for sample in samples]
        for _, sample in rows:
            sample.version = version
        decoder = self._paths.decoder(self._model, self._head, [np.array(context) for context, _ in groups])
        self._prompt_tokens[Cohort(decoder, rows)] = len(groups) * max(len(context) for context, _ in groups)

    def _decode(self, cohorts: list[Cohort]) -> None:
        if not self._paths.packed:
            for cohort in cohorts:
                cohort.step()
            return
        steps = [(cast(SharedPromptDecoder, cohort.decoder), *cohort.next_inputs) for cohort in cohorts]
        for cohort, logits in zip(cohorts, step_together(steps), strict=True):
            cohort.draw(logits)


def _settings(sample: Sample) -> tuple[float, int]:
    return sample.temperature, sample.stop.max_new_tokens
