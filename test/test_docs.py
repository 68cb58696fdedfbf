"""The examples in the README and the docs run, and the docs list what exists."""

import re

import pytest
import torch
from helpers import ROOT
from torchrl.envs import TransformedEnv

from torchrl_llm import LLMEnv, MCAdvantage, Reward, SyncLLMCollector, TransformersPolicy
from torchrl_llm.trainers._config_files import _KEY_TYPES, recipe_names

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


def test_every_config_key_and_recipe_is_documented():
    table = [line for line in (ROOT / "docs/config.md").read_text().splitlines() if line.startswith("| `")]
    assert {key for line in table for key in re.findall(r"`(.+?)`", line.split("|")[1])} == set(_KEY_TYPES)
    assert all(f"`{name}`" in (ROOT / "docs/training.md").read_text() for name in recipe_names())


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("sota-implementations/*/README.md"), *PAGES])
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
