"""`model.revision` and `model.trust_remote_code`, on a made-up hub cache and a model with its own code."""

import hashlib
import json
import shutil
import sys

import huggingface_hub
import pytest
import torch
from helpers import tiny_model
from runs import finish, start, step_lines
from safetensors.torch import load_file

from torchrl_llm.cli import main
from torchrl_llm.trainers import load_config, load_run, parts
from torchrl_llm.trainers.factories.model import load_whole
from torchrl_llm.trainers.runs.record import allowed_changes

NAME = "tests/two-revisions"
COMMITS = {"main": "a" * 40, "v2": "b" * 40}
CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def with_own_code(folder):
    (folder / "own.py").write_text(CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def hub(tmp_path, tokenizer, monkeypatch):
    """Lays out a revision as the hub's client does, and keeps that client offline."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("a question was asked"))
    repository = tmp_path / "hub" / f"models--{NAME.replace('/', '--')}"

    def add(revision, has_code=False):
        model, folder = tiny_model(seed=len(revision)), repository / "snapshots" / COMMITS[revision]
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "chat_template.jinja").write_text(f"{revision}:{tokenizer.chat_template}")
        (folder / "preprocessor_config.json").write_text(json.dumps({"of": revision}))
        if has_code:
            with_own_code(folder)
        for part in ("blobs", "refs"):
            (repository / part).mkdir(exist_ok=True)
        for path in list(folder.iterdir()):
            path.symlink_to(path.replace(repository / "blobs" / hashlib.sha1(path.read_bytes()).hexdigest()))
        (repository / "refs" / revision).write_text(COMMITS[revision])
        return model.state_dict()

    return add


def assert_same(weights, expected):
    torch.testing.assert_close(dict(weights), {name: expected[name] for name in weights}, atol=0, rtol=0)


def test_a_pinned_teacher_may_move_to_a_folder(hub, run, tmp_path):
    hub("main"), hub("v2")
    run(f"teacher.name={NAME} teacher.revision=v2 train.steps=1 eval.every=0")
    copy = huggingface_hub.snapshot_download(NAME, revision="v2")
    folder, moved = tmp_path / "run", [f"teacher.name={copy}", "teacher.revision=null", "train.steps=2"]
    with pytest.raises(ValueError, match=r"cannot change teacher\.revision"):
        allowed_changes(folder, load_run(folder, ["teacher.revision=main"]))
    assert main(["resume", str(folder), *moved]) == 0


def test_a_revision_is_used_wherever_the_model_is_read(hub, run, arguments, tmp_path, capsys):
    first, second = hub("main"), hub("v2")
    pinned, folder = f"model.name={NAME} model.revision=v2", tmp_path / "run"
    assert_same(parts.load_model(load_config([f"model.name={NAME}"]))[0].state_dict(), first)
    worker = parts.async_collector_options(load_config(f"{pinned} mode=async".split()))["policy_factory"]
    assert worker.args[0].model.revision == COMMITS["v2"]
    assert_same(worker().model.state_dict(), second)
    assert main(["preview", *arguments(pinned)]) == 0
    assert "v2:<|im_start|>" in capsys.readouterr().out

    run(f"{pinned} lora.enabled=true lora.export=adapter train.steps=1 train.lr=0 eval.every=0")
    adapter = json.loads((folder / "model/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (NAME, COMMITS["v2"])
    for lazily in (False, True):
        merged = load_whole(load_config([f"model.name={folder}/model"]), torch.device("cpu"), lazily=lazily)
        assert torch.equal(merged.lm_head.weight + 0, second["lm_head.weight"])
    assert main(["export", str(folder), str(tmp_path / "whole"), "lora.export=merged"]) == 0
    assert_same(load_file(tmp_path / "whole/model.safetensors"), second)
    assert json.loads((tmp_path / "whole/preprocessor_config.json").read_text()) == {"of": "v2"}

    with pytest.raises(ValueError, match=r"cannot change model\.revision"):
        allowed_changes(folder, load_run(folder, ["model.revision=main"]))
    assert allowed_changes(folder, load_run(folder, [f"model.name={tmp_path}/whole", "model.revision=null"]))
    assert main(["preview", *arguments(f"model.name={NAME} model.revision=v3")]) == 1
    assert f"the revision v3 of {NAME} did not load" in capsys.readouterr().err


def test_a_models_own_code_runs_only_if_it_is_trusted(hub, run, arguments, tmp_path, capsys):
    hub("v2", has_code=True)
    pinned = f"model.name={NAME} model.revision=v2 train.steps=1"
    for command in (["train"], ["train", "--dry-run"], ["eval"]):
        words = [
            word
            for word in arguments(pinned)
            if command != ["eval"] or not word.startswith(("train", "rollout"))
        ]
        assert main([*command, *words]) == 1
        assert "set model.trust_remote_code=true" in capsys.readouterr().err
    assert not list((tmp_path / "modules").rglob("own.py"))

    run(f"{pinned} model.trust_remote_code=true eval.every=0")
    assert (tmp_path / "run/model/own.py").read_text() == CODE
    assert main(["eval", "--traceback", str(tmp_path / "run"), "eval.samples=0"]) == 0
    shutil.rmtree(tmp_path / "run/model")
    assert main(["export", "--traceback", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["auto_map"]["AutoConfig"] == "own.OwnConfig"


@pytest.mark.sweep
@pytest.mark.fresh_interpreters
def test_ranks_and_workers_load_a_revision_with_code(hub, arguments, tmp_path):
    hub("main"), hub("v2", has_code=True)
    settings = f"model.name={NAME} model.revision=v2 model.trust_remote_code=true mode=async max_staleness=0"
    finish(start("train", *arguments(f"{settings} train.steps=1 loss.kl_to_ref_coeff=0.1"), ranks=2))
    assert step_lines(tmp_path / "run")[0]["log_prob_gap"] < 1e-4
    assert (tmp_path / "run/model/own.py").exists()
