"""Synchronous GRPO, with its parts in the open. Copy this file and change any of them.

python grpo-sync.py [RECIPE | FILE.yaml] [key=value ...]
torchrun --nproc-per-node 8 grpo-sync.py ...
"""

import sys
from pathlib import Path

import torch
from torchrl.envs import TransformedEnv

from torchrl_llm import GRPOLoss, LLMEnv, MCAdvantage, SyncLLMCollector
from torchrl_llm.trainers import Config, follow, load_config, parts, train


def main(config: Config) -> None:
    prompts, held_out = parts.load_splits(config)
    parts.rehearse(config, prompts)  # finds mistakes before the weights load
    model, tokenizer = parts.load_model(config)  # under torchrun, sharded with FSDP2
    reference = parts.make_reference(config, model)  # None unless a KL term needs it
    loss = GRPOLoss(model, **parts.loss_options(config, reference))
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=config.train.lr, weight_decay=config.train.weight_decay, fused=True
    )
    if not parts.is_leader():
        return follow(loss, optimizer)

    # The env gives each prompt a group of episodes. Its transforms word the prompt and score the response.
    env = LLMEnv(prompts, tokenizer, **parts.env_options(config))
    transforms = parts.make_transforms(config, prompts, reference)  # templates, tools, Reward, rethinking
    env = TransformedEnv(env, transforms)

    policy = parts.make_policy(config, model, tokenizer)  # a TransformersPolicy or a VLLMPolicy
    collector = SyncLLMCollector(env, policy)

    # Rows get their advantage on the way into the buffer, once their group is complete.
    advantage = MCAdvantage(**parts.advantage_options(config))
    buffer = parts.make_buffer(config, advantage)  # a plain ReplayBuffer, or an SSRReplayBuffer

    # Each step: collect, write to the buffer, draw, loss.backward, optimizer.step, update the policy.
    train(
        config,
        collector=collector,
        buffer=buffer,
        loss=loss,
        optimizer=optimizer,
        eval_collector=parts.make_eval_collector(config, policy, tokenizer, held_out),
    )


if __name__ == "__main__":
    try:
        config = load_config(sys.argv[1:], default=Path(__file__).parent / "config" / "gsm8k.yaml")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    main(config)
