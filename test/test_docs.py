"""The examples in the README and the docs run, and the docs list what exists."""

import itertools
import re
import runpy
import shlex
import tomllib

import pytest
import torch
from helpers import ROOT
from runs import step_lines
from torchrl.envs import TransformedEnv

from torchrl_llm import LLMEnv, MCAdvantage, Reward, SyncLLMCollector, TransformersPolicy
from torchrl_llm.cli import main
from torchrl_llm.trainers import load_config
from torchrl_llm.trainers.config.loading import _KEY_TYPES, recipe_names

PAGES = sorted((ROOT / "docs").glob("*.md"))


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_readmes_pipeline_trains_the_real_model(smollm):
    (pipeline,) = examples(ROOT / "README.md")
    assert len(pipeline.splitlines()) <= 30
    assert "total_batches=40" in pipeline
    exec(pipeline.replace("total_batches=40", "total_batches=3"), names := {})
    assert (names["model"].model.norm.weight - smollm.model.norm.weight).abs().max() > 5e-6


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, model, tokenizer):
    env = LLMEnv(["a", "b"], tokenizer, group_size=4, prompts_per_batch=2, seed=0)
    env = TransformedEnv(env, Reward(lambda tokens: tokens[0]))
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=4, seed=0)
    collector = SyncLLMCollector(env, policy)
    names = {"model": model, "tokenizer": tokenizer, "env": env, "policy": policy, "collector": collector}
    names |= {"batch": MCAdvantage(4).inv(collector.next()), "optimizer": torch.optim.SGD(model.parameters())}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


def test_the_table_of_extras_has_all_that_are_for_users():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    table = (ROOT / "docs/getting-started.md").read_text().partition("| Extra |")[2].partition("\n\n")[0]
    listed = {name for row in table.splitlines()[2:] for name in re.findall("`(.+?)`", row.split("|")[1])}
    assert listed == extras.keys() - {"dev", "test-agents"}


def commands(page):
    blocks = "".join(re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", "")
    return [
        shlex.split(line, comments=True)[1:] for line in blocks.splitlines() if line.startswith("torchrl-llm")
    ]


def test_every_training_command_has_a_valid_config():
    shown = [
        list(itertools.takewhile(lambda word: not word.startswith("--"), words))
        for page in [ROOT / "README.md", *PAGES]
        for words in commands(page)
        if words[0] in ("train", "sft", "sample") and "-m" not in words
    ]
    assert len([load_config(words[1:]) for words in shown]) > 10


def test_the_walk_through_on_ones_own_data_runs(model_folder, tmp_path, monkeypatch):
    page = ROOT / "docs/data-and-rewards.md"
    for name, content in re.findall(r"`(\w+\.\w+)`:\n\n```\w+\n(.*?)```", page.read_text(), re.DOTALL):
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    for words in commands(page)[:2]:
        assert main([*words, f"model.name={model_folder}"]) == 0
    for line in step_lines(tmp_path / "runs/capitals"):
        assert line["reward"] == pytest.approx(line["reward/names_it"] + 0.01 * line["reward/brief"])


def test_the_config_page_is_what_the_schema_gives():
    page = runpy.run_path(str(ROOT / "docs/write_config_page.py"))["page"]()
    assert page == (ROOT / "docs/config.md").read_text(), "run make docs"
    assert set(re.findall(r"^\| `(.+?)`", page, re.MULTILINE)) == set(_KEY_TYPES)


def test_every_key_in_the_docs_exists():
    sections = "|".join({key.partition(".")[0] for key in _KEY_TYPES if "." in key})
    not_keys = {"loss.backward", "loss.prepare", "loss.policy_version", "run.json", "ray.init", "train.jsonl"}
    not_keys |= {"rollout.batch", "model.mismatched"}
    for page in PAGES:
        for key in set(re.findall(rf"`((?:{sections})\.\w+)", page.read_text())) - not_keys:
            assert any(known == key or known.startswith(f"{key}.") for known in _KEY_TYPES), page


def test_every_recipe_is_documented():
    text = (ROOT / "docs/getting-started.md").read_text()
    assert all(f"`{word}`" in text for name in recipe_names() for word in name_parts(name))


def name_parts(recipe):
    match = re.fullmatch(r"gpu/(\w+)-(.+)-(\w+)", recipe)
    return match.groups() if match else [recipe]


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("sota-implementations/*/README.md"), *PAGES])
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
