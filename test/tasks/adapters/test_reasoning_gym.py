import pickle
import random
import re
from pathlib import Path

import numpy as np
import pytest
from runs import metrics, step_lines

from torchrl_llm import get_task, load_prompts
from torchrl_llm.cli import main
from torchrl_llm.tasks.adapters.reasoning_gym import RUN_THE_ANSWER
from torchrl_llm.trainers import load_config

reasoning_gym = pytest.importorskip("reasoning_gym")


@pytest.mark.parametrize("name", ["leg_counting", "graph_color", "sudoku", "jugs", "calendar_arithmetic"])
def test_questions_and_scores_are_the_librarys_own(name):
    task = get_task(f"reasoning_gym:{name}", {"train_size": 2, "eval_size": 1, "seed": 5})
    dataset = reasoning_gym.create_dataset(name, seed=5, size=3)
    score = pickle.loads(pickle.dumps(task.rewards["score"]))
    for row, entry in zip(load_prompts(task.prompts("eval") + task.prompts()), dataset, strict=True):
        assert row["prompt"] == entry["question"]
        best = entry["answer"] or str(entry["metadata"]["possible_answer"])
        best = re.sub(r"(\d+):", r'"\1":', best) if name == "graph_color" else best
        assert task.correct(f"<think>No.</think> {best}", None, row["entry"])
        assert task.correct(f"It is <answer>{best}</answer>", best, row["entry"])
        for answer in (f"It is {best}", "17", ""):
            assert score(answer, None, row["entry"]) == dataset.score_answer(answer, entry)
            assert task.correct(answer, None, row["entry"]) == (dataset.score_answer(answer, entry) == 1)


def test_an_answer_on_which_the_scorer_raises_gets_nothing():
    task = get_task("reasoning_gym:prime_factorization", {"eval_size": 1})
    assert task.rewards["score"]("no idea", None, task.prompts("eval")[0]["entry"]) == 0


def test_no_held_out_question_is_trained_on_though_seeds_repeat_them():
    def questions(split, **options):
        task = get_task("reasoning_gym:products", {"max_digits": 1, "eval_size": 30, **options})
        return [row["prompt"] for row in task.prompts(split)]

    held_out, training = questions("eval"), questions("train")
    assert len(held_out) + len(training) == len({*held_out, *training}) == 100
    assert held_out == questions("eval", train_size=7)
    with pytest.raises(ValueError, match="only 100 different questions"):
        questions("train", eval_size=2000)


def test_generating_leaves_the_global_generators_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    task = get_task("reasoning_gym:list_functions", {"train_size": 3, "eval_size": 1})
    assert task.prompts() == task.prompts()
    get_task("reasoning_gym:pool_matrix", {"eval_size": 1}).prompts("eval")
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_every_scorer_that_evaluates_an_answer_is_refused():
    files = Path(reasoning_gym.__file__).parent.rglob("*.py")
    evaluates = re.compile(r"\b(eval|exec|parse_expr|sympify)\((answer|user_|predicted)")
    assert {path.stem for path in files if evaluates.search(path.read_text())} == set(RUN_THE_ANSWER)
    for name in (*RUN_THE_ANSWER, "composite"):
        with pytest.raises(ValueError, match=f"{name} is refused"):
            get_task(f"reasoning_gym:{name}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("task=reasoning_gym:leg_count", "nearest is 'leg_counting'"),
        ("task=reasoning_gym:gcd task_options.max_valeu=3", "nearest is 'max_value'"),
        ("task=reasoning_gym:gcd task_options.max_value=0", "cannot take these task_options"),
        ("task=reasoning_gym:gcd task_options.train_size=0", "task_options.train_size must be"),
        ("task=gym:gcd", "LIBRARY:NAME for one of"),
        ("task=demo task_options.train_size=3", "task_options.train_size has no effect"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        load_config(arguments.split())


def test_a_recipes_options_go_with_its_task():
    assert load_config(["reasoning_gym", "task_options.train_size=9"]).task_options["max_digits"] == 1
    other = load_config(["reasoning_gym", "task_options.train_size=9", "task=reasoning_gym:gcd"])
    assert other.task_options == {"train_size": 9}


def test_the_recipe_trains_and_resumes_with_its_scorer_in_another_process(model_folder, tmp_path):
    settings = "train.steps=1 rollout.prompts=2 rollout.group_size=2 eval.prompts=2 replay.enabled=true"
    paths = [f"model.name={model_folder}", f"run.dir={tmp_path}/run"]
    assert main(["train", "--traceback", "reasoning_gym", *settings.split(), *paths]) == 0
    assert main(["resume", "--traceback", f"{tmp_path}/run", "train.steps=2", "scoring.timeout=null"]) == 0
    assert [0 <= line["reward/score"] <= 1 for line in step_lines(tmp_path / "run")] == [True, True]
    assert "eval/accuracy" in metrics(tmp_path / "run")[-1]
