"""Episodes that move on by themselves. Their order is forced with events, and nothing is timed."""

import copy
import math
import signal
import sqlite3
import threading
import time

import pytest
import torch
from helpers import assert_sampler_is_exact, tiny_model
from multi_turn import GoOnAfterOddTokens, first_token, make_env
from runs import wait_until
from scripted import call
from tensordict import is_leaf_nontensor
from torchrl.envs import Compose, RewardSum, StepCounter, Transform, TransformedEnv

from torchrl_llm import (
    AddThinkingPrompt,
    AsyncLLMCollector,
    Interaction,
    KLReward,
    LLMEnv,
    Reward,
    ShuffledOrder,
    SyncLLMCollector,
    Tools,
    TransformersPolicy,
    calculator,
)
from torchrl_llm.data.rows import read

PATIENCE = 60


def env_with(tokenizer, *transforms, kind=LLMEnv, **options):
    options = {"group_size": 3, "prompts_per_batch": 2, "seed": 0, **options}
    prompts = [{"prompt": f"q{index}", "answer": str(index)} for index in range(5)]
    return TransformedEnv(kind(prompts, tokenizer, **options), Compose(*transforms))


def sampler(model, tokenizer, **options):
    return TransformersPolicy(model, tokenizer, **{"max_new_tokens": 3, "seed": 0, **options})


def responses(batch):
    return [row["tokens", "response"].tolist() for row in batch]


def as_plain(batch):
    def plain(value):
        return (value.shape, value.tolist()) if isinstance(value, torch.Tensor) else value

    keys = [row.keys(True, True, is_leaf=is_leaf_nontensor) for row in batch]
    return [{key: plain(read(row, key)) for key in own} for row, own in zip(batch, keys, strict=True)]


def scripted(tokenizer):
    """Calls the calculator for a number of turns that depends on the episode."""

    def policy(batch):
        for row in batch:
            number, turn = int(row["episode_id"]) % 5, int(row["turn"])
            text = call("calculator", f'{{"expression": "1/{turn}"}}') if turn < number % 3 else str(number)
            row["tokens", "prompt"] = torch.tensor(row["context"])
            row["tokens", "response"] = torch.tensor(tokenizer.encode(text))
            row["text", "response"] = text
        return batch

    return policy


class Talk:
    """Its connection can be used only in the thread that made it."""

    def __init__(self):
        self.connection, self.turns = sqlite3.connect(":memory:"), 0

    def reset(self, prompt):
        return f"Say {prompt['answer']}."

    def step(self, response):
        self.turns += self.connection.execute("select 1").fetchone()[0]
        return (None if response.isdigit() else "Go on."), self.turns

    def verdict(self):
        return self.turns > 1

    def close(self):
        self.connection.close()


def rank(completions, completion_ids, log_extra, **others):
    log_extra("text", list(map(str, completions)))
    groups = [list(map(len, completion_ids[start : start + 3])) for start in range(0, len(completions), 3)]
    return [length / sum(group) for group in groups for length in group]


def right(response, answer):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # Only a main thread can do this.
    return response < answer


class Stamped(LLMEnv):
    independent_episodes = True

    def _step(self, tensordict):
        results = super()._step(tensordict)
        for result in results:
            result["reward"] = result["turn"].float()  # TorchRL gives it its shape.
        return results


def rethinking():
    return AddThinkingPrompt(lambda row: row["episode_id"] % 2, max_rounds=2, mark_likelihood=True)


CHAINS = {
    "one turn": lambda: [Reward([right, rank])],
    "tools": lambda: [Tools(calculator), Reward(right, correct=right), RewardSum(["reward"], ["sum"])],
    "group reward": lambda: [Tools(calculator), Reward([rank, right]), StepCounter(3)],
    "processes": lambda: [Tools(calculator), Reward(lambda tokens: len(tokens), timeout=PATIENCE)],
    "interaction": lambda: [Interaction(Talk), Reward(rank)],
    "rethinking": lambda: [Reward(right, correct=right), rethinking()],
    "rethinking before a group reward": lambda: [rethinking(), Reward(rank, correct=right)],
    "subclass": lambda: [GoOnAfterOddTokens(), StepCounter(3)],
}


@pytest.mark.filterwarnings("error:.*(unscored|close|part of a group)")
@pytest.mark.parametrize("name", CHAINS)
def test_rows_counters_and_what_the_order_hears_are_as_in_lockstep(tokenizer, name):
    def collect(lockstep):
        class Listening(ShuffledOrder):
            def observe(self, result):
                heard.append(
                    (result.prompt_id, result.returns, result.correct, list(map(len, result.episodes)))
                )

            def state_dict(self):
                return super().state_dict()

        heard, chain = [], CHAINS[name]()
        env = env_with(tokenizer, *chain, order=Listening(), kind=Stamped if name == "subclass" else LLMEnv)
        with SyncLLMCollector(env, scripted(tokenizer), lockstep=lockstep) as collector:
            rows = [as_plain(collector.next()) for _ in range(2)]
            return rows, heard, getattr(chain[0], "counts", None), collector.state_dict()

    free, expected = collect(False), collect(True)
    assert len(expected[1]) == 4 and (name == "one turn" or len(expected[0][0]) > 6)
    assert free == expected


def racing(has_ended, end, wait):
    """The first episode to be stepped waits until another of its group has played all its turns."""

    class Race:
        started = 0

        def reset(self, prompt):
            self.place, self.turns, Race.started = Race.started, 0, Race.started + 1

        def step(self, response):
            self.turns += 1
            if self.place == 0:
                wait(has_ended)
            if self.turns == 3:
                end()
            return ("More." if self.turns < 3 else None), 1.0

    return Interaction(Race, timeout=PATIENCE)


def test_an_episode_ends_while_another_waits_and_the_model_runs_in_the_calling_thread(model, tokenizer):
    ended, threads = threading.Event(), set()
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: threads.add(threading.current_thread()))
    env = env_with(tokenizer, racing(ended.is_set, ended.set, wait_until), prompts_per_batch=1)
    batch = SyncLLMCollector(env, sampler(model, tokenizer), lockstep=False).next()
    assert batch["next", "reward"].flatten().tolist() == [1] * 9
    assert threads == {threading.current_thread()}
    assert_sampler_is_exact(model, batch)


def test_in_a_worker_too_an_episode_ends_while_another_of_its_group_waits(model, tokenizer, tmp_path):
    def wait(condition):
        while not condition():
            time.sleep(0.01)

    ended = tmp_path / "ended"
    env = env_with(tokenizer, racing(ended.exists, ended.touch, wait), prompts_per_batch=1)
    with AsyncLLMCollector(env, sampler(model, tokenizer), total_batches=1) as collector:
        batch = collector.next()
    assert batch["next", "reward"].flatten().tolist() == [1] * 9
    assert batch["turn"].tolist() == [0, 1, 2] * 3
    assert_sampler_is_exact(model, batch)


def test_a_short_response_is_stepped_while_a_long_one_is_sampled(model, tokenizer):
    class Note(Transform):
        independent_episodes = True

        def _step(self, tensordict, next_tensordict):
            seen.append(session.call(lambda: session._driver.is_busy))
            return next_tensordict

    def await_a_step(*_):
        if session.usage.rows:  # A response has ended, so the model waits for its step to ask.
            wait_until(lambda: seen or session._driver._queue, PATIENCE)

    seen, policy = [], sampler(model, tokenizer, max_new_tokens=60, stop=list("abcdefgh"))
    with policy.session() as session:
        model.get_input_embeddings().register_forward_pre_hook(await_a_step)
        batch = SyncLLMCollector(env_with(tokenizer, Note()), policy, lockstep=False).next()
    lengths = list(map(len, responses(batch)))
    assert max(lengths) > min(lengths) + 2 and seen[0]


def test_seeds_are_locksteps_in_first_turns_and_never_depend_on_arrival(model, tokenizer):
    class InTurn(Transform):
        """Lets the episodes leave their first step in this order only."""

        independent_episodes = True

        def __init__(self, order):
            super().__init__()
            self.order = list(order)

        def _step(self, tensordict, next_tensordict):
            (row,) = tensordict
            if not row["turn"]:
                wait_until(lambda: self.order[0] == row["episode_id"], PATIENCE)
                self.order.pop(0)
            return next_tensordict

    def collect(*last, **options):
        env = make_env(tokenizer, turns=4)
        for transform in last:
            env.append_transform(transform)
        return SyncLLMCollector(env, sampler(model, tokenizer), **options).next()

    def first_turns(batch):
        return [row for row in batch if not row["turn"]]

    lockstep = first_turns(collect())
    ids = [int(row["episode_id"]) for row in lockstep]
    forwards, backwards = (collect(InTurn(order), lockstep=False) for order in (ids, ids[::-1]))
    assert responses(forwards) == responses(backwards) and forwards["turn"].max() > 1
    assert responses(first_turns(forwards)) == responses(lockstep)


def test_lockstep_samples_what_calls_of_the_policy_would(model, tokenizer):
    class Counting(TransformersPolicy):
        def forward(self, batch):
            calls.append(len(batch))
            return super().forward(batch)

    calls = []
    plain, called, free = (
        SyncLLMCollector(
            make_env(tokenizer, 3), kind(model, tokenizer, max_new_tokens=3, seed=0), lockstep=how
        )
        for kind, how in [(TransformersPolicy, True), (Counting, True), (Counting, False)]
    )
    assert as_plain(plain.next()) == as_plain(batch := called.next())
    assert plain._usage.prefilled == called._usage.prefilled > 0
    assert len(free.next()) + len(batch) == sum(calls)


def test_free_episodes_resume(model, tokenizer):
    first, second = (
        SyncLLMCollector(make_env(tokenizer, 3, seed), sampler(model, tokenizer, seed=seed), lockstep=False)
        for seed in (0, None)
    )
    first.next()
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    one, other = first.next(), second.next()
    assert responses(one) == responses(other) and torch.equal(one["episode_id"], other["episode_id"])


def test_a_reference_that_is_the_samplers_model_runs_between_its_steps(model, tokenizer):
    threads = set()
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: threads.add(threading.current_thread()))
    env = make_env(tokenizer, turns=3).append_transform(KLReward(model, coeff=1))
    batch = SyncLLMCollector(env, sampler(model, tokenizer), lockstep=False).next()
    assert threads == {threading.current_thread()}
    assert batch["next", "reward_parts", "kl"].abs().max() < 1e-4

    env = make_env(tokenizer, turns=3).append_transform(KLReward(tiny_model(seed=1), coeff=1))
    batch = SyncLLMCollector(env, sampler(model, tokenizer), lockstep=False).next()
    assert batch["next", "reward_parts", "kl"].abs().min() > 1e-3


def test_a_reward_that_holds_up_the_sampler_is_pointed_out(model, tokenizer, monkeypatch):
    monkeypatch.setattr("torchrl_llm.rewards.runner._NOTICEABLE_SECONDS", -1)
    with pytest.warns(UserWarning, match="give its Reward a timeout"):
        SyncLLMCollector(make_env(tokenizer), sampler(model, tokenizer), lockstep=False).next()


def test_a_group_whose_last_episode_a_hook_ends_gets_its_reward(model, tokenizer):
    class EndsAll(Transform):
        def _step(self, tensordict, next_tensordict):
            next_tensordict[0]["done"] = torch.tensor([False])
            return next_tensordict

        def _post_step_mdp_hooks(self, stepped, following):
            for one in stepped.unbind(0):
                one["next", "done"] = torch.tensor([True])
            return stepped, following

    env = LLMEnv(["a"], tokenizer, group_size=3)
    env = TransformedEnv(env, Compose(EndsAll(), Reward(lambda completions: [1.0] * len(completions))))
    batch = SyncLLMCollector(env, sampler(model, tokenizer)).next()
    assert batch["next", "reward"].flatten().tolist()[1:] == [1, 1]


class Centred(Transform):
    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set("reward", next_tensordict["reward"] - next_tensordict["reward"].mean())


def test_a_part_that_may_need_the_whole_batch_is_refused_by_name(model, tokenizer):
    class Counting(LLMEnv):
        def _step(self, tensordict):
            return super()._step(tensordict)

    class AtResetOnly(Transform):
        def _reset(self, tensordict, tensordict_reset):
            return tensordict_reset

    policy = sampler(model, tokenizer)
    for name, env in [
        ("Centred", env_with(tokenizer, Centred())),
        ("Counting", env_with(tokenizer, kind=Counting)),
    ]:
        with pytest.raises(ValueError, match=f"{name} may count on.*independent_episodes = True"):
            SyncLLMCollector(env, policy, lockstep=False)
    assert len(SyncLLMCollector(env_with(tokenizer, AtResetOnly()), policy, lockstep=False).next()) == 6
    with pytest.raises(TypeError, match="lockstep must be True or False"):
        SyncLLMCollector(env, policy, lockstep="false")


def test_a_worker_steps_such_a_part_with_whole_groups_and_says_so(model, tokenizer):
    env = env_with(tokenizer, Tools(calculator), Reward(first_token), Centred(), prompts_per_batch=1)
    with (
        AsyncLLMCollector(env, sampler(model, tokenizer), total_batches=1) as collector,
        pytest.warns(UserWarning, match="wait for each other at every turn, as Centred"),
    ):
        batch = collector.next()
    scores = torch.tensor([first_token(tokens) for tokens in responses(batch)])
    torch.testing.assert_close(batch["next", "reward"].flatten(), scores - scores.mean())


@pytest.fixture
def no_threads_left():
    before = set(threading.enumerate())
    yield
    wait_until(lambda: set(threading.enumerate()) <= before, PATIENCE)


def spin(*_):
    while True:
        time.sleep(0.001)


@pytest.mark.usefixtures("no_threads_left")
@pytest.mark.parametrize("where", ["transform", "model", "turns"])
def test_a_failure_is_raised_and_the_next_batch_is_whole(model, tokenizer, where):
    def fail(*_):
        if failing:
            raise KeyError("the cause")

    class Failing(GoOnAfterOddTokens):
        def _step(self, tensordict, next_tensordict):
            if tensordict[0]["turn"] and where == "transform":
                fail()
            return super()._step(tensordict, next_tensordict)

    failing, env = False, env_with(tokenizer, Failing(), StepCounter(3))
    collector = SyncLLMCollector(env, sampler(model, tokenizer), lockstep=False)
    collector.next()
    if where == "model":
        model.get_input_embeddings().register_forward_pre_hook(fail)
    failing, collector.fail_after_turns = True, 1 if where == "turns" else 9
    with pytest.raises(
        (KeyError, RuntimeError), match="fail_after_turns=1" if where == "turns" else "the cause"
    ):
        collector.next()
    failing, collector.fail_after_turns = False, 9
    assert collector.next()["next", "done"].sum() == 6


@pytest.mark.usefixtures("no_threads_left")
@pytest.mark.parametrize("where", ["transform", "interaction", "tool"])
def test_ctrl_c_ends_steps_that_never_would(model, tokenizer, where):
    def interrupt(*_):
        if barrier.wait(PATIENCE) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        spin()

    class Stuck(Transform):
        independent_episodes, _step = True, interrupt

    class Game:
        reset, step = lambda *_: None, interrupt

    def parser(response):
        return [{"name": "stuck", "arguments": {}}]

    def answer(batch):
        return batch.set(("tokens", "response"), torch.full((len(batch), 1), 5))

    barrier, tools = threading.Barrier(6), Tools({"stuck": interrupt}, parser=parser, timeout=9999)
    env = env_with(
        tokenizer,
        {"transform": Stuck(), "interaction": Interaction(Game, timeout=None), "tool": tools}[where],
    )
    with pytest.raises(KeyboardInterrupt):
        SyncLLMCollector(env, answer if where == "tool" else sampler(model, tokenizer), lockstep=False).next()


@pytest.mark.usefixtures("no_threads_left")
def test_a_late_interaction_costs_its_episode_and_is_ended_and_closed(model, tokenizer):
    class Game:
        def reset(self, prompt):
            self.is_stuck = prompt["answer"] == "0"

        def step(self, response):
            return spin() if self.is_stuck else (None, 1.0)

        def close(self):
            closed.append(self)

    closed, env = [], env_with(tokenizer, Interaction(Game, timeout=1), group_size=1, shuffle=False)
    with pytest.warns(UserWarning, match="timeout of 1 s"):
        late, other = SyncLLMCollector(env, sampler(model, tokenizer), lockstep=False).next()[
            "next", "reward"
        ]
    assert math.isnan(late) and other == 1 and len(closed) == 2
