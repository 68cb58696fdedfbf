"""Scores a file of responses as training would. This module loads without torch."""

import inspect
import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ..data._answers import parse
from ..data._loading import load_responses
from ..envs._judge import Judge, make_sample
from ..envs._scorers import Sample
from ..tasks._registry import get_task
from ._prompt_setup import column_options, with_all_columns
from ._scoring_setup import answer_format, reward_options
from .config import Config

_ROWS_AT_ONCE = 256


def score_file(config: Config, source: str) -> Iterator[dict[str, Any]]:
    """One dict a row, in which None stands for a value that does not exist."""
    task = get_task(config.task)
    places, rows = zip(*load_responses(source, **column_options(config)), strict=True)
    for place, row in zip(places, rows, strict=True) if config.reward is None else []:
        try:
            task.check(row)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    options = reward_options(config, list(rows))
    if options is None or config.scoring.length_penalty or config.scoring.kl_coeff:
        raise ValueError("an interaction, a length penalty and a KL reward need a model: score has only text")

    samples = [make_row_sample(row, answer_format(config)) for row in with_all_columns(config, list(rows))]
    with closing(Judge(**options)) as judge:
        for start in range(0, len(samples), _ROWS_AT_ONCE):
            share = samples[start : start + _ROWS_AT_ONCE]
            for sample, score in zip(
                share, judge.score(share, range(start, start + len(share))), strict=True
            ):
                line = {
                    "reward": _number(score.reward),
                    "correct": score.correct if judge.has_verdict else None,
                }
                parts = {name: _number(value) for name, value in score.parts.items()}
                if score.failure is not None:
                    yield {**line, "correct": None, "parts": parts, "error": score.failure}
                elif task.details is not None and judge.has_verdict:
                    offered = sample["info"] | sample
                    wanted = {name: offered[name] for name in inspect.signature(task.details).parameters}
                    yield {**line, "parts": parts, **task.details(**wanted)}
                else:
                    yield {**line, "parts": parts}


def make_row_sample(row: dict[str, Any], thinking: str | None) -> Sample:
    info = dict(row)
    response, prompt, answer = info.pop("response"), info.pop("prompt"), info.pop("answer", None)
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return make_sample(
        response,
        parse(response, thinking),
        answer=answer,
        prompt=prompt,
        messages=[*asked, {"role": "assistant", "content": response}],
        finish_reason=info.pop("finish_reason", None),
        info=info,
    )


def blank_sample(prompt: dict[str, Any]) -> Sample:
    """All that training offers a reward for this prompt, with an empty response."""
    return {**make_row_sample({**prompt, "response": ""}, None), "tokens": [], "episode_tokens": 0}


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value
