"""Synchronous GRPO, from the prompts to the last step. Copy this file and change any line.

python grpo-sync.py [RECIPE | FILE.yaml] [key=value ...]
TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540 torchrun --nproc-per-node 8 grpo-sync.py ...
"""

import sys
from pathlib import Path

import torch
from torchrl.envs import TransformedEnv

from torchrl_llm import LLMEnv, MCAdvantage, SyncLLMCollector
from torchrl_llm.trainers import (
    Callbacks,
    Checkpointer,
    Config,
    Learner,
    RunLogger,
    collect,
    follow,
    load_config,
    parts,
)


def main(config: Config) -> None:
    prompts, held_out = parts.load_splits(config)
    parts.rehearse(config, prompts)  # finds mistakes before the weights load
    model, tokenizer = parts.load_model(config)  # under torchrun, sharded with FSDP2
    reference = parts.make_reference(config, model)  # None unless a KL term needs it
    loss = parts.make_loss(config, model, reference)  # a GRPOLoss, with parts.loss_options
    optimizer = torch.optim.AdamW(
        loss.parameters(), lr=config.train.lr, weight_decay=config.train.weight_decay, fused=True
    )
    if not parts.is_leader():
        return follow(loss, optimizer)  # Only rank 0 runs the loop. The others train their shards for it.

    # The env gives each prompt a group of episodes. Its transforms word the prompt and score the response.
    env = LLMEnv(prompts, tokenizer, **parts.env_options(config))
    transforms = parts.make_transforms(config, prompts, reference)  # templates, tools, Reward, rethinking
    env = TransformedEnv(env, transforms)

    # A TransformersPolicy, or a VLLMPolicy with room for the longest of the prompts.
    policy = parts.make_policy(config, model, tokenizer, prompts=prompts + held_out)
    collector = SyncLLMCollector(env, policy, lockstep=config.rollout.lockstep)
    eval_collector = parts.make_eval_collector(config, policy, tokenizer, held_out)

    # Rows get their advantage on the way into the buffer, once their group is complete.
    advantage = MCAdvantage(**parts.advantage_options(config))
    buffer = parts.make_buffer(config, advantage)  # a plain ReplayBuffer, or an SSRReplayBuffer
    callbacks = Callbacks(config)

    # Entering these blocks resumes the run, with run.resume=true. Leaving them, also by an error or Ctrl-C,
    # saves a checkpoint of the last whole step, the model and the report.
    with (
        collector,
        Learner(config, loss, optimizer) as learner,
        RunLogger(config, model, tokenizer) as logger,
        Checkpointer(learner, logger, collector, buffer, eval_collector, callbacks) as checkpointer,
    ):
        checkpointer.evaluate_if_due()
        for step in checkpointer.steps():
            # 1. Sample a batch of groups, write it to the buffer, and draw the rows to train on.
            rollout = collect(config, collector, buffer, step)
            logger.log_rollout(step, rollout)
            callbacks.after_rollout(step, rollout)

            # 2. Train: loss.backward, clipping and optimizer.step, on all ranks.
            logger.log(learner.update(rollout.batch, step, collector.policy_version))
            callbacks.after_step(step, logger.metrics)

            # 3. Give the policy the new weights. The step is then logged, and saved if that is due.
            with checkpointer.end_step():
                if len(rollout.batch):  # It is empty if the buffer dropped every group.
                    collector.update_policy_weights_(learner.weights)
            checkpointer.evaluate_if_due()


if __name__ == "__main__":
    try:
        config = load_config(sys.argv[1:], default=Path(__file__).parent / "config" / "gsm8k.yaml")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    main(config)
