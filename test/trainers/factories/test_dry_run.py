"""Mistakes are found before the weights load, which for a large model takes minutes."""

import importlib.util
import shutil
import sys

import pytest
import torch
from torchrl.envs import TransformedEnv
from transformers import Qwen2Config

from torchrl_llm import LLMEnv, PromptTemplate
from torchrl_llm.cli import evaluate, main
from torchrl_llm.tasks import shapes
from torchrl_llm.trainers import load_config, parts
from torchrl_llm.trainers.factories.dry_run import try_transforms
from torchrl_llm.trainers.factories.expected_memory import expected_memory

FUNCTIONS = """
import random

DRAWN = random.random()

def greedy(response, colour):
    return 0

def drawn(response):
    return DRAWN

class Game:
    def __init__(self):
        open("begun", "w").close()
"""


@pytest.fixture
def config_of(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return lambda changes: load_config(arguments(changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("loss.objective=ppo", "must be one of grpo"),
        ("loss.objective=none.py:f loss.aggregation=token_mean", "there is no file"),
        ("loss.options.clip_lwo=0.1", "the nearest is 'clip_low'"),
        ("loss.options.clip_low=-1", "clip_low must be"),
        ("loss.aggregation=sum", "aggregation must be one of"),
        ("loss.fixed_length=3", "fixed_length has no effect"),
        ("loss.correction.enabled=true loss.correction.level=group", "level must be one of"),
        ("reward=mine.py:greed", "did you mean 'greedy'"),
        ("reward=mine.py:greedy", "colour"),
        ("scoring.weights.style=1", "weights names ['style']"),
        ("tools=[none.py:f]", "there is no file"),
        ("interaction=mine.py:Gmae", "did you mean 'Game'"),
        ("rethink.enabled=true rethink.when=none.py:f", "there is no file"),
        ("rethink.enabled=true rethink.role=user loss.likelihood_coeff=1", "needs loss.likelihood_coeff=0"),
        ("prompt.template={topic}", "the template has {topic}"),
        ("prompt.chat_options.enable_thinking=false", "nor a switch of this chat template"),
        ("data.max_prompt_tokens=1", "every prompt is longer"),
        ("rollout.device=gpu9", "rollout.device=gpu9 is not available"),
        ("loss.kl_to_ref_coeff=1 model.reference_device=gpu9", "reference_device=gpu9 is not available"),
        pytest.param(
            "rollout.backend=vllm",
            "torchrl_llm[vllm]",
            marks=pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is here"),
        ),
    ],
)
@pytest.mark.usefixtures("config_of")
def test_a_mistake_is_found_without_the_weights(changes, message, arguments, monkeypatch, capsys):
    monkeypatch.setattr(parts, "load_model", lambda config: pytest.fail("the model was loaded"))
    assert main(["train", *arguments(changes)]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("changes", "module", "package", "extra"),
    [
        ("lora.enabled=true model.load_in_4bit=true", "bitsandbytes", "bitsandbytes", "4bit"),
        ("teacher.name={} teacher.load_in_4bit=true", "bitsandbytes", "bitsandbytes", "4bit"),
        ("mode=async ray.enabled=true", "ray", "ray", "ray"),
        ("task=shapes", "PIL", "pillow", "vision"),
    ],
)
def test_a_missing_extra_is_found_without_the_weights(
    changes, module, package, extra, flags, model_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(parts, "load_model", lambda config: pytest.fail("the model was loaded"))
    shapes._generate.cache_clear()  # Another test may have drawn the pictures.
    monkeypatch.setitem(sys.modules, module, None)
    settings = f"{changes.format(model_folder)} model.name={model_folder} run.dir={tmp_path}/run"
    assert main(["train", *flags, *settings.split()]) == 1
    assert f'the package {package}: run pip install "torchrl_llm[{extra}]"' in capsys.readouterr().err


@pytest.mark.parametrize("key", ["agent", "loss.objective", "reward"])
@pytest.mark.parametrize(
    ("line", "message"),
    [("import no_such_module", "No module named 'no_such_module'"), ("{}['size']", "KeyError('size')")],
)
def test_an_error_as_a_users_file_loads_names_the_file_and_the_line(
    key, line, message, arguments, tmp_path, capsys
):
    (file := tmp_path / "broken.py").write_text(f"import os\n{line}\n")
    assert main(["train", *arguments(f"{key}={file}:f scoring.timeout=60")]) == 1
    assert capsys.readouterr().err == f"error: {message} (while loading {file}, line 2)\n"


@pytest.mark.usefixtures("config_of")
def test_evaluation_finds_a_wrong_reward_without_the_weights(monkeypatch, capsys):
    monkeypatch.setattr(evaluate, "load_model", lambda config: pytest.fail("the model was loaded"))
    assert main(["eval", "reward=mine.py:greedy"]) == 1
    assert "colour" in capsys.readouterr().err


def test_a_run_with_a_likelihood_term_can_be_asked_to_rethink_by_the_user(run, tmp_path):
    run("train.steps=1 rethink.enabled=true loss.likelihood_coeff=0.1")
    assert main(["eval", str(tmp_path / "run"), "rethink.role=user", "eval.rethink=blind"]) == 0


def test_no_game_is_begun(config_of, tmp_path):
    config = config_of("interaction=mine.py:Game")
    parts.rehearse(config, parts.load_splits(config)[0])
    assert not (tmp_path / "begun").exists()


def test_what_a_users_file_draws_as_it_loads_follows_the_seed(config_of, run, tmp_path):
    (tmp_path / "twin.py").write_text(FUNCTIONS)
    first, second = (run(f"train.steps=1 reward={name}.py:drawn", name) for name in ("mine", "twin"))
    assert first[0]["reward"] == second[0]["reward"]


def test_half_a_surrogate_pair_in_a_column_of_the_template_names_its_prompt(tokenizer):
    prompts = [{"prompt": f"q{n}", "answer": "7", "note": "\ud83d" * (n == 8)} for n in range(9)]
    try_transforms(load_config(), prompts)
    with pytest.raises(ValueError, match=r"prompt 9 \('q8'\): the column 'note' has half of a surrogate"):
        try_transforms(load_config(["prompt.template={note} {prompt}"]), prompts)
    env = LLMEnv(prompts, tokenizer, prompts_per_batch=9)
    with pytest.raises(ValueError, match="prompt 9: the column 'note' has half of a surrogate"):
        TransformedEnv(env, PromptTemplate("{note} {prompt}")).reset()


def test_a_dry_run_shows_a_7b_models_memory_from_its_config_alone(arguments, model_folder, tmp_path, capsys):
    folder = shutil.copytree(model_folder, tmp_path / "7b", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    Qwen2Config(**sizes, num_attention_heads=28, num_key_value_heads=4).save_pretrained(folder)
    changes = "loss.kl_to_ref_coeff=0.1 train.micro_batch_tokens=4096"
    assert main(["train", "--dry-run", "--ranks=4", *arguments(changes), f"model.name={folder}"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    # Qwen2.5-7B has 7.62 billion parameters, so a quarter of them in fp32 takes 7.1 GiB.
    assert "4 ranks: weights 7.1 GiB gradients 7.1 GiB optimiser state 14.2 GiB reference model 7.1" in output
    assert "a pass of 4,096 tokens" in output and "No mistake" in output and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--dry-run loss.objective=ppo", "must be one of grpo"),
        ("--dry-run prompt.template={topic}", "the template has {topic}"),
        ("--dry-run lora.enabled=true lora.targets=[q_prj]", "does not fit"),
        ("--dry-run --ranks=2 lora.enabled=true model.load_in_4bit=true", "several ranks"),
        ("--dry-run --ranks=2 model.device=cpu:0", "a numbered model.device"),
        ("--dry-run --ranks=2 loss.kl_to_ref_coeff=1 model.reference_device=cpu", "under torchrun"),
        ("--dry-run --ranks=2 rollout.backend=vllm", "vLLM needs mode=async"),
        ("--dry-run --ranks=2 rollout.backend=vllm vllm.servers=1 vllm.transfer=ipc", "every rank to send"),
        ("--dry-run --ranks=0", "--ranks"),
        ("--dry-run -m", "does not go with"),
        ("--ranks=2", "with torchrun"),
    ],
)
def test_a_dry_run_finds_mistakes(words, message, arguments, capsys):
    assert main(["train", *arguments(words)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "changes", ["", "lora.enabled=true model.precision=bf16", "lora.enabled=true model.load_in_4bit=true"]
)
def test_the_expected_weights_and_gradients_are_those_of_the_loaded_model(changes, config_of, capsys):
    config = config_of(changes)
    parts.rehearse(config, parts.load_splits(config)[0])
    assert capsys.readouterr().out.startswith("The learner should need")
    weights, expected = list(parts.load_model(config)[0].parameters()), expected_memory(config, 1).parts
    scales = [one.quant_state.absmax for one in weights if one.dtype == torch.uint8]
    assert expected["weights"] == sum(one.nbytes for one in weights + scales)
    assert expected["gradients"] == sum(one.nbytes for one in weights if one.requires_grad)


def test_without_a_limit_the_expected_pass_is_a_default_micro_batch_and_not_one_short_row(arguments, capsys):
    assert main(["train", "--dry-run", *arguments()]) == 0
    assert "a pass of 1,024 tokens" in capsys.readouterr().out
