"""Runs of `torchrl-llm sft` on a tiny model."""

import json

import pytest
import torch
from helpers import plain_log_probs
from runs import finish, metrics, same_weights, start, without_times
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from torchrl_llm import SFTDataset
from torchrl_llm.cli import main
from torchrl_llm.trainers import load_config
from torchrl_llm.trainers.sft.data import Batches, load_conversations

RECORDS = [{"prompt": f"q{index}", "completion": "ok" + "!" * (index % 3)} for index in range(10)]
HELD_OUT = [{"prompt": f"r{index}", "completion": "ok" * (1 + index)} for index in range(3)]


def write(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def steps(folder):
    return [line for line in metrics(folder) if "epoch" in line]


def evaluations(folder):
    return {line["step"]: line for line in metrics(folder) if "eval/loss" in line}


@pytest.fixture
def words(tmp_path, model_folder):
    data = write(tmp_path / "data.jsonl", RECORDS)
    write(tmp_path / "held_out.jsonl", HELD_OUT)

    def make(changes="", name="run"):
        base = f"task=custom model.name={model_folder} sft.data={data} sft.batch_size=4 sft.lr=1e-2"
        return f"{base} run.dir={tmp_path / name} {changes.format(folder=tmp_path)}".split()

    return make


@pytest.fixture
def sft(words, tmp_path):
    def go(changes="", name="run"):
        assert main(["sft", "--traceback", *words(changes, name)]) == 0
        return tmp_path / name

    return go


OWN = "sft.eval_data={folder}/held_out.jsonl "


def cross_entropy(model, rows):
    return -torch.cat([plain_log_probs(model, row) for row in rows]).mean()


def test_a_run_is_adamw_on_the_plain_cross_entropy(sft, model_folder, tokenizer, capsys):
    run = sft(OWN + "sft.epochs=2 data.shuffle=false eval.every=3 train.micro_batch_size=3 sft.lr=1e-3")
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=6)
    dataset, held_out = SFTDataset(RECORDS, tokenizer), SFTDataset(HELD_OUT, tokenizer)[:]
    losses = {0: cross_entropy(model, held_out).item()}
    for line, first in zip(steps(run), [0, 4, 8] * 2, strict=True):
        (loss := cross_entropy(model, dataset[first : first + 4])).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert (line["loss_sft"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert line["epoch"] == pytest.approx(line["step"] / 3) and line["seconds"] > 0
        optimizer.step(), optimizer.zero_grad(), schedule.step()
        losses[line["step"]] = cross_entropy(model, held_out).item()
    logged = {step: line["eval/loss"] for step, line in evaluations(run).items()}
    assert logged == pytest.approx({step: losses[step] for step in (0, 3, 6)}, rel=1e-4)
    saved = AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), atol=2e-5, rtol=0)
    page = (run / "report.html").read_text()
    assert "loss_sft" in page and "eval/loss" in page and "ok!!" in page
    prompts = write(run.parent / "prompts.jsonl", [{"prompt": one, "answer": "ok"} for one in ("q1", "new")])
    assert main(["eval", "--traceback", str(run), f"data.eval={prompts}", "eval.max_new_tokens=2"]) == 0
    assert "1 of these 2 prompts are among the run's training prompts" in capsys.readouterr().err


def test_each_epoch_has_every_conversation_once_in_an_order_of_its_own(words, tokenizer):
    config = load_config(words("eval.every=0"))
    splits = load_conversations(config, [])
    batches = Batches(config, SFTDataset(splits.records, tokenizer), splits.training)
    order = [int(row["episode_id"]) for step in range(1, 7) for row in batches.of_step(step)]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10)) != order[:10] != order[10:]


@pytest.mark.parametrize("column", ["reward", "id", "model"])
def test_all_responses_to_a_prompt_are_on_one_side_of_the_split(words, tmp_path, column):
    samples = [one | {"completion": str(number), column: number} for number in range(3) for one in RECORDS]
    write(tmp_path / "data.jsonl", samples)
    splits = load_conversations(load_config(words("sft.eval_share=0.2")), [{"prompt": "q1"}])
    held_out, trained = ({samples[i]["prompt"] for i in own} for own in (splits.held_out, splits.training))
    assert len(held_out) == 2 and len(splits.held_out) == 6
    assert trained == {one["prompt"] for one in RECORDS} - held_out - {"q1"}


@pytest.mark.parametrize("reader", ["prompt.template={{prompt}}:{{state}}", "interaction=game.py:Game"])
def test_a_column_that_is_read_tells_prompts_apart(words, tmp_path, reader):
    write(tmp_path / "data.jsonl", [{"prompt": "Go.", "completion": "ok", "state": one} for one in "abc"])
    (tmp_path / "game.py").write_text("class Game: ...")
    config = load_config(words("sft.eval_share=0 " + reader.replace("game.py", "{folder}/game.py")))
    assert load_conversations(config, [{"prompt": "Go.", "state": "b"}]).training == [0, 2]


@pytest.mark.parametrize("warm_up", [2, 3])
def test_a_run_that_ended_in_its_warm_up_goes_on_at_the_full_rate(sft, warm_up):
    folder = sft(f"sft.steps=2 sft.warmup_steps={warm_up}")
    assert main(["resume", "--traceback", str(folder), "sft.steps=5"]) == 0
    expected = [1e-2 * min(1, step / warm_up) for step in range(1, 6)]
    assert [line["lr"] for line in steps(folder)] == pytest.approx(expected)


@pytest.mark.parametrize("changes", ["", "lora.enabled=true"])
def test_a_resumed_run_ends_bit_identical(sft, tmp_path, changes):
    (tmp_path / "stop.py").write_text(STOP)
    changes += " sft.epochs=3 sft.warmup_steps=2 eval.every=2 sft.max_tokens=24"
    whole = sft(changes, "whole")
    halves = sft(changes + " callbacks=[{folder}/stop.py:Stop]", "halves")
    assert len(steps(halves)) == 2
    assert main(["resume", "--traceback", str(halves), "callbacks=[]"]) == 0
    assert same_weights(whole / "model", halves / "model")
    assert without_times(metrics(whole)) == without_times(metrics(halves))
    assert steps(whole)[-1]["too_long_rows"] > 0


STOP = """
from torchrl_llm.trainers import Callback

class Stop(Callback):
    def after_step(self, step, metrics):
        if step == 2:
            self.should_stop = True
"""


def test_a_run_is_not_resumed_on_other_data_or_by_train(sft, words, tmp_path, capsys):
    run = sft("sft.decay=constant")
    assert main(["train", str(run / "config.yaml"), f"run.dir={run}", "run.resume=true"]) != 0
    assert main(["resume", str(run), "sft.epochs=2"]) == 0 and len(steps(run)) == 6
    write(tmp_path / "data.jsonl", [one | {"completion": "no"} for one in RECORDS])
    assert main(["resume", str(run), "sft.epochs=3"]) != 0
    assert "the conversations are not those" in capsys.readouterr().err and len(steps(run)) == 6


def test_two_ranks_train_as_one_does_also_when_a_rank_has_no_row(sft, words, tmp_path):
    changes = OWN + "sft.batch_size=3 sft.lr=1e-3 eval.every=2"
    plain, sharded = sft(changes, "plain"), tmp_path / "sharded"
    assert "2 ranks" in finish(start("sft", *words(changes, "sharded"), ranks=2))
    assert steps(plain)[-1]["episodes"] == 1
    for one, other in zip(metrics(plain), metrics(sharded), strict=True):
        for name in {"loss_sft", "grad_norm", "scored_tokens", "eval/loss", "eval/tokens"} & one.keys():
            assert one[name] == pytest.approx(other[name], rel=1e-4), name
    weights = [load_file(folder / "model/model.safetensors") for folder in (plain, sharded)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_rows_that_are_too_long_are_left_out_whole_and_counted_once(sft, tmp_path, tokenizer, capsys):
    write(tmp_path / "data.jsonl", [*RECORDS[:6], *({"prompt": one, "completion": "x" * 50} for one in "ab")])
    lines = steps(sft("sft.max_tokens=40 sft.epochs=2 eval.every=0"))
    assert [line["too_long_rows"] for line in lines[1:]] == [2, 2, 2]
    tokens = sum(len(row["tokens", "response"]) for row in SFTDataset(RECORDS[:6], tokenizer)[:])
    assert sum(line["scored_tokens"] for line in lines) == 2 * tokens
    assert "2 rows of over 40 tokens (sft.max_tokens) were left out" in capsys.readouterr().out


def test_accuracy_is_that_of_the_saved_model_and_rl_goes_on_from_it(sft, tmp_path, capsys):
    write(tmp_path / "prompts.jsonl", [{"prompt": f"q{index}", "answer": "7"} for index in range(4, 24)])
    write(tmp_path / "data.jsonl", [{"prompt": f"q{index}", "completion": "#### 7"} for index in range(24)])
    task = "task=gsm8k data.train={folder}/prompts.jsonl rollout.max_new_tokens=8 eval.prompts=4 "
    run = sft(task + "prompt.instruction=Go. sft.accuracy=true sft.epochs=6 sft.batch_size=2")
    first, last = evaluations(run).values()
    assert (first["eval/accuracy"], last["eval/accuracy"]) == (0, 1) and last["eval/loss"] < 0.5
    assert "since their prompts are held out" in capsys.readouterr().out

    changes = [f"model.name={run}/model", f"run.dir={tmp_path}/rl", "train.steps=1", "rollout.prompts=1"]
    assert main(["train", "--traceback", str(run / "config.yaml"), *changes]) == 0
    before = metrics(tmp_path / "rl")[0]
    assert (before["eval/accuracy"], before["eval/reward"]) == (1, last["eval/reward"])
    assert main(["eval", "--traceback", str(run)]) == 0
    assert main(["export", "--traceback", str(run), str(tmp_path / "exported")]) == 0
    assert same_weights(run / "model", tmp_path / "exported")


def test_without_a_file_it_trains_on_the_tasks_answers(model_folder, tmp_path):
    changes = (
        f"demo model.name={model_folder} run.dir={tmp_path}/run sft.steps=1 sft.batch_size=2 eval.prompts=3"
    )
    assert main(["sft", "--traceback", *changes.split()]) == 0
    assert steps(tmp_path / "run")[0]["scored_tokens"] == 2 * 3  # Two digits and the stop token.
    assert evaluations(tmp_path / "run")[1]["eval/tokens"] == 3 * 3
    assert "Answer briefly." in (tmp_path / "run/rollouts/step-000001.jsonl").read_text()


def test_a_column_that_repeats_the_prompt_is_not_called_unseen(sft, tmp_path, capsys):
    write(tmp_path / "data.jsonl", [{"prompt": "Say", "instruction": "Say", "completion": "Hi"}])
    sft()
    assert "never sees" not in capsys.readouterr().out


def test_it_tells_of_columns_that_are_left_out_and_of_wording_that_is_added(sft, tmp_path, capsys):
    write(tmp_path / "data.jsonl", [{"instruction": "Say", "input": "hi", "output": "Hi", "system": "Sing."}])
    columns = "sft.prompt_column=instruction sft.response_column=output prompt.template={{prompt}}:{{input}}"
    run = sft(f"task=demo {columns}")
    output = capsys.readouterr().out
    assert "never sees the column 'system'" in output and "'input'" not in output
    assert "'Answer briefly.'" in output and "Say:hi" in (run / "rollouts/step-000001.jsonl").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("train.lr=1e-3", "set sft.lr"),
        ("loss.objective=dapo", "loss.objective has no effect on sft"),
        ("rollout.max_new_tokens=3", "without sft.accuracy=true"),
        ("sft.steps=3 sft.epochs=2", "sft.epochs has no effect beside sft.steps"),
        ("sft.eval_share=1", "below 1"),
        ("sft.batch_size=0", "sft.batch_size"),
        ("sft.response_column=reply", "reply"),
        ("sft.data={folder}/none.jsonl", "none.jsonl"),
        ("sft.eval_data={folder}/data.jsonl", "none is left to train on"),
        ("sft.max_tokens=5", "sft.max_tokens"),
    ],
)
def test_what_cannot_work_is_refused_by_name(words, tmp_path, capsys, changes, message):
    assert main(["sft", *words(changes)]) != 0
    assert message in capsys.readouterr().err and not (tmp_path / "run/model").exists()


def test_train_refuses_the_keys_of_sft(capsys):
    assert main(["train", "sft.epochs=2"]) != 0
    assert "it is for torchrl-llm sft" in capsys.readouterr().err
