"""The experiment `ifeval_instructions.py`: its examples, its scores, and its stages on a tiny model."""

import importlib
import itertools
import json
import random
import re

import pytest
import torch
from helpers import ROOT, read_lines, shared_data
from transformers import AutoModelForCausalLM

from torchrl_llm import get_task
from torchrl_llm.tasks.instructions import guard
from torchrl_llm.tasks.instructions.phrasing import of_split
from torchrl_llm.tasks.instructions.requests import Request
from torchrl_llm.tasks.instructions.topics import TOPICS
from torchrl_llm.tasks.instructions.wordings import WORDINGS

TASK = get_task("instructions")
NO_COMMA, QUOTATION = "punctuation:no_comma", "startend:quotation"
FILLERS = """
It looks tricky. It is worth trying. We learn by doing. You will enjoy it. Experts can guide us. So begin
slowly. It pays to watch. Small steps add up. Books can help you. My uncle likes it. Folks still do so. He
knows why. She keeps notes on it. Kids pick it up quickly. Few of us hurry. Many study it daily. Each day
brings a lesson. Old hands share their tricks. Good tools last for years. Some details are easy to miss.
Questions are always welcome. Nobody masters it overnight. Local clubs meet in spring. A short visit shows
plenty. Opinions differ on the rest. Most errors can be undone. Practice makes the work lighter.
"""
SENTENCES = [f"{one} " for one in re.findall(r"\w[^.]+\.", " ".join(FILLERS.split()))]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "sota-implementations/experiments")


@pytest.fixture
def examples():
    return importlib.import_module("_ifeval_examples")


@pytest.fixture
def scores():
    return importlib.import_module("_ifeval_scores")


def write_lines(file, lines):
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))


def solution(examples, prompt):
    """A response that earns the whole reward, made of sentences that spare any letter that is limited."""
    limited = [one["letter"] for one in prompt["kwargs"] if one.get("let_relation") == "less than"]
    wanted = [one["letter"] for one in prompt["kwargs"] if one.get("let_relation") == "at least"]

    def cost(text):
        return sum(map(text.lower().count, limited)) - sum(map(text.lower().count, wanted))

    first, second, *_ = sorted(prompt["expected"].split(), key=cost)
    request = Request("", "prose", next(topic for topic in TOPICS if topic.name == prompt["topic"]))
    rare = ["Zebras jump over quick foxes. ", "Jazzy quails vex boxers. ", "Equip jovial wizards with wax. "]
    openings = [f"Look for {first} or {second}. ", f"It is {first} and {second}. "]
    openings += [
        f"Anyone looking closely should notice which things {first} shares with {second} in a story. "
    ]
    cheapest = sorted(SENTENCES + rare, key=cost)
    # A bullet, or one of two responses, may need several sentences.
    for opening, size in itertools.product(sorted(openings, key=cost), (1, 5, 12)):
        sentences = [opening, *cheapest]
        parts = ["".join(sentences[at : at + size]) for at in range(0, len(sentences), size)]
        answer, other = (examples.Answer(request, one, False) for one in (parts, ["Just ask. "]))
        if response := examples._edited(answer, other, prompt, random.Random(0)):
            return response
    return None


@pytest.mark.parametrize("split", ["train", "eval"])
def test_generated_prompts_can_be_answered_with_every_instruction_followed(examples, split):
    for prompt in TASK.prompts(split)[:512]:
        assert (response := solution(examples, prompt)), prompt
        assert all(TASK.details(response, prompt["instruction_id_list"], prompt["kwargs"])["strict"])


def teacher_says(request, job):
    """In a teacher's manner: with a preamble, with markup, and cut off."""
    rng = random.Random(str(job))
    stems = rng.sample(request.topic.columns(request.text)["expected"].split(), 4)
    opening = "Yes, think of **{}** and {} together. Then consider the {} beside the {}. ".format(*stems)
    rest = rng.sample(SENTENCES[-12:], 5) if job.max_new_tokens < 200 else SENTENCES
    return {"response": f"Sure, here it is:\n\n{opening}{''.join(rest)}And the", "finish_reason": "length"}


def test_a_teachers_answer_loses_its_preamble_markup_and_cut_sentence_or_is_dropped(examples):
    (request, job), *_ = examples.teacher_jobs(1)
    text = "".join(examples.read_answer(request, job, teacher_says(request, job)).sentences)
    assert text.startswith("Yes, think of ") and text.endswith(". ") and "*" not in text
    assert examples.read_answer(request, job, {"response": FILLERS, "finish_reason": "stop_token"}) is None
    assert examples.teacher_jobs(60)[:25] == examples.teacher_jobs(25)


def test_every_example_earns_the_whole_reward_and_every_kind_has_some(examples):
    answers = [examples.read_answer(*pair, teacher_says(*pair)) for pair in examples.teacher_jobs(120)]
    made = examples.make_examples([one for one in answers if one], 400)
    assert len(made) == 400
    for one in made:
        TASK.check(one)
        assert all(TASK.details(one["response"], one["instruction_id_list"], one["kwargs"])["strict"])
        assert guard.fault(one["response"], one["prompt"], one) is None
    assert set(examples.count_kinds(made)) == set(WORDINGS)
    assert {one["topic"] for one in made} <= {topic.name for topic in of_split(TOPICS, "train")}


def test_the_four_accuracies_by_hand(scores):
    cases = {
        '"Both"': [NO_COMMA, QUOTATION],
        'Sure:\n"Loosely both"': [NO_COMMA, QUOTATION],
        "One of two": [NO_COMMA, QUOTATION],
        "None, sadly": [NO_COMMA],
    }
    prompts = [{"instruction_id_list": ids, "kwargs": [{}] * len(ids)} for ids in cases.values()]
    responses = [{"response": text} for text in cases]
    four = {"prompt_strict": 1 / 4, "instruction_strict": 4 / 7, "prompt_loose": 2 / 4}
    four["instruction_loose"] = 5 / 7
    mean = sum(four.values()) / 4
    found = {name: value for name, (value, _, _) in scores.accuracies(prompts, responses).items()}
    assert found == pytest.approx(four | {"mean": mean}, abs=1e-4)
    assert scores.gain(prompts, responses, responses) == [0, 0, 0]
    assert scores.gain(prompts, responses, [{"response": ""}] * 4)[0] == pytest.approx(mean, abs=1e-4)


def test_a_loop_and_a_response_that_was_cut_off_are_also_scored_as_failures(scores):
    cases = [("One two three four", "stop_token"), ("So it goes on " * 9, "stop_token"), ("And so", "length")]
    responses = [{"response": text, "finish_reason": reason, "tokens": 4} for text, reason in cases]
    found = scores.describe([{"instruction_id_list": [NO_COMMA], "kwargs": [{}]}] * 3, responses)
    assert (found["mean"][0], found["mean_if_loops_fail"][0]) == (1, 0.3333)


def test_the_four_accuracies_are_those_of_the_published_verdicts(scores):
    rows = read_lines(shared_data("ifeval/verdicts.jsonl"))
    found = scores.accuracies(rows, rows)
    for mode in ("strict", "loose"):
        verdicts = [row[f"expected_{mode}"] for row in rows]
        by_instruction = sum(map(sum, verdicts)) / sum(map(len, verdicts))
        assert found[f"instruction_{mode}"][0] == pytest.approx(by_instruction, abs=1e-4)
        share, (value, low, high) = sum(map(all, verdicts)) / len(rows), found[f"prompt_{mode}"]
        assert value == pytest.approx(share, abs=1e-4)
        assert high - low == pytest.approx(2 * 1.96 * (share * (1 - share) / len(rows)) ** 0.5, rel=0.1)


def test_what_a_response_copies_does_not_help_it_find_its_prompt(scores, model_folder):
    prompt = "Write a poem about the sea."
    assert scores.without_echo(f"{prompt} Waves roll in.", prompt) == "waves roll in"
    prompts = [{"prompt": text} for text in ("aaaa", "zzzz", "one two three four")]
    echoes = [{"response": one["prompt"]} for one in prompts]
    assert scores.retrieval(model_folder, prompts, echoes)["own_prompt_in_top_1"] == 0.6667
    assert scores.retrieval(model_folder, prompts, echoes[1::-1])["own_prompt_in_top_1"] == 0


def test_the_stages_run_and_resume_on_a_tiny_model(examples, model_folder, tokenizer, tmp_path, monkeypatch):
    script, sampling = map(importlib.import_module, ("ifeval_instructions", "_responses"))
    columns = {"instruction_id_list": [NO_COMMA], "kwargs": [{}]}
    prompts = [{"key": key, "prompt": f"Count to {key}.", **columns} for key in (7, 8, 9)]
    write_lines(tmp_path / "prompts.jsonl", prompts)
    monkeypatch.setattr(examples, "SHORT_TOKENS", 4)
    monkeypatch.setattr(importlib.import_module("_ifeval_stages"), "_HELD_OUT_TOKENS", 4)
    monkeypatch.chdir(tmp_path)
    arguments = [f"--{name}={model_folder}" for name in ("model", "teacher", "larger", "embedder")]
    arguments += ["--prompts=prompts.jsonl", "--answers=4", "--examples=4", "--held-out=2", "--rl-steps=1"]
    arguments += ["--max-new-tokens=6", "--runs=my runs", "--results=results", "--sft=sft.lr=0.5"]
    arguments += ["--rl=rollout.max_new_tokens=4", "--rl=rollout.prompts=2", "--precision=fp32"]
    root, results = tmp_path / "my runs/ifeval_instructions", tmp_path / "results"

    # A random teacher gives no usable answer, so written ones then take the place of its own.
    with pytest.raises(SystemExit, match="0 usable answers"):
        script.main(arguments)
    (file,) = root.glob("answers-*/responses.jsonl")
    jobs = examples.teacher_jobs(4)
    assert len(read_lines(file)) == 4
    write_lines(file, [{"job": sampling.digest(job), **teacher_says(one, job)} for one, job in jobs])
    script.main(arguments)

    assert {one.name for one in results.iterdir()} == {
        "ifeval-before.jsonl",
        "ifeval-after.jsonl",
        "ifeval_instructions.json",
    }
    (trained,) = root.glob("rl-*/model-1")
    stored = {name: read_lines(results / f"ifeval-{name}.jsonl") for name in ("before", "after")}
    assert stored["before"] != stored["after"]
    for lines, folder in zip(stored.values(), (model_folder, trained), strict=True):
        model = AutoModelForCausalLM.from_pretrained(folder)
        for line, prompt in zip(lines, prompts, strict=True):
            messages = [{"role": "user", "content": prompt["prompt"]}]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            tokens = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
            assert line == {"key": prompt["key"], "response": tokenizer.decode(tokens, True)}
    text = (results / "ifeval_instructions.json").read_text()
    records = json.loads(text)
    assert str(tmp_path) not in text and str(model_folder) not in text
    assert records[trained.parent.name]["reward"] == [0]
    assert records["comparison"]["gain_over"]["larger"]["prompts"] == 3
    assert (root / "samples.txt").read_text().count("----- after") == 3

    # A kill leaves half a line, and no scores. Only what is missing is sampled again.
    folder = root / records["comparison"]["folders"]["before"]
    whole = (folder / "responses.jsonl").read_bytes()
    (folder / "responses.jsonl").write_bytes(whole[:-9])
    (folder / "record.json").unlink()
    script.main(["before", *arguments])
    assert (folder / "responses.jsonl").read_bytes() == whole

    script.main(["rl", *arguments, "--rl-steps=2"])
    assert [one["step"] for one in json.loads((trained.parent / "run/run.json").read_text())["resumes"]] == [
        1
    ]
    assert (trained.parent / "model-2").exists()

    monkeypatch.setattr(sampling, "TransformersPolicy", None)
    monkeypatch.setattr("torchrl_llm.cli.main", None)
    script.main(arguments)
    assert read_lines(results / "ifeval-after.jsonl") == stored["after"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [("train", "no stage train"), ("--limit=0", "at least 1"), ("--held-out=999", "at most 512")],
)
def test_bad_arguments_are_refused(argument, message, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module("ifeval_instructions").parse([argument])
    assert message in capsys.readouterr().err
