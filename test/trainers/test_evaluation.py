"""Evaluation counts problems, and its intervals are over them."""

import json
import warnings

import numpy as np
import pytest
import torch
from runs import metrics
from scipy.stats import binomtest

from torchrl_llm.cli import main
from torchrl_llm.trainers import load_config, parts
from torchrl_llm.trainers.evaluation import evaluate, interval_over_problems, pass_at_k
from torchrl_llm.trainers.factories import data

GAME = """
class Game:
    def reset(self, prompt):
        self.secret = prompt["secret"]

    def step(self, response):
        return None, self.secret

    def verdict(self):
        return self.secret > 2
"""


@pytest.fixture
def file_of(tmp_path):
    def write(rows, name="rows"):
        (path := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return path

    return write


def repeated(problems, times):
    rows = [
        {"prompt": f"p{index}", "answer": 10**9 + index} for index in range(problems) for _ in range(times)
    ]
    return [row | {"id": place, "extra_info": {"index": place}} for place, row in enumerate(rows)]


def splits(*changes):
    return parts.load_splits(load_config(["task=custom", *changes]))


def test_thirty_problems_are_thirty_however_often_the_file_repeats_them(arguments, file_of):
    changes = f"data.eval={file_of(repeated(30, 32))} eval.prompts=96 eval.samples=2 eval.max_new_tokens=1"
    result = evaluate(parts.make_parts(load_config(arguments(changes)))["eval_collector"])
    assert result.metrics["eval/prompts"] == 30
    for name in ("accuracy", "avg@2", "pass@1", "pass@2"):
        found = [result.metrics[f"eval/{name}{end}"] for end in ("", "_low", "_high")]
        assert found == pytest.approx([0, 0, 0.114], abs=5e-4)
    assert "  sampled:  avg@2 0.0% (95% interval 0.0% to 11.4%)" in result.lines("")


def test_a_scripts_own_repeated_prompts_count_once(arguments, model, tokenizer):
    def judge(batch):
        for row in batch:
            row["next", "correct"] = torch.tensor([row["prompt"] == "p0"])

    config, prompts = load_config(arguments("eval.samples=2")), repeated(1, 5) + repeated(4, 1)
    policy = parts.make_policy(config, model, tokenizer)
    collector = parts.make_eval_collector(config, policy, tokenizer, prompts)
    collector.post_collect_hook = judge
    found = evaluate(collector).metrics
    assert (found["eval/prompts"], found["eval/accuracy"], found["eval/avg@2"]) == (4, 0.25, 0.25)


def test_repeats_of_a_held_out_problem_are_not_trained_on(file_of):
    rows = [row | {"answer": f"Way {row['id']}.\n#### {row['answer']}"} for row in repeated(10, 3)]
    training, held_out = splits(f"data.train={file_of(rows)}")
    assert (len(training), len(held_out)) == (15, 5)
    assert len({row["prompt"] for row in training + held_out}) == 10


@pytest.mark.parametrize("column", ["sample_id", "Repeat", "row_number", "unique_id", "extra_info.index"])
def test_a_column_that_numbers_repeats_makes_no_new_problems(file_of, column):
    rows = [row | {column: row["id"]} for row in repeated(3, 4)]
    assert len(data.load_held_out(load_config(["task=custom", f"data.eval={file_of(rows)}"]))) == 3


def test_held_out_prompts_with_one_text_bring_a_warning(file_of):
    rows = [row | {"seed": row["id"]} for row in repeated(3, 4)]
    with pytest.warns(UserWarning, match=r"9 held-out prompts have the same text as other.*\['seed'\]"):
        assert len(data.load_held_out(load_config(["task=custom", f"data.eval={file_of(rows)}"]))) == 12


def test_a_column_of_the_template_must_be_in_both_files(file_of):
    training = file_of([{"prompt": "p", "answer": 1, "Option A": "x"}], "training")
    held_out = file_of([{"prompt": "q", "answer": 1}])
    with pytest.raises(ValueError, match=r"\{Option A\}, but the held-out prompts lack"):
        splits(f"data.train={training}", f"data.eval={held_out}", "prompt.template='{prompt} {Option A}'")


def test_another_file_may_describe_a_held_out_problem_with_other_columns(file_of):
    held_out = file_of([{"prompt": "p0", "answer": "1e9", "level": 3}], "held_out")
    training, _ = splits(f"data.train={file_of(repeated(2, 2))}", f"data.eval={held_out}")
    assert [row["prompt"] for row in training] == ["p1", "p1"]


def test_the_same_text_with_other_columns_is_another_problem_and_a_warning_says_so(file_of):
    rows = [{"prompt": "p", "answer": 1, "topic": index} for index in range(2)]
    with pytest.warns(UserWarning, match=r"1 held-out prompts have the same text.*\['topic'\]"):
        assert list(map(len, splits(f"data.train={file_of(rows)}"))) == [1, 1]
    with warnings.catch_warnings(action="error"):
        splits(f"data.train={file_of(rows)}", "prompt.template={prompt} {topic}")


@pytest.mark.parametrize("has_own_file", [False, True])
def test_a_game_without_answers_is_evaluated_on_hidden_states_that_it_is_not_trained_on(
    arguments, file_of, tmp_path, has_own_file
):
    (tmp_path / "game.py").write_text(GAME)
    rows = [{"prompt": "Guess.", "secret": secret} for secret in range(10)] * 2
    changes = f"data.train={file_of(rows)} interaction={tmp_path}/game.py:Game"
    changes += f" data.eval={file_of(rows[:4], 'own')}" * has_own_file
    made = parts.make_parts(
        load_config([one for one in arguments(changes) if not one.startswith(("reward", "scoring"))])
    )
    training, held_out = (
        {row["secret"] for row in made[name].env.prompts} for name in ("collector", "eval_collector")
    )
    assert (len(held_out), training) == (4, set(range(10)) - held_out)
    found = evaluate(made["eval_collector"]).metrics
    assert (found["eval/prompts"], found["eval/reward"]) == (4, sum(held_out) / 4)
    assert found["eval/accuracy"] == sum(secret > 2 for secret in held_out) / 4


def test_a_run_that_held_out_rows_keeps_them_when_it_resumes(run, file_of, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(data, "distinct", list)
        run(f"data.train={file_of(repeated(6, 4))} train.steps=1")
    assert main(["resume", "--traceback", str(tmp_path / "run"), "train.steps=2"]) == 0
    assert metrics(tmp_path / "run")[-1]["step"] == 2


@pytest.mark.parametrize(("right", "total"), [(0, 30), (1, 1), (3, 7), (96, 96)])
def test_scores_of_0_and_1_get_wilsons_interval(right, total):
    expected = binomtest(right, total).proportion_ci(method="wilson")
    assert interval_over_problems([1.0] * right + [0.0] * (total - right)) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("problems", [30, 200])
@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize(("a", "b"), [(0.05, 0.5), (0.3, 0.3), (1, 1), (2, 30), (20, 20)])
def test_intervals_cover_the_truth_and_are_not_needlessly_wide(a, b, k, problems):
    """A problem's chance of a right sample is Beta(a, b), so that the true pass@k has a closed form."""
    truth = 1 - np.prod([(b + draw) / (a + b + draw) for draw in range(k)])
    rng, table = np.random.default_rng(0), np.array([pass_at_k(right, 16, k) for right in range(17)])
    scores = table[rng.binomial(16, rng.beta(a, b, (1000, problems)))]
    low, high = np.array([interval_over_problems(one) for one in scores.tolist()]).T
    assert ((low <= truth) & (truth <= high)).mean() >= 0.935
    if problems == 200:
        assert (high - low).mean() < 1.7 * 2 * 1.96 * scores.mean(1).std()
