"""What a step logs of the sampler's work, against a count of the tokens that enter the model."""

import functools

import pytest
import torch
from helpers import row, stack
from multi_turn import make_env
from torchrl.envs import Compose, StepCounter, Transform, TransformedEnv

from torchrl_llm import AsyncLLMCollector, LLMEnv, MCAdvantage, Reward, SyncLLMCollector, TransformersPolicy
from torchrl_llm.trainers import collect, load_config, parts
from torchrl_llm.trainers.metrics import unsampled_tokens

NAMES = {"prefill_ratio", "occupancy", "decode_rows"}


def step(collector):
    config = load_config(["train.steps=1"])
    with collector:
        return collect(config, collector, parts.make_buffer(config, MCAdvantage(collector.env.group_size)), 1)


def prefixes(rows):
    """Those that the policy was given, and those that it sampled, by brute force."""
    every, sampled = set(), set()
    for one in rows:
        prompt, response = (one["tokens", key].tolist() for key in ("prompt", "response"))
        own = [tuple((prompt + response)[: end + 1]) for end in range(len(prompt + response))]
        every.update(own)
        sampled.update(own[len(prompt) :])
    return every - sampled, sampled


def test_unsampled_tokens_are_counted_once_also_where_an_answer_was_cut():
    turns = [([3, 4], [5, 6], False), ([3, 4, 5, 7, 8], [9], True), ([3, 4], [6], True), ([3, 9], [5], True)]
    rows = [row(prompt, response, done=done) for prompt, response, done in turns]
    assert unsampled_tokens(rows) == len(prefixes(rows)[0]) == 5


@pytest.mark.parametrize(
    ("mode", "turns"), [("lockstep", 1), ("lockstep", 20), ("free", 20), ("async", 1), ("async", 20)]
)
def test_a_token_that_the_policy_was_given_is_prefilled_once(model, tokenizer, tmp_path, mode, turns):
    class GoOn(Transform):
        independent_episodes = True

        def _step(self, tensordict, next_tensordict):
            for result in next_tensordict:
                result.set_non_tensor("context", (*result["context"], 70, 71, 72))
                result.update({key: torch.tensor([False]) for key in ("done", "terminated", "truncated")})
            return next_tensordict

    def count(module, inputs):
        with (tmp_path / "count").open("a") as file:
            print(inputs[0].numel(), file=file)

    def make_policy():
        policy = TransformersPolicy(model, tokenizer, max_new_tokens=2, ignore_eos=True, seed=0)
        policy.variant(temperature=0)(stack([row([3])]))  # The probe of the model is not counted.
        model.get_input_embeddings().register_forward_pre_hook(count)
        return policy

    async def nothing():
        return 0

    base = LLMEnv(["The first question", "The second"], tokenizer, group_size=2, prompts_per_batch=2, seed=0)
    env = TransformedEnv(base, Compose(GoOn(), StepCounter(turns), Reward(nothing)))
    if mode == "async":
        rollout = step(AsyncLLMCollector(env, policy_factory=make_policy, model=model, max_staleness=0))
    else:
        rollout = step(SyncLLMCollector(env, make_policy(), lockstep=mode == "lockstep"))
    rows, (given, _) = rollout.sampled, prefixes(rollout.sampled)
    assert len(rows) == 4 * turns
    # Every sampled token enters the model once, but for the last of each episode.
    entered = sum(map(int, (tmp_path / "count").read_text().split())) - (2 * len(rows) - 4)
    assert rollout.metrics["prefill_ratio"] == pytest.approx(entered / len(given))
    assert rollout.metrics["prefill_ratio"] <= 1.1


@pytest.mark.parametrize(("limit", "rows", "occupancy"), [(8, 6, 0.75), (3, 3, 1)])
def test_occupancy_is_the_share_of_the_batch_in_use(model, tokenizer, limit, rows, occupancy):
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=9, ignore_eos=True, micro_batch_size=limit)
    metrics = step(SyncLLMCollector(make_env(tokenizer), policy)).metrics
    assert (metrics["decode_rows"], metrics["occupancy"]) == pytest.approx((rows, occupancy))


def test_what_is_not_known_is_left_out(model, tokenizer):
    hidden = functools.partial(TransformersPolicy(model, tokenizer, max_new_tokens=2))
    assert not NAMES & set(step(SyncLLMCollector(make_env(tokenizer), hidden)).metrics)
