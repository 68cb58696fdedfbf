"""The experiment `gsm8k_granite.py`: its scores, and its stages on a tiny model."""

import importlib
import itertools
import json

import numpy as np
import pytest
import torch
from helpers import ROOT, read_lines
from transformers import AutoModelForCausalLM

FOLDER = ROOT / "sota-implementations/experiments"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)


@pytest.fixture
def scores():
    return importlib.import_module("_gsm8k_scores")


@pytest.mark.parametrize(("won", "lost"), [(9, 2), (2, 9), (4, 4), (0, 5), (0, 0)])
def test_the_paired_test_is_that_of_swapping_the_two_models_in_every_way(scores, won, lost):
    pairs = [(False, True)] * won + [(True, False)] * lost + [(True, True), (False, False)] * 7
    found, changes = scores.paired(pairs), np.diff(np.array(pairs, dtype=float)).ravel()
    swapped = [abs(sum(signs)) >= abs(won - lost) for signs in itertools.product((1, -1), repeat=won + lost)]
    assert found["p"] == pytest.approx(np.mean(swapped), rel=0.05)
    margin = 1.96 * changes.std() / len(pairs) ** 0.5
    assert found["gain"] == pytest.approx(changes.mean() + margin * np.array([0, -1, 1]), abs=1e-4)


@pytest.mark.parametrize(
    ("response", "has_working", "is_right"),
    [
        ("She pays 4 * $300 = $1,200.00.", True, True),
        (r"\[ \frac{2400}{2} = 1200 \]", True, True),
        ("She pays 1200.", False, True),
        ("Step 1: x = 1200", False, True),
        ("She pays $1200 for 4 chairs.\n", False, True),
        ("\\[\n\\boxed{1{,}200}\n\\]", False, True),
        ("1200 - 1 = 1199\nSo it is 1199.", True, False),
        ("-1200", False, False),
        ("", False, False),
    ],
)
def test_working_and_the_lenient_grader(scores, response, has_working, is_right):
    assert scores.shows_working(response) == has_working
    assert scores.names_the_answer(response, "4 * 300 = <<4*300=1200>>1200\n#### 1,200") == is_right


def test_a_gain_from_showing_working_or_from_ending_in_time_is_told_apart(scores):
    before = [("7", "stop_token"), ("2 + 2 = 4, and", "length"), ("2 + 2 = 4", "stop_token")]
    before = [{"response": text, "finish_reason": reason, "tokens": 3} for text, reason in before]
    after, problems = [{"response": "2 + 3 = 5", "finish_reason": "stop_token"}] * 3, [{"answer": "5"}] * 3
    won = {name: one["won"] for name, one in scores.compare(problems, before, after).items()}
    assert won == {"all": 3, "lenient": 3, "both_worked": 1}
    found = scores.describe(problems, before)
    assert (found["accuracy"][0], found["with_working"], found["cut_off"]) == (0, 2, 1)


def test_the_stages_run_and_resume_on_a_tiny_model(model_folder, tokenizer, tmp_path, monkeypatch):
    script, sampling = map(importlib.import_module, ("gsm8k_granite", "_responses"))
    monkeypatch.chdir(tmp_path)
    questions = {"train": ["What is 1 + 1?", "What is 1 + 2?"], "test": ["What is 2 + 5?", "Halve 14."]}
    for split, own in questions.items():
        lines = [json.dumps({"question": one, "answer": "So it is.\n#### 7"}) for one in own]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(lines))
    arguments = [f"--model={model_folder}", "--train=train.jsonl", "--test=test.jsonl", "--precision=fp32"]
    arguments += ["--max-new-tokens=6", "--runs=my runs", "--results=results"]
    # A random model earns no reward, so it is the entropy bonus that changes it.
    settings = "train.steps=2 train.warmup_steps=0 train.lr=0.5 loss.entropy_coeff=1 rollout.prompts=2"
    arguments += [f"--rl={one}" for one in [*settings.split(), "rollout.max_new_tokens=4"]]
    script.main(arguments)

    (trained,) = tmp_path.glob("my runs/gsm8k_granite/rl-*/run/model")
    stored = {name: read_lines(tmp_path / f"results/gsm8k-{name}.jsonl") for name in ("before", "after")}
    assert stored["before"] != stored["after"]
    for lines, folder in zip(stored.values(), (model_folder, trained), strict=True):
        model = AutoModelForCausalLM.from_pretrained(folder)
        for key, question in enumerate(questions["test"]):
            messages = [{"role": "user", "content": question}]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            tokens = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
            assert lines[key] == {"key": key, "response": tokenizer.decode(tokens, True)}
    text = (tmp_path / "results/gsm8k_granite.json").read_text()
    records = json.loads(text)
    assert str(tmp_path) not in text and str(model_folder) not in text
    (tested,) = [one for one in records.values() if "gains" in one]
    assert tested["gains"]["all"]["problems"] == records[tested["before"]]["problems"] == 2
    assert len(records[tested["model"]]["accuracy"]) == 2

    with pytest.raises(SystemExit, match="2 of the test problems are also training problems"):
        script.main([*arguments, "--train=test.jsonl"])

    monkeypatch.setattr(sampling, "TransformersPolicy", None)
    monkeypatch.setattr("torchrl_llm.cli.main", None)
    script.main(arguments)
    assert (tmp_path / "results/gsm8k_granite.json").read_text() == text

    # Another setting keeps the first one's figures. Its steps have no advantage, and so lack some metrics.
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    script.main([*arguments, "--rl=loss.entropy_coeff=0"])
    later = json.loads((tmp_path / "results/gsm8k_granite.json").read_text())
    assert len(later) == 5 and all(later[name] == one for name, one in records.items())


@pytest.mark.parametrize(
    ("argument", "message"),
    [("train", "no stage train"), ("--max-new-tokens=0", "at least 1"), ("--test=none.jsonl", "none.jsonl")],
)
def test_bad_arguments_are_refused(argument, message, capsys):
    with pytest.raises(SystemExit) as exit:
        importlib.import_module("gsm8k_granite").main([argument])
    assert message in capsys.readouterr().err + str(exit.value)
