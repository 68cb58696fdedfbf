import itertools

import pytest
import torch
from helpers import TokenCounter, plain_log_probs, relative_error, stack, take_gradient, tiny_tokenizer
from helpers import row as make_row
from scripted import CUT_OFF, TOOL_TEMPLATE, added_text, call, play, rewards, scripted_policy
from torchrl.collectors import Collector
from torchrl.envs import Compose, StepCounter, TransformedEnv, check_env_specs

from torchrl_llm import (
    AddThinkingPrompt,
    GRPOLoss,
    KLReward,
    LLMEnv,
    Reward,
    SyncLLMCollector,
    ThinkingTemplate,
    Tools,
    TransformersPolicy,
    calculator,
    get_task,
)

WRONG, RIGHT = "<think>he r</think><answer>3</answer>", "</think><answer>7</answer>"


def scoring():
    task = get_task("gsm8k")
    return Reward(task.rewards, weights=task.weights, correct=task.correct)


def always(row):
    return True


def wrong(row):
    return not row["next", "correct"]


def continued_text(tokenizer, episode):
    return tokenizer.decode(episode[1]["context"][len(episode[0]["context"]) :])


@pytest.mark.parametrize(
    ("response", "kept"),
    [
        (WRONG, "<think>he r"),
        ("a \xe9\n<answer>3</answer>", "a \xe9"),
        ("One. So it is \\boxed{3}.", "One."),
        ("r\n#### 3", "r"),
        ("no mark", "no mark"),
        ("#### 3", ""),
        ("#### 1. Plan\nr\n#### 3", "#### 1. Plan\nr"),
        ("2 + 1 is \\boxed{3}", "2 + 1 is"),
    ],
)
def test_the_turn_goes_on_from_the_sampled_ids_with_its_answer_cut_off(tokenizer, response, kept):
    (episode,) = play(tokenizer, [AddThinkingPrompt(always, "Wait.")], [response, "x"])
    assert continued_text(tokenizer, episode) == f"{kept}\nWait."
    count = len(kept.encode())
    assert (
        list(episode[1]["context"][len(episode[0]["context"]) :][:count])
        == episode[0]["tokens", "response"][:count].tolist()
    )
    assert [message["content"] for message in episode[1]["next", "messages"]] == ["Q", f"{kept}\nWait.x"]
    assert episode[1]["tokens", "response"].tolist() == [*tokenizer.encode("x"), 2]


def test_a_cut_inside_a_token_falls_back_to_its_start(smollm_tokenizer):
    env = TransformedEnv(LLMEnv(["Q"], smollm_tokenizer), AddThinkingPrompt(always, "Wait."))
    ids = smollm_tokenizer.encode("So it is 3></think> 3")
    assert smollm_tokenizer.decode(ids[5]) == "></"
    batch = env.reset()
    batch[0]["tokens", "response"] = torch.tensor(ids)
    added = env.step(batch)[0]["next", "context"][len(batch[0]["context"]) :]
    assert list(added) == ids[:5] + smollm_tokenizer.encode("\nWait.")


def test_the_answer_can_be_kept_or_a_user_can_ask(tokenizer):
    (kept,) = play(tokenizer, [AddThinkingPrompt(always, " Wait.", edit_last_turn=False)], [WRONG, "x"])
    assert continued_text(tokenizer, kept) == f"{WRONG} Wait."
    for first, ending in [(WRONG, ""), (WRONG + CUT_OFF, "<|im_end|>")]:
        (asked,) = play(tokenizer, [AddThinkingPrompt(always, "Sure?", role="user")], [first, "x"])
        assert (
            added_text(tokenizer, *asked)
            == f"{ending}\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n"
        )


@pytest.mark.parametrize("options", [{}, {"zero_reward": False}, {"edit_last_turn": False}, {"role": "user"}])
def test_the_final_answer_alone_decides_the_return(tokenizer, options):
    right = "<think>r" + RIGHT
    transforms = [ThinkingTemplate(), scoring(), AddThinkingPrompt(wrong, max_rounds=2, **options)]
    episodes = play(tokenizer, transforms, [right], [WRONG, right], [WRONG, WRONG, right], [WRONG] * 3)
    assert [len(episode) for episode in episodes] == [1, 2, 3, 3]
    assert [sum(rewards(episode)) for episode in episodes] == pytest.approx([1.1, 1.1, 1.1, 0])
    assert rewards(episodes[1])[0] == 0


@pytest.mark.parametrize("zero_reward", [True, False])
def test_a_turn_that_is_rethought_keeps_its_other_rewards_only_if_asked(tokenizer, zero_reward):
    task = get_task("gsm8k")
    reward = Reward({**task.rewards, "effort": lambda: 0.25}, correct=task.correct)
    transforms = [ThinkingTemplate(), reward, AddThinkingPrompt(wrong, zero_reward=zero_reward)]
    (episode,) = play(tokenizer, transforms, [WRONG, WRONG])
    assert rewards(episode) == ([0, 0.25] if zero_reward else [0.25, 0])


def test_a_right_answer_that_is_given_up_pays_nothing(tokenizer):
    (episode,) = play(tokenizer, [scoring(), AddThinkingPrompt(always, zero_reward=False)], ["7", "3"])
    assert rewards(episode) == [1, -1]


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_step_counter_ends_the_episode_and_the_last_answer_still_counts(tokenizer, place):
    transforms = [scoring(), AddThinkingPrompt(always, max_rounds=99)]
    transforms.insert(place, StepCounter(3))
    (episode,) = play(tokenizer, transforms, ["7"] * 9)
    assert rewards(episode) == [0, 0, 1]


def test_nothing_is_added_past_the_contexts_limit(tokenizer):
    episodes = play(
        tokenizer,
        [scoring(), AddThinkingPrompt(always, "W")],
        ["7", "7"],
        ["x" * 40 + " 7"],
        max_context_tokens=50,
    )
    assert [rewards(episode) for episode in episodes] == [[0, 1], [1]]


def test_without_undo_done_the_episode_ends_with_its_reward(tokenizer):
    ((row,),) = play(tokenizer, [scoring(), AddThinkingPrompt(always, "W", undo_done=False)], ["7"])
    assert (row["next", "messages"][-1]["content"], rewards([row])) == ("7\nW", [1])


def test_a_share_of_episodes_gets_one_of_three_prompts_and_the_seed_repeats_it(tokenizer):
    def added(**options):
        transform = AddThinkingPrompt(always, random_prompt=True, probability=0.25, **options)
        return [
            one[-1]["messages"][-1]["content"]
            for one in play(tokenizer, [transform], *[["", ""]] * 200)
            if one[1:]
        ]

    own = added()
    assert 35 < len(own) < 65
    assert len(set(own)) == 3
    assert own == added()
    assert not set(own) & set(added(egocentric=False))


@pytest.mark.parametrize(
    "cond", [wrong, lambda row: row["answer"], lambda row: row["next", "reward"], lambda row: row["info"]]
)
def test_a_blind_condition_cannot_reach_the_answer(tokenizer, cond):
    with pytest.raises(KeyError, match="sees no answer"):
        play(tokenizer, [scoring(), AddThinkingPrompt(cond, blind=True)], ["3", "7"])


def test_only_the_likelihood_term_trains_added_text_and_only_where_the_episode_ends_right(model, tokenizer):
    def transforms(**options):
        return [scoring(), AddThinkingPrompt(wrong, "Wait.", **options)]

    scripts = [WRONG, RIGHT], [WRONG, "3"], ["7"]
    assert not any("masks" in row for episode in play(tokenizer, transforms(), *scripts) for row in episode)
    episodes = play(tokenizer, transforms(mark_likelihood=True), *scripts, model=model)
    rows = [row.set("advantage", torch.zeros(1, 1)) for episode in episodes for row in episode]
    assert [bool(row["masks", "likelihood"].any()) for row in rows] == [False, True, False, False, False]

    GRPOLoss(model, likelihood_coeff=0.5).backward(stack(rows))
    gradient = take_gradient(model)
    opening, whole = rows[0]["context"], rows[1]["next", "context"]
    assert tokenizer.decode(whole[len(opening) :]) == f"<think>he r\nWait.{RIGHT}<|im_end|>"
    (-0.5 * plain_log_probs(model, make_row(opening, whole[len(opening) :])).mean()).backward()
    assert relative_error(gradient, take_gradient(model)) < 1e-5


def test_an_episode_with_a_tool_call_and_a_rethink_is_exact_and_scored_once(model):
    tokenizer = tiny_tokenizer(TOOL_TEMPLATE)
    model.generation_config.eos_token_id = list(range(2, 260, 9))
    sampler = TransformersPolicy(model, tokenizer, max_new_tokens=99, temperature=0.8, seed=0)
    env = LLMEnv([{"prompt": "Q", "answer": "7"}], tokenizer, group_size=2, seed=0)
    # A random model writes no calls, so the parser reads one into each episode's first response.
    calls = iter([[{"name": "calculator", "arguments": {"expression": "3+4"}}]] * 2)
    tools = Tools(calculator, parser=lambda response: next(calls, []))
    batch = SyncLLMCollector(
        TransformedEnv(env, Compose(tools, scoring(), AddThinkingPrompt(always))), sampler
    ).next()
    assert batch["turn"].tolist() == [0, 1, 2] * 2
    assert "<|im_start|>tool\n7<|im_end|>" in added_text(tokenizer, batch[0], batch[1])
    assert tokenizer.decode(batch[2]["context"]).endswith("\nWait, let me check that against the question.")

    batch["advantage"] = torch.tensor([1.0] * 3 + [-1.0] * 3).view(6, 1, 1)
    counter = TokenCounter(model)
    output = GRPOLoss(model).backward(batch)
    fed = [row["context"] + tuple(row["tokens", "response"][:-1].tolist()) for row in batch]
    assert counter.passes == [len({ids[: end + 1] for ids in fed for end in range(len(ids))})]
    assert output["log_prob_gap"] < 1e-4
    lengths = torch.tensor([len(row["tokens", "response"]) for row in batch]).view(2, 3).sum(1)
    assert output["scored_tokens"] == lengths.sum()
    gradient = take_gradient(model)
    for row, length in zip(batch, lengths.repeat_interleave(3), strict=True):
        (-row["advantage"].item() * plain_log_probs(model, row).sum() / (2 * length)).backward()
    assert relative_error(gradient, take_gradient(model)) < 1e-4


def test_it_composes_with_the_stock_collector(tokenizer):
    def make_env():
        env = LLMEnv([{"prompt": "Q", "answer": "7"}] * 2, tokenizer, prompts_per_batch=2, shuffle=False)
        rethinking = AddThinkingPrompt(wrong, mark_likelihood=True)
        return TransformedEnv(
            env,
            Compose(ThinkingTemplate(prefill=True), Tools(calculator), scoring(), rethinking, StepCounter(5)),
        )

    check_env_specs(make_env())
    policy = scripted_policy(
        tokenizer, [["</think>" + call("calculator", '{"expression": "1"}'), WRONG, RIGHT], [RIGHT]]
    )
    collector = Collector(
        make_env(), policy, frames_per_batch=12, total_frames=12, use_buffers=False, trust_policy=True
    )
    rows = list(itertools.chain(*collector.next()))
    ended = [row for row in rows if row["next", "done"]]
    assert {
        (int(row["prompt_id"]), int(row["turn"]), bool(row["masks", "likelihood"].any())) for row in ended
    } == {
        (0, 2, True),
        (1, 0, False),
    }
    assert {rewards([row])[0] for row in ended} == {1.1}


@pytest.mark.parametrize(
    "options",
    [
        {"role": "system"},
        {"role": "user", "edit_last_turn": True},
        {"probability": 2},
        {"prompt": "a", "random_prompt": True},
        {"prompt": ""},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        AddThinkingPrompt(always, **options)


def test_an_async_condition_is_not_taken_for_true():
    async def never(row):
        return False

    with pytest.raises(TypeError, match="cond must be a sync function"):
        AddThinkingPrompt(never)


def test_an_order_that_would_lose_the_kl_reward_is_refused(model, tokenizer):
    with pytest.raises(ValueError, match="put KLReward after AddThinkingPrompt"):
        play(tokenizer, [KLReward(model, coeff=1), AddThinkingPrompt(always)], ["a", "b"])


def test_reasoning_that_a_rethink_reopened_must_close_before_it_counts(tokenizer):
    episodes = play(
        tokenizer,
        [scoring(), AddThinkingPrompt(wrong)],
        [WRONG, "maybe 7"],
        ["3", "a" + RIGHT],
        ["a" + RIGHT],
    )
    assert [sum(rewards(episode)) for episode in episodes] == [0, 1, 1]


def test_a_length_penalty_counts_the_wrong_try_too(tokenizer):
    reward = Reward(get_task("gsm8k").correct, correct=get_task("gsm8k").correct, length_penalty=(20, 60))
    at_once, second_try = play(
        tokenizer, [reward, AddThinkingPrompt(wrong)], ["x" * 38 + "7"], ["x" * 38 + "3", "7"]
    )
    assert (rewards(at_once), rewards(second_try)) == ([0.5], [0, 0.45])


def test_a_condition_written_for_torchrl_finds_the_outcome_at_the_top(tokenizer):
    transform = AddThinkingPrompt(lambda td: td["reward"] < 0.5 and td["done"])
    assert [len(one) for one in play(tokenizer, [scoring(), transform], ["3", "7"], ["7"])] == [2, 1]
