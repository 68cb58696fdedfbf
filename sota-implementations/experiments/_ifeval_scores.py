"""IFEval's four accuracies, and measures of whether responses still answer their prompts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from torchrl_llm.tasks.ifeval import details
from torchrl_llm.tasks.instructions import guard

Rows = Sequence[dict[str, Any]]

_RESAMPLES = 10_000
_ECHO_LENGTH = 4


def _counts(prompts: Rows, responses: Rows) -> np.ndarray:
    """`[prompts, 5]`: all followed and how many, strictly and loosely, and the number of instructions."""
    rows = []
    for prompt, response in zip(prompts, responses, strict=True):
        strict, loose = details(
            response["response"], prompt["instruction_id_list"], prompt["kwargs"]
        ).values()
        rows.append([all(strict), sum(strict), all(loose), sum(loose), len(strict)])
    return np.array(rows, dtype=float)


def _accuracies(counts: np.ndarray) -> dict[str, np.ndarray]:
    """For all the prompts, and then for each resampling of them, which is the same for every model."""
    size = len(counts)
    drawn = np.random.default_rng(0).multinomial(size, [1 / size] * size, _RESAMPLES)
    totals = np.vstack([np.ones(size), drawn]) @ counts
    four = {
        "prompt_strict": totals[:, 0] / size,
        "instruction_strict": totals[:, 1] / totals[:, 4],
        "prompt_loose": totals[:, 2] / size,
        "instruction_loose": totals[:, 3] / totals[:, 4],
    }
    return four | {"mean": sum(four.values()) / 4}


def _with_interval(values: np.ndarray) -> list[float]:
    return [round(float(value), 4) for value in (values[0], *np.quantile(values[1:], [0.025, 0.975]))]


def accuracies(prompts: Rows, responses: Rows) -> dict[str, list[float]]:
    """Each figure, with the ends of its 95% bootstrap interval over prompts."""
    return {name: _with_interval(one) for name, one in _accuracies(_counts(prompts, responses)).items()}


def gain(prompts: Rows, responses: Rows, baseline: Rows) -> list[float]:
    """The difference in the mean of the four accuracies, with its paired interval."""
    ours, theirs = (_accuracies(_counts(prompts, one))["mean"] for one in (responses, baseline))
    return _with_interval(ours - theirs)


def _mean(values: Any) -> float:
    return round(float(np.mean(list(values))), 4)


def describe(prompts: Rows, responses: Rows) -> dict[str, Any]:
    """The accuracies, the strict one of each kind of instruction, and the lengths and repetition."""
    kinds = defaultdict(list)
    for prompt, response in zip(prompts, responses, strict=True):
        verdicts = details(response["response"], prompt["instruction_id_list"], prompt["kwargs"])["strict"]
        for kind, verdict in zip(prompt["instruction_id_list"], verdicts, strict=True):
            kinds[kind].append(verdict)
    words = [len(guard.words_of(one["response"])) for one in responses]
    is_repeated = [guard.repeated_share(one["response"]) > 0.5 for one in responses]
    # An empty response follows no instruction.
    without_loops = [
        {"response": ""} if repeats or one["finish_reason"] == "length" else one
        for one, repeats in zip(responses, is_repeated, strict=True)
    ]
    return {
        "prompts": len(prompts),
        **accuracies(prompts, responses),
        "mean_if_loops_fail": accuracies(prompts, without_loops)["mean"],
        "tokens": _mean(one["tokens"] for one in responses),
        "word_quartiles": np.quantile(words, [0.25, 0.5, 0.75]).tolist(),
        "cut_off": _mean(one["finish_reason"] == "length" for one in responses),
        "mostly_repeated": _mean(is_repeated),
        "kinds": {kind: f"{sum(verdicts)}/{len(verdicts)}" for kind, verdicts in sorted(kinds.items())},
    }


def guarded(prompts: Rows, responses: Rows) -> dict[str, Any]:
    """For generated prompts: the share that is answered with all followed, and why others are no answers."""
    cases = [
        (one["response"], prompt["prompt"], prompt, one["finish_reason"])
        for prompt, one in zip(prompts, responses, strict=True)
    ]
    faults = Counter(guard.fault(*case) for case in cases)
    return {
        "answered": round(faults.pop(None, 0) / len(cases), 4),
        "answered_and_followed": _mean(guard.all_followed(*case) for case in cases),
        "faults": dict(faults),
    }


def without_echo(response: str, prompt: str) -> str:
    """The response's words, less each run of four that is also in the prompt."""
    asked, words = f" {' '.join(guard.words_of(prompt))} ", guard.words_of(response)
    starts = range(len(words) - _ECHO_LENGTH + 1)
    copied = [at for at in starts if f" {' '.join(words[at : at + _ECHO_LENGTH])} " in asked]
    dropped = {at + offset for at in copied for offset in range(_ECHO_LENGTH)}
    return " ".join(word for at, word in enumerate(words) if at not in dropped)


@torch.no_grad()
def retrieval(embedder: str, prompts: Rows, responses: Rows) -> dict[str, float]:
    """How often a response is nearest to its own prompt, of all prompts. Training never sees this measure.

    The responses belong to the first prompts. What one copies from its prompt is left out, since an echo
    would find it at once, and one with nothing left finds none.
    """
    tokenizer, model = AutoTokenizer.from_pretrained(embedder), AutoModel.from_pretrained(embedder)

    def embed(text: str) -> torch.Tensor:
        ids = tokenizer(text or ".", truncation=True, max_length=256, return_tensors="pt")
        return torch.nn.functional.normalize(model(**ids).last_hidden_state[0].float().mean(0), dim=0)

    texts = [
        without_echo(one["response"], prompt["prompt"])
        for prompt, one in zip(prompts, responses, strict=False)
    ]
    similarity = torch.stack([*map(embed, texts)]) @ torch.stack([embed(one["prompt"]) for one in prompts]).T
    ranks = (similarity > similarity.diagonal()[:, None]).sum(1).tolist()
    return {
        f"own_prompt_in_top_{top}": _mean(
            bool(text) and rank < top for text, rank in zip(texts, ranks, strict=True)
        )
        for top in (1, 10)
    }
