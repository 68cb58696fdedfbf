import itertools
import json

import pytest
import torch
from runs import metrics, same_weights
from scipy.stats import binomtest
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchrl_llm.cli import main
from torchrl_llm.trainers import load_config, parts
from torchrl_llm.trainers.evaluation import evaluate, pass_at_k, wilson_interval


@pytest.fixture
def measure(capsys):
    def go(*arguments):
        capsys.readouterr()
        assert main(["eval", "--json", "--traceback", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return go


@pytest.mark.parametrize(("right", "total"), [(0, 1), (0, 96), (3, 7), (85, 96), (96, 96)])
def test_the_interval_is_wilsons(right, total):
    expected = binomtest(right, total).proportion_ci(method="wilson")
    assert wilson_interval(right, total) == pytest.approx(tuple(expected))


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    for right, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations([True] * right + [False] * (6 - right), k))
        assert pass_at_k(right, 6, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_accuracy_is_greedy_and_pass_at_k_is_of_samples_with_their_own_settings(arguments):
    def judge(batch):
        batches.append(batch)
        for place, row in enumerate(batch):
            row["next", "correct"] = torch.tensor([place in (0, 7, 8, 13)])

    config, batches = load_config(arguments("eval.samples=5 eval.temperature=0.5 eval.max_new_tokens=7")), []
    collector = parts.make_parts(config)["eval_collector"]
    collector.post_collect_hook = judge
    found = evaluate(collector).metrics
    assert batches[0]["temperature"].tolist() == [0, 0.5, 0.5, 0.5, 0.5, 0.5] * 4
    assert len({tuple(row["tokens", "response"].tolist()) for row in batches[0] if row["temperature"]}) == 20
    assert (found["eval/accuracy"], found["eval/response_length"]) == (0.25, 7)
    assert {
        name: value for name, value in found.items() if "pass" in name and name[-1].isdigit()
    } == pytest.approx(
        {"eval/pass@1": 3 / 20, "eval/pass@2": 1.1 / 4, "eval/pass@4": 1.8 / 4, "eval/pass@5": 0.5}
    )
    assert found["eval/avg@5"] == pytest.approx(3 / 20)
    assert evaluate(collector).metrics == found


@pytest.mark.parametrize("options", ["", "lora.enabled=true", "lora.enabled=true lora.export=adapter"])
def test_a_recipe_a_run_and_a_checkpoint_give_what_the_run_measured(
    run, arguments, measure, tmp_path, options
):
    run(f"{options} train.steps=4 train.lr=3e-2 eval.every=2 checkpoint.every=2 eval.samples=8")
    lines = [line for line in metrics(tmp_path / "run") if "eval/reward" in line]
    recipe = [
        argument for argument in arguments() if not argument.startswith(("train.", "run.", "rollout.g"))
    ]
    sources = [recipe, [tmp_path / "run/checkpoints/step-000002"], [tmp_path / "run"]]
    for line, source in zip(lines, sources, strict=True):
        found = measure(*source)
        assert {"step": line["step"], **found} == pytest.approx({"model": found["model"], **line})
    assert len({line["eval/sampled_reward"] for line in lines}) == 3


@pytest.mark.parametrize("source", ["", "checkpoints/step-000002"])
@pytest.mark.parametrize("export", ["merged", "adapter"])
def test_a_lora_key_that_the_trained_adapter_passes_over_is_named(finished_run, capsys, export, source):
    folder = finished_run(f"lora.enabled=true lora.export={export} train.steps=2") / source

    def output(*changes):
        capsys.readouterr()
        assert main(["eval", "--json", str(folder), *changes]) == 0
        return capsys.readouterr()

    plain, changed = output(), output("lora.alpha=1")
    assert changed.out == plain.out
    assert "lora.alpha has no effect" in changed.err and "no effect" not in plain.err


def test_a_checkpoint_is_exported_as_a_plain_model(run, tmp_path):
    run("lora.enabled=true train.steps=2", "short")
    run("lora.enabled=true train.steps=3 checkpoint.every=2")
    command = ["export", str(tmp_path / "run/checkpoints/step-000002"), str(tmp_path / "out")]
    assert (main(command), main(command)) == (0, 1)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "adapter"), "lora.export=adapter"]) == 0
    assert (tmp_path / "adapter/adapter_config.json").exists()
    assert same_weights(tmp_path / "out", tmp_path / "short/model")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out") and AutoTokenizer.from_pretrained(
        tmp_path / "out"
    )


def test_it_says_when_prompts_were_trained_on_and_refuses_keys_of_training(run, tmp_path, capsys):
    run()
    assert main(["eval", str(tmp_path / "run"), "eval.prompts=10", "eval.samples=2"]) == 0
    shown = capsys.readouterr()
    assert "6 of these 10 prompts are among the run's training prompts" in shown.err
    assert "95% interval" in shown.out and "pass@2" in shown.out
    assert main(["eval", str(tmp_path / "run"), "train.lr=1"]) == 1
    assert "train.lr has no effect" in capsys.readouterr().err


def test_a_run_or_a_file_may_be_named_after_a_training_key(run, measure, tmp_path, monkeypatch):
    run()
    expected = measure(tmp_path / "run")["eval/accuracy"]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").rename("train.lr=1e-5")
    assert measure("train.lr=1e-5")["eval/accuracy"] == expected
    assert "eval/accuracy" in measure("train.lr=1e-5/config.yaml")
