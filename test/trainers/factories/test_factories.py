"""From a config to its parts, where a wrong guess would go unnoticed."""

import copy

import pytest
from runs import metrics
from scripted import scripted_policy
from torchrl.envs import TransformedEnv

from torchrl_llm import GRPOLoss, LLMEnv, SyncLLMCollector
from torchrl_llm.cli import main
from torchrl_llm.trainers import Config, load_config, load_run, parts
from torchrl_llm.trainers.learner import _OF_THE_RUN
from torchrl_llm.utils.processes import visible_gpus

OBJECTIVES = """
from torchrl_llm import policy_objective

def shadowing(log_prob, old_log_prob, advantage):
    return -log_prob * advantage, {"accuracy": advantage}

@policy_objective(aggregation="fixed_length")
def unnormalised(log_prob, old_log_prob, advantage):
    return -log_prob * advantage
"""


@pytest.fixture
def objectives(tmp_path):
    (tmp_path / "objectives.py").write_text(OBJECTIVES)
    return tmp_path / "objectives.py"


def test_another_task_does_not_inherit_the_demos_short_responses():
    assert load_config(["task=gsm8k"]) == Config(task="gsm8k")
    assert load_config(["task=demo"]) == load_config(["seed=0"]) == load_config(["demo"]) != Config()


def test_a_column_named_outright_may_differ_from_the_usual_name_in_case_alone(run, tmp_path):
    (tmp_path / "mine.csv").write_text("Prompt,Answer\n" + "".join(f"p{n},{n}\n" for n in range(9)))
    steps = run(f"data.train={tmp_path}/mine.csv data.prompt_column=Prompt data.answer_column=Answer")
    assert all("accuracy" in line for line in steps)


def test_a_built_in_name_is_not_taken_for_a_folder_beside_the_run(run, tmp_path, monkeypatch):
    (tmp_path / "grpo").mkdir()
    monkeypatch.chdir(tmp_path)
    run("train.steps=1 reward=rewards.py:low")
    monkeypatch.chdir(tmp_path / "grpo")
    config = load_run(tmp_path / "run")
    assert (config.loss.objective, config.reward) == ("grpo", f"{tmp_path}/rewards.py:low")


def test_the_fixed_length_is_the_longest_response_for_any_objective_that_asks(objectives):
    for objective, length in [("dr_grpo", 16), (f"{objectives}:unnormalised", 16), ("dapo", None)]:
        assert (
            parts.loss_options(load_config([f"loss.objective={objective}"]), None)["fixed_length"] == length
        )


def test_an_objectives_metric_cannot_replace_one_of_the_runs(run, objectives, tmp_path, model):
    with pytest.raises(ValueError, match="cannot be named 'accuracy'"):
        run(f"loss.objective={objectives}:shadowing")
    run("replay.enabled=true rethink.enabled=true data.max_prompt_tokens=999 train.steps=2")
    logged = {name for line in metrics(tmp_path / "run") for name in line}
    assert not [name for name in logged - set(GRPOLoss(model).out_keys) if not _OF_THE_RUN.fullmatch(name)]


def test_the_trained_model_cannot_be_its_own_reference(model):
    with pytest.raises(ValueError, match="the KL would stay 0"):
        GRPOLoss(model, kl_to_ref_coeff=0.1, ref_model=model)
    assert "kl_to_ref" in GRPOLoss(model, kl_to_ref_coeff=0.1, ref_model=copy.deepcopy(model)).out_keys


def test_a_response_that_ends_on_the_last_allowed_turn_is_not_truncated(tokenizer):
    changes = "rethink.enabled=true rethink.max_rounds=5 rollout.max_turns=2 scoring.timeout=null"
    prompts = [{"prompt": "3 + 4?", "answer": "7"}]
    transforms = parts.make_transforms(load_config(changes.split()), prompts)
    env = TransformedEnv(LLMEnv(prompts, tokenizer), transforms)
    batch = SyncLLMCollector(env, scripted_policy(tokenizer, [["8", "7"]])).next()
    ending = [batch["next", key].flatten().tolist() for key in ("terminated", "truncated", "reward")]
    assert ending == [[False, True], [False, False], [0, 1]]


def test_gpus_are_numbered_among_those_that_a_scheduler_gave(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus("1,2") == "1,2"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,GPU-a")
    assert [visible_gpus(entry) for entry in ("0", "1, 2", "GPU-b")] == ["4", "6,GPU-a", "GPU-b"]
    with pytest.raises(ValueError, match="there is no GPU 3"):
        visible_gpus("3")


@pytest.mark.parametrize(
    ("key", "value"), [("train.lr", "0.1"), ("data.order", "pass_rate"), ("callbacks", "[]")]
)
def test_score_refuses_a_key_that_only_training_reads(capsys, key, value):
    assert main(["score", "gsm8k", "responses.jsonl", f"{key}={value}"]) == 1
    assert f"{key} has no effect outside training" in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["mode=async", "run.dir=elsewhere"])
def test_score_says_that_it_ignores_a_key_that_it_has_always_accepted(capsys, tmp_path, setting):
    (file := tmp_path / "responses.jsonl").write_text('{"prompt": "2 + 2?", "response": "4", "answer": "4"}')
    assert main(["score", "gsm8k", str(file), setting]) == 0
    assert f"{setting.partition('=')[0]} has no effect outside training" in capsys.readouterr().err
