import contextlib
import datetime
import json
import os
import pickle
import pty
import random
import resource
import shutil
import signal
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest
import torch
from helpers import ROOT, tiny_model
from runs import finish, metrics, same_weights, start, step_lines, wait_for_step, without_times

from torchrl_llm.cli import main
from torchrl_llm.data.serialization import read_plain, write_plain
from torchrl_llm.trainers import load_config, load_run, parts, train
from torchrl_llm.trainers.interrupts import Interruptions
from torchrl_llm.trainers.runs.folder import RunFolder

EVERYTHING = "replay.enabled=true replay.capacity=40 loss.kl_to_ref_coeff=0.1 train.updates_per_epoch=2 "


@pytest.fixture
def resume(tmp_path):
    def go(changes="", name="run"):
        assert main(["resume", "--traceback", str(tmp_path / name), *changes.split()]) == 0
        return step_lines(tmp_path / name)

    return go


def checkpoints(folder):
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in (folder / "checkpoints").iterdir())


def assert_same_run(first, second):
    assert same_weights(first / "model", second / "model")
    assert without_times(step_lines(first)) == without_times(step_lines(second))
    rollouts = [
        {path.name: path.read_text() for path in folder.glob("rollouts/*")} for folder in (first, second)
    ]
    assert rollouts[0] == rollouts[1]


def test_a_run_killed_20_times_ends_bit_identical(run, arguments, tmp_path):
    changes = f"{EVERYTHING} train.steps=1000 checkpoint.every=2 eval.every=5 rollout.prompts=3"
    process = start(
        ROOT / "test/kill_and_resume.py", tmp_path / "killed", *arguments(changes, "killed", "rarely")
    )
    output = finish(process)
    steps = run(f"{changes} train.steps={len(step_lines(tmp_path / 'killed'))}", reward="rarely")
    assert output.count("killed while") == 20 and output.count("killed while saving") >= 3
    assert any(line["replay/share"] for line in steps) and steps[-1]["kl_to_ref"] > 0
    assert_same_run(tmp_path / "killed", tmp_path / "run")
    assert without_times(metrics(tmp_path / "killed")) == without_times(metrics(tmp_path / "run"))
    assert not list((tmp_path / "killed").rglob("*.unfinished"))


@pytest.mark.parametrize(
    "changes",
    [
        "scoring.kl_coeff=0.01",
        "lora.enabled=true model.precision=bf16",
        "lora.enabled=true model.load_in_4bit=true",
        "rollout.device=cpu",  # A sampler apart from the learner.
        "rethink.enabled=true rethink.probability=0.5 advantage.drop_flat_groups=true replay.capacity=200",
    ],
)
def test_two_steps_and_two_more_equal_four(run, resume, tmp_path, changes, monkeypatch):
    run(f"{EVERYTHING} {changes} train.steps=4", "whole")
    run(f"{EVERYTHING} {changes} train.steps=2")
    with monkeypatch.context() as patch:
        for owner, name in [(torch, "load"), (pickle, "load"), (pickle, "Unpickler")]:
            patch.delattr(owner, name)
        resume("train.steps=4")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_reward_that_uses_the_global_generators_resumes_exactly_and_ignores_evaluation(
    run, resume, tmp_path
):
    source = "import random, numpy, torch\ndef noise():\n"
    source += " return random.random() + numpy.random.rand() + torch.rand(())"
    (tmp_path / "rewards.py").write_text(source)
    run("train.steps=4 eval.every=1", "whole", reward="noise")
    run("train.steps=2", reward="noise")
    random.random(), np.random.rand(), torch.rand(())
    resume("train.steps=4")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("phase", "saved"), [("sampling", "2"), ("backward", "2"), ("updating", "3")])
def test_a_signal_saves_the_last_whole_step(finished_run, resume, arguments, tmp_path, number, phase, saved):
    def send(*_):
        if made["collector"].policy_version == 2:
            os.kill(os.getpid(), number)

    whole = finished_run(f"{EVERYTHING} train.steps=4")
    config, handler = load_config(arguments(f"{EVERYTHING} train.steps=4")), signal.getsignal(number)
    made = parts.make_parts(config)
    if phase == "sampling":
        made["collector"].post_collect_hook = send
    elif phase == "backward":
        made["loss"].model.model.norm.weight.register_hook(send)
    else:
        sent = []
        made["optimizer"].register_step_post_hook(
            lambda *_: sent.append(0) or (len(sent) == 5 and send()) or None
        )
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        train(config, **made)
    assert (checkpoints(tmp_path / "run"), signal.getsignal(number)) == ([saved], handler)
    assert (tmp_path / "run/report.html").exists()
    resume()
    assert_same_run(tmp_path / "run", whole)


@pytest.mark.fresh_interpreters
def test_a_run_saves_itself_when_its_terminal_closes(arguments, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "torchrl_llm", "train", *arguments("train.steps=9999 eval.every=0")]
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    process = subprocess.Popen([*command, "checkpoint.every=9999"], stdout=theirs, stderr=theirs)
    signal.signal(signal.SIGHUP, before)
    os.close(theirs)
    try:
        wait_for_step(tmp_path / "run", 2)
        process.send_signal(signal.SIGHUP)
        os.close(ours)
        assert process.wait(120) == 143
    finally:
        process.kill()
    assert len(checkpoints(tmp_path / "run")) == 1
    assert (tmp_path / "run/model").exists() and (tmp_path / "run/report.html").exists()


@pytest.mark.parametrize("handler", [signal.SIG_IGN, print])
def test_a_hang_up_is_left_to_nohup_or_to_a_scripts_own_handler(handler):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        with Interruptions():
            assert signal.getsignal(signal.SIGHUP) == handler
    finally:
        signal.signal(signal.SIGHUP, before)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(folder / "shard-00000.safetensors"),
        lambda folder: os.truncate(folder / "state.json", 100),
        lambda folder: (folder / "state.safetensors").unlink(),
        lambda folder: (folder / "manifest.json").unlink(),
        lambda folder: (folder / "manifest.json").write_text("[]"),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(
    finished_run, resume, tmp_path, damage, capsys
):
    shutil.copytree(whole := finished_run("train.steps=4 checkpoint.every=2"), tmp_path / "run")
    damage(tmp_path / "run/checkpoints/step-000004")
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    resume()
    assert "step-000004 is damaged" in capsys.readouterr().err
    assert checkpoints(tmp_path / "run") == ["2", "4", "4.damaged"]
    assert_same_run(tmp_path / "run", whole)

    for step in (2, 4):
        damage(tmp_path / f"run/checkpoints/step-00000{step}")
    with pytest.raises(ValueError, match=r"step-000004 is damaged.*step-000002 is damaged"):
        resume()
    assert len(step_lines(tmp_path / "run")) == 4


@contextlib.contextmanager
def files_of_at_most(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_finished_run_keeps_its_model_if_only_that_fits(run, finished_run, model_folder, tmp_path, capsys):
    whole = finished_run("eval.every=0")
    size = (model_folder / "model.safetensors").stat().st_size
    with files_of_at_most(size * 3 // 2), pytest.raises(OSError, match="cannot write the checkpoint"):
        run("eval.every=0")
    assert same_weights(tmp_path / "run/model", whole / "model")
    assert "To train on from its weights" in capsys.readouterr().out


def test_a_disk_that_fills_up_is_named_and_leaves_the_last_checkpoint_usable(run, resume, tmp_path):
    run("train.steps=2 checkpoint.every=2 checkpoint.keep=1")
    message = r"cannot write the checkpoint .*step-000004.*step 2 is whole"
    with files_of_at_most(60_000), pytest.raises(OSError, match=message):
        resume("train.steps=6")
    assert checkpoints(tmp_path / "run") == ["2"] and not list((tmp_path / "run").rglob("model.unfinished"))
    assert [line["step"] for line in resume()] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("keep_best", "kept"), [("true", ["3", "6", "8"]), ("false", ["6", "8"])])
def test_the_last_checkpoints_and_the_best_are_kept(arguments, tmp_path, keep_best, kept):
    def judge(batch):
        for row in batch:
            row["next", "correct"] = torch.tensor([made["collector"].policy_version in (0, 3)])

    config = load_config(
        arguments(f"train.steps=8 checkpoint.every=2 eval.every=1 checkpoint.keep_best={keep_best}")
    )
    made = parts.make_parts(config)
    made["eval_collector"].post_collect_hook = judge
    assert checkpoints(train(config, **made)) == kept


def test_changes_that_make_no_sense_midway_are_refused_by_name(run, resume, tmp_path):
    run()
    before = (tmp_path / "run/config.yaml").read_text()
    for change in (
        "seed=1",
        "rollout.group_size=2",
        "lora.enabled=true",
        "mode=async",
        "eval.every=0",
        "train.steps=2",
        "run.dir=x",
    ):
        with pytest.raises(ValueError, match=change.partition("=")[0]):
            resume(change)
    assert (tmp_path / "run/config.yaml").read_text() == before
    assert resume("train.steps=4 train.lr=1e-4 train.micro_batch_size=2")[-1]["lr"] == 1e-4
    assert load_run(tmp_path / "run").train.steps == 4
    (record,) = json.loads((tmp_path / "run/run.json").read_text())["resumes"]
    assert (record["step"], record["changes"]["train.lr"]) == (3, [3e-3, 1e-4])


def test_a_decay_keeps_its_horizon(run, resume, capsys):
    run("train.decay=linear train.steps=4 train.lr=0.01")
    assert [line["lr"] * 400 for line in resume("train.steps=6")] == pytest.approx([4, 3, 2, 1, 1, 1])
    assert "train.decay ends at step 4" in capsys.readouterr().out


def test_changed_data_and_a_changed_reference_are_noticed_but_moved_ones_are_fine(
    run, resume, tmp_path, model_folder
):
    run("loss.kl_to_ref_coeff=0.1")
    shutil.copy(prompts := tmp_path / "prompts.jsonl", tmp_path / "moved.jsonl")
    prompts.write_text(
        prompts.read_text()
        .replace('"answer": "0"', '"answer": "1"')
        .replace('"answer": "7"', '"answer": "1"')
    )
    with pytest.raises(ValueError, match=r"has data\.train changed"):
        resume("train.steps=4")
    tiny_model(seed=1).save_pretrained(shutil.copytree(model_folder, tmp_path / "other"))
    with pytest.raises(ValueError, match=r"model\.name lacks the weights"):
        resume(f"data.train={tmp_path}/moved.jsonl model.name={tmp_path}/other")
    assert len(resume(f"train.steps=4 data.train={tmp_path}/moved.jsonl")) == 4


@pytest.mark.parametrize("prompts", ["prompts.jsonl", "prom*.jsonl"])
def test_a_run_with_relative_paths_resumes_from_another_folder(run, resume, tmp_path, monkeypatch, prompts):
    monkeypatch.chdir(tmp_path)
    run(f"data.train={prompts} reward=rewards.py:low,rewards.py:rarely prompt.system=${{x}}")
    monkeypatch.chdir(tmp_path / "run")
    assert len(resume("train.steps=4")) == 4
    assert load_run(".").prompt.system == "${x}"


def test_two_processes_cannot_write_to_one_run(run, tmp_path):
    run()
    holder = RunFolder(load_run(tmp_path / "run"))
    assert "another process is writing" in finish(start("resume", tmp_path / "run"), 1)
    holder.close()


def test_a_model_that_is_newer_than_the_last_checkpoint_is_set_aside(run, resume, tmp_path):
    run()
    resume("checkpoint.every=0 train.steps=5")
    shutil.copytree(tmp_path / "run/model", tmp_path / "newer")
    resume("train.steps=4")
    assert same_weights(tmp_path / "run/model-step-5.1", tmp_path / "newer")


def test_a_signal_that_a_reward_swallows_still_stops_the_run(run, tmp_path):
    source = "import signal\ndef deaf():\n"
    source += " try: signal.raise_signal(signal.SIGTERM)\n except BaseException: return 0"
    (tmp_path / "rewards.py").write_text(source)
    with pytest.raises(SystemExit):
        run("eval.every=0", reward="deaf")
    assert checkpoints(tmp_path / "run") == ["1"]


def test_a_run_whose_output_is_no_longer_read_is_saved_whole(arguments, tmp_path):
    process = start("train", *arguments("train.steps=5000"))
    wait_for_step(tmp_path / "run", 2)
    process.stdout.close()
    process.wait(60)
    assert all((tmp_path / "run" / name).exists() for name in ("checkpoints", "model", "report.html"))


def test_run_resume_starts_or_continues_and_never_replaces_a_model_by_starting_over(run, resume, tmp_path):
    assert [len(run(f"run.resume=true train.steps={steps}")) for steps in (2, 3, 3)] == [2, 3, 3]
    run("checkpoint.every=0", "unsaved")
    with pytest.raises(FileExistsError, match="has no checkpoint"):
        resume("train.steps=4", "unsaved")
    with pytest.raises(FileNotFoundError, match="is not a run"):
        resume(name="nothing")


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-000003/manifest.json"])
def test_a_newer_format_is_refused(finished_run, resume, tmp_path, file):
    shutil.copytree(finished_run("checkpoint.every=1"), tmp_path / "run")
    path = tmp_path / "run" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(ValueError, match="format 3"):
        resume()


@pytest.mark.parametrize("name", ["sync", "async"])
def test_a_run_of_format_1_resumes(resume, tmp_path, name):
    """Never make these folders anew. The one in sync mode went on for two more steps when it was made."""
    shutil.copytree(ROOT / "test/format_1", tmp_path, dirs_exist_ok=True)
    steps = resume("train.steps=4", name)
    assert [line["step"] for line in steps] == [1, 2, 3, 4] and steps[2]["kl_to_ref"] > 0
    expected = json.loads((tmp_path / "sync_continued.json").read_text())
    for line, values in zip(steps[2:], expected, strict=True) if name == "sync" else []:
        assert {key: line[key] for key in values} == pytest.approx(values, rel=1e-3)
    assert main(["report", str(tmp_path / name)]) == 0


def test_the_columns_of_any_data_set_can_be_saved(tmp_path):
    now = datetime.datetime(2026, 1, 2, 3, 4)
    values = [b"\xff", now, now.date(), now.time(), Decimal("0.10"), {1, 2}, {3: (4, None)}, "\ud800", 2**70]
    with pytest.warns(UserWarning, match="saved as text"):
        write_plain({"values": values, "array": np.arange(3.0), "other": range(2)}, tmp_path, "state")
    state = read_plain(tmp_path, "state")
    assert (state["values"], state["array"].tolist(), state["other"]) == (values, [0, 1, 2], "range(0, 2)")
