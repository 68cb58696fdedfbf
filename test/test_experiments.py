"""The experiments' scripts, on a tiny model."""

import importlib
import json
import re
import shlex
import sys
from types import SimpleNamespace

import pytest
from helpers import ROOT, read_lines

from torchrl_llm.trainers import load_config

FOLDER = ROOT / "sota-implementations/experiments"
WITH_ARMS = [path.stem for path in sorted(FOLDER.glob("[!_]*.py")) if "EXPERIMENT = " in path.read_text()]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)


@pytest.mark.parametrize("script", WITH_ARMS)
def test_every_arm_has_a_valid_config_of_its_own(script, tmp_path, monkeypatch):
    experiment = importlib.import_module(script).EXPERIMENT
    monkeypatch.chdir(tmp_path)
    if experiment.write_data:
        experiment.write_data(tmp_path)
    configs = [load_config(shlex.split(f"{experiment.settings} {arm}")) for arm in experiment.arms.values()]
    assert len(set(map(repr, configs))) == len(configs)
    if experiment.warm_start:
        load_config([*shlex.split(experiment.warm_start)[1:], "eval.every=0"])


def test_box_problems_are_right_and_hold_their_numbers_out(tmp_path):
    importlib.import_module("_box_problems").write_data(tmp_path)
    numbers = {"train": set(), "eval": set()}
    for split, seen in numbers.items():
        for row in map(json.loads, (tmp_path / f"{split}.jsonl").read_text().splitlines()):
            boxes, size, change = map(int, re.findall(r"\d+", row["prompt"]))
            assert int(row["answer"]) == boxes * size + (change if " more" in row["prompt"] else -change) > 0
            seen.add((*sorted([boxes, size]), change))
    assert len(numbers["eval"]) == 64 and not numbers["train"] & numbers["eval"]


def test_number_lists_are_right_and_held_out(tmp_path):
    importlib.import_module("_number_lists").write_data(tmp_path)
    lines = [*read_lines(tmp_path / "train.jsonl"), *read_lines(tmp_path / "eval.jsonl")]
    lists = [re.findall(r"\d+", line["prompt"]) for line in lines]
    assert [line["answer"] for line in lines] == list(map(min, lists))
    assert len(set(map(frozenset, lists))) == len(lists)


def test_digit_sums_are_right_and_held_out_and_the_warm_start_corrects_itself(tmp_path):
    importlib.import_module("_digit_sums").write_data(tmp_path)
    seen, checked = {}, []
    for split in ("train", "eval", "warm"):
        for line in read_lines(tmp_path / f"{split}.jsonl"):
            digits = sorted(map(int, re.findall(r"\d", line["prompt"])))
            seen.setdefault(split, set()).add(tuple(digits))
            first, *rest = map(int, re.findall(r"\d+", line.get("completion", line.get("answer"))))
            assert [first, *rest][-1] == sum(digits)
            if rest:
                checked.append(first == sum(digits))
                assert all(rest[at] + rest[at + 1] == rest[at + 2] for at in range(0, 12, 3))
    assert not seen["eval"] & (seen["train"] | seen["warm"])
    assert (len(checked), sum(checked)) == (80, 40)


def test_all_runs_begin_with_one_warm_start(model_folder, tmp_path, monkeypatch):
    lab, sums = importlib.import_module("_experiment"), importlib.import_module("_digit_sums")
    experiment = lab.Experiment(
        name="tiny",
        warm_start=f"sft {sums.SETTINGS} sft.data=warm.jsonl sft.steps=1 sft.batch_size=2",
        settings=f"{sums.SETTINGS} train.steps=1 eval.prompts=2 scoring.timeout=null",
        arms={"Plain": ""},
        seeds=(1, 2),
        panels=[("step", "eval/accuracy")],
        write_data=sums.write_data,
    )
    folders = ["--runs", str(tmp_path), "--results", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["tiny.py", f"model.name={model_folder}", *folders])
    lab.main(experiment, None)
    (warm,) = tmp_path.glob("tiny/warm-*")
    starts = [load_config([str(file)]).model.name for file in sorted(tmp_path.glob("tiny/*/config.yaml"))]
    assert starts == [str(warm / "model")] * 2 + [str(model_folder)]


def test_a_supervised_arm_is_charged_for_its_samples(model_folder, tmp_path, monkeypatch):
    lab, problems = importlib.import_module("_experiment"), importlib.import_module("_box_problems")
    arm = "sample.prompts=64 sample.min_reward=0 sft.accuracy=true sft.eval_share=0 sft.steps=1"
    experiment = lab.Experiment(
        name="tiny",
        settings=f"{problems.SETTINGS} eval.prompts=2 scoring.timeout=null",
        arms={"SFT": arm},
        supervised=["SFT"],
        seeds=(1,),
        panels=[("seconds", "eval/accuracy")],
        write_data=problems.write_data,
    )
    folders = ["--runs", str(tmp_path), "--results", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["tiny.py", f"model.name={model_folder}", *folders])
    lab.main(experiment, None)
    (run,) = json.loads((tmp_path / "tiny.json").read_text()).values()
    sampling, step = run["before"]["seconds"], run["lines"][1]["seconds"]
    spent, _ = importlib.import_module("_figures").curve(run, "seconds", "eval/accuracy")
    assert sampling > 0 and spent == [0, sampling, sampling + step]


def test_the_curriculums_problems_are_right_and_held_out(tmp_path):
    importlib.import_module("curriculum").write_data(tmp_path)
    lines = (tmp_path / "train.jsonl").read_text() + (tmp_path / "eval.jsonl").read_text()
    rows = [json.loads(line) for line in lines.splitlines()]
    assert len({row["prompt"] for row in rows}) == len(rows) == 24 + 96
    for row in rows:
        a, sign, b, _ = row["prompt"].splitlines()[-1].split()
        assert int(row["answer"]) == (int(a) + int(b) if sign == "+" else int(a) * int(b))


def made_up_run(arm, tokens, accuracies):
    steps = [{"step": step, "reward": 0, "sampled_tokens": tokens, "seconds": 1} for step in (1, 2)]
    interval = {"eval/accuracy_low": 0, "eval/accuracy_high": 1}
    before, after = ({"step": 2 * at, "eval/accuracy": accuracies[at], **interval} for at in (0, 1))
    return {"arm": arm, "lines": [before, *steps, after], "evaluations": {}}


def test_the_share_in_zero_variance_groups_is_of_all_tokens(capsys):
    run = made_up_run("a", 10, (0, 0.5))
    run["lines"][1] |= {"flat_token_share": 1.0}
    run["lines"][2] |= {"flat_token_share": 0.0, "sampled_tokens": 30}
    importlib.import_module("_figures").print_table([run], [("step", "flat_token_share")])
    assert capsys.readouterr().out.endswith("| 25.0% (25.0% to 25.0%) |\n")


def test_arms_are_compared_at_the_cost_that_all_have_reached(capsys):
    runs = [made_up_run("a", 10, (0, 0.5)), made_up_run("b", 20, (0, 0.8)), made_up_run("b", 40, (0, 0.8))]
    importlib.import_module("_figures").print_table(runs, [("sampled_tokens", "eval/accuracy")])
    header, _, first, second = (line.split(" | ") for line in capsys.readouterr().out.splitlines())
    assert [header[3], first[3], second[3]] == [
        "At 20 sampled tokens",
        "50.0% (50.0% to 50.0%)",
        "30.0% (20.0% to 40.0%)",
    ]


def test_an_experiment_tunes_on_its_own_seed_and_repeats_no_stored_run(model_folder, tmp_path, monkeypatch):
    lab, problems = importlib.import_module("_experiment"), importlib.import_module("_box_problems")
    experiment = lab.Experiment(
        name="tiny",
        settings=f"{problems.SETTINGS} train.steps=2 eval.prompts=2 scoring.timeout=null",
        arms={"Plain": ""},
        seeds=(1,),
        rates=(1e-3,),
        evaluations={"Shorter": "eval.max_new_tokens=1"},
        panels=[("seconds", "eval/accuracy")],
        write_data=problems.write_data,
    )
    folders = ["--runs", str(tmp_path), "--results", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["tiny.py", f"model.name={model_folder}", *folders])
    lab.main(experiment, None)
    text = (tmp_path / "tiny.json").read_text()
    tuning, reported = json.loads(text).values()
    assert (tuning["seed"], reported["seed"]) == (0, 1)
    configs = [load_config([str(file)]) for file in sorted(tmp_path.glob("tiny/*/config.yaml"))]
    assert [config.data.eval is None for config in configs] == [True, False]
    assert reported["evaluations"]["Shorter"]["eval/response_length"] == 1
    assert str(model_folder) not in text

    (tmp_path / "tiny.png").unlink()
    monkeypatch.setattr(lab.subprocess, "run", None)
    lab.main(experiment, None)
    assert (tmp_path / "tiny.png").exists()


def test_each_arm_keeps_its_best_rate_unless_it_sets_one():
    lab = importlib.import_module("_experiment")
    arms = {"slow": "", "fast": "", "fixed": "train.lr=5"}
    experiment = lab.Experiment(
        name="rates", settings="", arms=arms, rates=(1, 2), tuning_seeds=(0, 9), panels=[]
    )

    def run_all(plans):
        """Seed 0 alone would choose the other rate."""
        wins = [((arm == "fast") == ("train.lr=2" in more), seed) for arm, seed, more in plans]
        return [
            {"lines": [{"eval/accuracy": is_best if seed else 0.5 - is_best / 4}]} for is_best, seed in wins
        ]

    rates = lab._best_rates(SimpleNamespace(run_all=run_all), experiment)
    assert rates == {"slow": "train.lr=1", "fast": "train.lr=2"}
