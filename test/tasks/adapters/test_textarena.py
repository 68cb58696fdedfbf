"""Only games that fetch nothing and call no model."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from runs import metrics, step_lines, without_times
from scripted import rewards, scripted_policy
from torchrl.envs import TransformedEnv

from torchrl_llm import Interaction, LLMEnv, SyncLLMCollector, get_task
from torchrl_llm.cli import main
from torchrl_llm.trainers import load_config

textarena = pytest.importorskip("textarena")


def episodes(tokenizer, task, *scripts):
    prompts = task.prompts("eval")[: len(scripts)]
    env = LLMEnv(prompts, tokenizer, prompts_per_batch=len(scripts), shuffle=False)
    env = TransformedEnv(env, Interaction(task.interaction))
    collector = SyncLLMCollector(env, scripted_policy(tokenizer, scripts))
    batch = collector.next()
    collector.shutdown()
    return [[row for row in batch if row["prompt_id"] == index] for index in range(len(scripts))]


def test_a_games_own_size_is_not_taken_for_the_number_of_seeds():
    task = get_task("textarena:LightsOut-v0", {"size": 3, "train_size": 7})
    (game := task.interaction()).reset(task.prompts()[0])
    assert (len(task.prompts()), game._env.size) == (7, 3)


def test_a_turn_shows_only_the_news_and_invalid_moves_are_the_games_to_punish(tokenizer):
    secret = random.Random(0).randint(1, 20)
    task = get_task("textarena:GuessTheNumber-v0")
    won, lost = episodes(tokenizer, task, ["1", f"<think>[2]</think>[{secret}]"], ["no", "[99]"])
    said = [message["content"] for message in won[-1]["messages"]]
    assert said[0].startswith("[GAME] You are Player 0.")
    assert said[2] == "[GAME] The target number is higher."
    assert (rewards(won), bool(won[-1]["next", "correct"])) == ([0, 1], True)
    assert "invalid move" in lost[-1]["messages"][-1]["content"]
    assert (rewards(lost), bool(lost[-1]["next", "correct"])) == ([0, 0], False)
    assert not {row["seed"] for row in task.prompts("eval")} & {row["seed"] for row in task.prompts()}


def first_free(observation):
    assert "in Tic Tac Toe" in observation  # It has no memory, so it sees the whole game.
    return re.search(r"\[\d\]", observation.rpartition("Available Moves")[2])[0]


async def first_free_later(observation):
    return first_free(observation)


@pytest.mark.parametrize("opponent", [first_free, first_free_later])
def test_seats_alternate_against_an_opponent(tokenizer, opponent):
    task = get_task("textarena:TicTacToe-v0", {"opponent": opponent})
    won, lost, forfeited = episodes(tokenizer, task, ["6", "7", "8"], ["7", "8"], ["9", "9"])
    assert ["You are Player 1" in one[0]["messages"][0]["content"] for one in (won, lost)] == [False, True]
    assert "[Player 0] [0]" in lost[0]["messages"][0]["content"]
    assert list(map(rewards, (won, lost, forfeited))) == [[0, 0, 1], [0, -1], [0, -1]]
    assert [bool(one[-1]["next", "correct"]) for one in (won, lost, forfeited)] == [True, False, False]


def test_games_in_threads_draw_as_each_would_alone():
    moves = ["[left]", "[up]", "[right]", "[down]"] * 3

    def alone(seed):
        (env := textarena.make("2048-v0-raw")).reset(num_players=1, seed=seed)
        for move in moves:
            env.step(move)
        return env.state.game_state["board"]

    expected, before = [alone(seed) for seed in (3, 4, 3)], random.getstate()
    games = [get_task("textarena:2048-v0").interaction() for _ in expected]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda game, seed: game.reset({"seed": seed}), games, (3, 4, 3)))
        for move in moves:
            list(threads.map(lambda game, move: game.step(move), games, [move] * 3))
    assert [game._env.state.game_state["board"] for game in games] == expected
    assert expected[0] != expected[1] and random.getstate() == before


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"needs task_options\.opponent"):
        get_task("textarena:TicTacToe-v0").prompts()
    with pytest.raises(ValueError, match="unexpected keyword argument 'colour'"):
        get_task("textarena:GuessTheNumber-v0", {"colour": 1}).prompts()
    with pytest.raises(ValueError, match="nearest is 'TicTacToe-v0'"):
        get_task("textarena:TicTacToe")
    with pytest.raises(ValueError, match="has one of its own"):
        load_config(["textarena", "interaction=game.py:Game"])


def test_the_recipe_trains_and_resumes_exactly(model_folder, tmp_path):
    settings = f"rollout.prompts=2 rollout.group_size=2 eval.prompts=2 model.name={model_folder}".split()
    for name, steps in ("whole", 2), ("parts", 1):
        own = [f"run.dir={tmp_path / name}", f"train.steps={steps}", "rollout.max_new_tokens=2"]
        assert main(["train", "--traceback", "textarena", *settings, *own]) == 0
    assert main(["resume", "--traceback", f"{tmp_path}/parts", "train.steps=2"]) == 0
    whole, parts = (without_times(step_lines(tmp_path / name)) for name in ("whole", "parts"))
    assert whole == parts and "reward/interaction" in whole[1]
    assert "eval/accuracy" in metrics(tmp_path / "whole")[-1]
