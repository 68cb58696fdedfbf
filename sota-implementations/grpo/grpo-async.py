"""GRPO in which workers sample while the learner trains. Copy this file and change any part.

python grpo-async.py [RECIPE | FILE.yaml] [key=value ...]
torchrun --nproc-per-node 8 grpo-async.py ...
"""

import sys
from pathlib import Path

import torch
from torchrl.envs import TransformedEnv

from torchrl_llm import AsyncLLMCollector, GRPOLoss, LLMEnv, MCAdvantage, RayLLMCollector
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

    # Each worker gets a copy of the env, makes a policy of its own, and is sent the model's weights.
    # The options are max_staleness, num_workers, policy_factory and the like.
    kind = RayLLMCollector if config.ray.enabled else AsyncLLMCollector
    collector = kind(env, model=model, **parts.async_collector_options(config))

    # Rows get their advantage on the way into the buffer, once their group is complete.
    advantage = MCAdvantage(**parts.advantage_options(config))
    buffer = parts.make_buffer(config, advantage)  # a plain ReplayBuffer, or an SSRReplayBuffer

    # The same loop as in sync mode. While it trains on one batch, the workers sample the next.
    train(
        config,
        collector=collector,
        buffer=buffer,
        loss=loss,
        optimizer=optimizer,
        eval_collector=parts.make_eval_collector(config, collector, tokenizer, held_out),
    )


if __name__ == "__main__":
    mode = [] if any(argument.startswith("mode=") for argument in sys.argv) else ["mode=async"]
    try:
        config = load_config([*sys.argv[1:], *mode], default=Path(__file__).parent / "config" / "gsm8k.yaml")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    main(config)
