"""A small env whose episodes go on for different numbers of turns."""

import torch
from torchrl.envs import Compose, StepCounter, Transform, TransformedEnv

from torchrl_llm import LLMEnv, PromptTemplate, Reward

ADDED = (70, 71)


class GoOnAfterOddTokens(Transform):
    independent_episodes = True

    def _step(self, tensordict, next_tensordict):
        for result in next_tensordict:
            if result["context"][-1] % 2:
                result.set_non_tensor("context", result["context"] + ADDED)
                result.update({key: torch.tensor([False]) for key in ("done", "terminated", "truncated")})
        return next_tensordict


def first_token(tokens):
    return tokens[0] / 260


def make_env(tokenizer, turns=1, seed=0, **sizes):
    sizes = {"group_size": 3, "prompts_per_batch": 2, **sizes}
    env = LLMEnv([f"q{index}" for index in range(7)], tokenizer, seed=seed, **sizes)
    going_on = [GoOnAfterOddTokens()] if turns > 1 else []
    return TransformedEnv(
        env, Compose(PromptTemplate(system="S"), *going_on, StepCounter(turns), Reward(first_token))
    )
