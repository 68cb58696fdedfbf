"""The first half of a step: episodes go from the collector into the buffer, and a batch comes out."""

import time
from dataclasses import dataclass, field

from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from ..collectors.asynchronous import AsyncLLMCollector
from ..collectors.sync import SyncLLMCollector
from ..data.replay import SSRSampler
from ..data.rows import rows_of, stack_rows
from ..modules.policies.requests import Usage
from .config.schema import Config
from .memory import SAMPLING, advising
from .metrics import batch_metrics, episodes_of, mean, rollout_metrics, task_metrics, usage_metrics

Collector = SyncLLMCollector | AsyncLLMCollector

_QUEUE_LEVELS = ("queue_depth", "groups_in_flight")
_QUEUE_TOTALS = (
    "dropped_rows",
    "failed_groups",
    "worker_restarts",
    "seconds/learner_wait",
    "seconds/sampler_wait",
)


@dataclass
class Rollout:
    """What `collect` gives for one step.

    Attributes:
        batch: the rows to train on, as a 1-D lazy stack. It is empty if the buffer dropped every episode.
        sampled: all rows that were sampled, dropped ones included, and without their advantages.
        advantages: by `episode_id`, the mean advantage of each sampled episode that the buffer kept.
        metrics: of the samples and of the batch, such as `reward` and `seconds/rollout`.
        totals: an async collector's counts and waiting times since it was made.

    Example:
        >>> from torchrl_llm import LLMEnv, MCAdvantage, SyncLLMCollector, TransformersPolicy
        >>> from torchrl_llm.trainers import collect, load_config, parts
        >>> config, env = load_config(), LLMEnv(["What is 3 + 4?"], tokenizer, group_size=2)
        >>> collector = SyncLLMCollector(env, TransformersPolicy(model, tokenizer, max_new_tokens=4))
        >>> rollout = collect(config, collector, parts.make_buffer(config, MCAdvantage(2)), step=1)
        >>> rollout.batch["advantage"].shape, rollout.metrics["episodes"]
        (torch.Size([2, 1, 1]), 2)
    """

    batch: TensorDictBase
    sampled: list[TensorDictBase]
    advantages: dict[int, float]
    metrics: dict[str, float]
    totals: dict[str, float] = field(default_factory=dict)


@advising(SAMPLING)
def collect(config: Config, collector: Collector, buffer: ReplayBuffer, step: int) -> Rollout:
    """Write a batch of the collector to the buffer, and draw the rows to train on.

    While the buffer drops episodes, more are sampled, up to `advantage.max_refills` times. An `SSRSampler`
    then draws the batch. With any other sampler the batch is the whole buffer, which is emptied.

    Args:
        step: counts from 1. An async collector begins no groups for steps past `train.steps`.
    """
    began, wanted = time.perf_counter(), collector.env.batch_size[0]
    sampled: list[TensorDictBase] = []
    advantages: dict[int, float] = {}
    rollouts, usage = 0, Usage()
    room = buffer.storage.max_size  # A refill past it would overwrite this step's own rows.
    while len(advantages) < wanted and rollouts <= config.advantage.max_refills and room > 0:
        if isinstance(collector, AsyncLLMCollector):
            collector._expect(max(1, config.train.steps - step + 1))
        rollout = collector.next()
        if rollout is None:
            raise RuntimeError("the collector has ended before train.steps: make it without total_batches")
        stored = [buffer.storage.get(slot) for slot in buffer.extend(rollout).flatten().tolist()]
        room -= len(stored)
        for rows in episodes_of(stored):
            advantages[int(rows[0]["episode_id"])] = mean(float(row["advantage"].mean()) for row in rows)
        sampled += rows_of(rollout)
        usage += collector._scheduler.usage if isinstance(collector, AsyncLLMCollector) else collector._usage
        rollouts += 1
    metrics = rollout_metrics(sampled) | usage_metrics(sampled, usage)
    metrics |= task_metrics(sampled, getattr(collector.env, "tasks", ()))
    if step == 1 and metrics["unscored_share"] == 1:
        raise RuntimeError(
            "no sample of the first batch was scored: on each, the reward, interaction or agent failed, "
            "or returned None"
        )

    if not isinstance(buffer.sampler, SSRSampler):
        batch = buffer[:] if advantages else stack_rows([])
        buffer.empty()
    else:
        buffer.sampler.policy_version = collector.policy_version
        batch = buffer.sample(wanted) if buffer.can_sample(wanted) else stack_rows([])
    metrics |= batch_metrics(rows_of(batch), collector.policy_version)
    metrics |= {"refills": rollouts - 1, "skipped_prompts": len(collector.env.skipped_prompts)}
    queue = collector.stats() if isinstance(collector, AsyncLLMCollector) else {}
    metrics |= {name: queue[name] for name in _QUEUE_LEVELS if queue}
    totals = {name: queue[name] for name in _QUEUE_TOTALS if queue}
    return Rollout(
        batch, sampled, advantages, metrics | {"seconds/rollout": time.perf_counter() - began}, totals
    )
