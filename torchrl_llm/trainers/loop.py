"""The training loop, which the command and the scripts share."""

import functools
import time
from pathlib import Path

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from ..collectors.sync import SyncLLMCollector
from ..data._rows import rows_of, stack_rows
from ..data.advantage import check_buffer
from ..data.ssr_sampler import SSRSampler
from ..objectives.grpo import GRPOLoss
from ._display import Display
from ._evaluation import evaluate, sees_answer
from ._guard import GapGuard
from ._memory import SAMPLING, advising
from ._metrics import batch_metrics, episodes_of, rollout_metrics
from ._model_setup import save_model
from ._run_folder import RunFolder
from ._updates import Updater
from .config import Config

_MOST_EMPTY_STEPS = 10
_SHOWN_CHARACTERS = 400


def train(
    config: Config,
    *,
    collector: SyncLLMCollector,
    buffer: ReplayBuffer,
    loss: GRPOLoss,
    optimizer: torch.optim.Optimizer,
    eval_collector: SyncLLMCollector | None = None,
) -> Path:
    """Train for `config.train.steps`, and return the run folder. One that stops early still saves its model.

    Args:
        collector: yields the batches, which this loop writes to the buffer.
        buffer: has `MCAdvantage` as its transform. An `SSRSampler` draws from it. With any other sampler,
            all of it is trained on, and it is emptied.
        eval_collector: each of its batches is the held-out set.
    """
    if collector.replay_buffer is not None:
        raise ValueError("train writes to the buffer itself: make the collector without replay_buffer")
    if eval_collector is not None and sees_answer(eval_collector) and config.eval.rethink != "with_answer":
        raise ValueError(
            "the evaluation's AddThinkingPrompt can see the answer: give it blind=True, or ask for that with "
            "eval.rethink=with_answer"
        )
    check_buffer(buffer, collector.env.group_size)
    folder, update, guard = RunFolder(config), Updater(loss, optimizer, config), GapGuard(loss.model)
    steps, every = config.train.steps, config.eval.every
    logged_steps = trained_steps = empty_steps = 0
    with Display(steps) as display:
        display.say(f"Training {config.model.name} on {loss.model.device}. The run is in {folder.path}")
        try:
            if eval_collector is not None and every != 0:
                _evaluate(eval_collector, 0, folder, display)
            for step in range(1, steps + 1):
                began = time.perf_counter()
                batch, metrics = _collect(collector, buffer, config, is_first=step == 1)
                sampled = time.perf_counter()
                if len(batch):
                    loss.policy_version = collector.policy_version
                    metrics |= update(batch, step)
                    trained_steps += 1
                    if warning := guard.warning(metrics.get("log_prob_gap")):
                        display.say(warning)
                    collector.update_policy_weights_(loss.model)
                ended = time.perf_counter()

                metrics = {
                    "step": step,
                    **metrics,
                    "seconds": ended - began,
                    "seconds/rollout": sampled - began,
                }
                metrics["tokens_per_second"] = metrics["sampled_tokens"] / metrics["seconds"]
                folder.log(metrics)
                logged_steps += 1
                display.step(metrics)
                if (
                    eval_collector is not None
                    and every != 0
                    and (step == steps or (every and step % every == 0))
                ):
                    _evaluate(eval_collector, step, folder, display)

                empty_steps = 0 if len(batch) else empty_steps + 1
                if empty_steps == _MOST_EMPTY_STEPS or (step == steps and not trained_steps):
                    raise RuntimeError(
                        f"every episode was dropped for {empty_steps} steps in a row: in the last, "
                        f"{metrics['flat_share']:.0%} of groups were flat and "
                        f"{metrics['truncated_share']:.0%} of episodes truncated "
                        "(see advantage.drop_flat_groups and advantage.drop_truncated)"
                    )
        finally:
            if trained_steps:
                write = functools.partial(save_model, config, loss.model)
                display.say(f"The model is in {folder.save_model(write, collector.env.tokenizer)}")
            elif not logged_steps:
                folder.discard()
            collector.shutdown()
            if eval_collector is not None:
                eval_collector.shutdown()
    return folder.path


@advising(SAMPLING)
def _collect(
    collector: SyncLLMCollector, buffer: ReplayBuffer, config: Config, is_first: bool
) -> tuple[TensorDictBase, dict[str, float]]:
    """The batch to train on. While the buffer drops episodes, more are sampled, within a bound."""
    wanted = collector.env.batch_size[0]
    sampled: list[TensorDictBase] = []
    stored = rollouts = 0
    while stored < wanted and rollouts <= config.advantage.max_refills:
        rollout = collector.next()
        if rollout is None:
            raise RuntimeError("the collector has ended before train.steps: make it without total_batches")
        slots = buffer.extend(rollout).flatten().tolist()
        stored += len(episodes_of([buffer.storage.get(slot) for slot in slots]))
        sampled += rows_of(rollout)
        rollouts += 1
    metrics = rollout_metrics(sampled)
    if is_first and metrics["unscored_share"] == 1:
        raise RuntimeError(
            "no sample of the first batch was scored: the reward failed, or returned None, on each"
        )

    if not isinstance(buffer.sampler, SSRSampler):
        batch = buffer[:] if stored else stack_rows([])
        buffer.empty()
    else:
        buffer.sampler.policy_version = collector.policy_version
        batch = buffer.sample(wanted) if buffer.can_sample(wanted) else stack_rows([])
    metrics |= batch_metrics(rows_of(batch), collector.policy_version)
    return batch, metrics | {"refills": rollouts - 1, "skipped_prompts": len(collector.env.skipped_prompts)}


@advising(SAMPLING)
def _evaluate(collector: SyncLLMCollector, step: int, folder: RunFolder, display: Display) -> None:
    display.doing("evaluating")
    result = evaluate(collector)
    folder.log({"step": step, **result.metrics})
    metrics = result.metrics
    score = (
        f"accuracy {metrics['eval/accuracy']:.1%}"
        if "eval/accuracy" in metrics
        else f"reward {metrics['eval/reward']:.3f}"
    )
    display.say(
        f"{f'After step {step}' if step else 'Before training'}: {score} on {metrics['eval/prompts']} "
        f"held-out prompts, {metrics['eval/truncated_share']:.0%} of responses cut off"
    )
    if "eval/saw_answer" in metrics:
        display.say("  The condition for rethinking could see the answer, so this overstates the model.")
    for label, text in (("prompt:  ", result.prompt), ("response:", result.response)):
        display.say(f"  {label} {text[:_SHOWN_CHARACTERS]}{' [...]' * (len(text) > _SHOWN_CHARACTERS)}")
    display.doing("" if step else "sampling")
