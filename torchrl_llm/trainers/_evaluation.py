"""Accuracy on held-out prompts."""

from dataclasses import dataclass

from ..collectors.sync import SyncLLMCollector
from ..data._rows import TEXT, read, rows_of
from ..envs._transform import transforms_of
from ..envs.rethinking import AddThinkingPrompt
from ._metrics import episodes_of, rollout_metrics

_REPORTED = (
    "accuracy",
    "reward",
    "response_length",
    "truncated_share",
    "unscored_share",
    "turns",
    "rethought_share",
)


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    prompt: str
    response: str
    """The first prompt and its response, for people to look at."""


def sees_answer(collector: SyncLLMCollector) -> bool:
    return any(not transform.blind for transform in transforms_of(collector.env, AddThinkingPrompt))


def evaluate(collector: SyncLLMCollector) -> Evaluation:
    """One batch of the collector is the held-out set."""
    first_group: dict[int, int] = {}
    # An env fills the places of over-long prompts by starting over, and those repeats don't count.
    rows = [
        row
        for row in rows_of(collector.next())
        if first_group.setdefault(int(row["prompt_id"]), int(row["group_id"])) == int(row["group_id"])
    ]
    measured = rollout_metrics(rows)
    metrics = {f"eval/{name}": measured[name] for name in _REPORTED if name in measured}
    if sees_answer(collector):
        metrics["eval/saw_answer"] = 1
    shown = min(episodes_of(rows), key=lambda episode: int(episode[0]["prompt_id"]))
    prompt = read(shown[0], "prompt")
    prompt = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    return Evaluation(metrics | {"eval/prompts": len(first_group)}, prompt, read(shown[-1], TEXT))
