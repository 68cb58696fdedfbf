"""`train -m`."""

import signal

import pytest
from runs import descendants, finish, has_ended, same_weights, start, step_lines, wait_for_step, wait_until

from torchrl_llm.cli import main
from torchrl_llm.trainers import load_run


def test_a_sweep_has_a_folder_for_each_run_and_one_report_also_if_a_run_fails(
    run, arguments, tmp_path, capfd
):
    changes = "train.steps=1 eval.every=0"
    rewards = f"reward={tmp_path}/rewards.py:missing,{tmp_path}/rewards.py:low"
    assert main(["train", "-m", *arguments(f"{changes} train.lr=1e-2", "sweep"), rewards]) == 1
    assert "error: 1 of 2 runs failed: 0-reward=" in capfd.readouterr().err
    (folder,) = (path for path in (tmp_path / "sweep").iterdir() if path.is_dir())
    run(f"{changes} train.lr=1e-2")
    assert folder.name.startswith("1-reward=") and same_weights(folder / "model", tmp_path / "run/model")

    (tmp_path / "run").rename(tmp_path / "sweep/another")
    assert folder.name in (tmp_path / "sweep/report.html").read_text()
    assert main(["report", str(tmp_path / "sweep")]) == 0
    assert all(name in (tmp_path / "sweep/report.html").read_text() for name in (folder.name, "another"))


def test_a_sweep_goes_through_every_combination(arguments, tmp_path, monkeypatch):
    monkeypatch.setattr("torchrl_llm.cli.sweep._train", lambda words: main(["train", *words]))
    assert (
        main(["train", *arguments("train.steps=1 eval.every=0 train.lr=1e-6,1e-5 seed=range(2)"), "-m"]) == 0
    )
    configs = {path.parent.name: load_run(path.parent) for path in tmp_path.glob("run/*/run.json")}
    assert {name: (config.train.lr, config.seed) for name, config in configs.items()} == {
        "0-train.lr=1e-6,seed=0": (1e-6, 0),
        "1-train.lr=1e-6,seed=1": (1e-6, 1),
        "2-train.lr=1e-5,seed=0": (1e-5, 0),
        "3-train.lr=1e-5,seed=1": (1e-5, 1),
    }


def test_a_signal_saves_the_run_and_ends_the_sweep(arguments, tmp_path):
    process = start("train", "-m", *arguments("train.steps=5000 eval.every=0 seed=0,1"))
    wait_for_step(folder := tmp_path / "run/0-seed=0", 1)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert list((tmp_path / "run").iterdir()) == [folder]
    assert (folder / f"checkpoints/step-{len(step_lines(folder)):06}").exists()


@pytest.mark.fresh_interpreters
def test_a_run_does_not_outlive_a_sweep_that_is_killed(arguments, tmp_path):
    with start("train", "-m", *arguments("train.steps=500000 eval.every=0 seed=0,1")) as process:
        wait_for_step(tmp_path / "run/0-seed=0", 1)
        children = descendants(process)
        process.kill()
        wait_until(lambda: all(map(has_ended, children)))
    assert children


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("-m train.steps=1,0", "train.steps must be"),
        ("-m seed=range(100000000)", "1 to 1000 runs"),
        ("seed=1,2", "a sweep needs -m"),
    ],
)
def test_a_wrong_sweep_is_refused_before_its_first_run(changes, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *changes.split()]) == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())
