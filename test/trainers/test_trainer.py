import importlib.util
import json
import runpy
import sys

import pytest
import torch
from helpers import ROOT, groups, stack, tiny_model
from loss_cases import OBJECTIVES
from runs import ON_A_CPU, metrics, same_weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchrl_llm import GRPOLoss, policy_objective
from torchrl_llm.cli import main
from torchrl_llm.trainers import Learner, load_config, parts, train
from torchrl_llm.trainers.config.loading import recipe_names
from torchrl_llm.trainers.factories import model as factory
from torchrl_llm.trainers.logs.terminal import Display


def test_a_run_leaves_its_folder_and_shows_its_progress(run, tmp_path, model_folder, capsys):
    steps = run("scoring.timeout=30")
    folder = tmp_path / "run"
    assert {path.name for path in folder.iterdir()} - {"run.lock"} == {
        *("config.yaml", "run.json", "metrics.jsonl", "rollouts", "checkpoints", "report.html", "model"),
        *("evaluations", "alerts.jsonl"),
    }
    assert all(0.5 < line["prefix_saved_share"] < 1 for line in steps)
    assert all(
        line["seconds"]
        == pytest.approx(sum(line[f"seconds/{phase}"] for phase in ("rollout", "update", "sync")))
        for line in steps
    )
    assert json.loads((folder / "run.json").read_text())["format"] == 2
    assert [(line["step"], line["policy_age"]) for line in steps] == [(1, 0), (2, 0), (3, 0)]
    assert all(line["log_prob_gap"] < 1e-5 and line["reward/low"] == line["reward"] for line in steps)
    assert [line["step"] for line in metrics(folder) if "eval/accuracy" in line] == [0, 3]
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert AutoTokenizer.from_pretrained(folder / "model").chat_template
    assert not same_weights(folder / "model", model_folder)
    shown = capsys.readouterr().out
    assert f"cut off, reward {metrics(folder)[-1]['eval/reward']:.3f}" in shown
    assert all(
        text in shown
        for text in ("Before training: accuracy", "step 3/3  reward", "tokens/s", "left", "After step 3")
    )
    with pytest.raises(FileExistsError, match="never overwritten"):
        run()


@pytest.mark.parametrize(
    "changes",
    [
        *(f"loss.objective={name}" for name in OBJECTIVES),
        "replay.enabled=true loss.correction.enabled=true",
        "train.epochs=2 train.updates_per_epoch=3 loss.kl_to_ref_coeff=0.01 scoring.kl_coeff=0.001",
    ],
)
def test_a_tiny_model_learns(run, changes):
    rewards = [line["reward"] for line in run(f"train.steps=35 train.lr=1e-2 eval.every=0 {changes}")]
    assert sum(rewards[-3:]) / 3 > 0.85 > 0.65 > rewards[0]


def test_a_seed_repeats_a_run_whatever_is_evaluated_in_between(run, tmp_path):
    for name, changes in [("a", ""), ("b", "eval.every=1"), ("c", "seed=1")]:
        run(changes, name)
    assert [line["step"] for line in metrics(tmp_path / "b") if "eval/accuracy" in line] == [0, 1, 2, 3]
    assert same_weights(tmp_path / "a/model", tmp_path / "b/model")
    assert not same_weights(tmp_path / "a/model", tmp_path / "c/model")


def test_unrelated_micro_batch_sizes_give_the_same_run(run):
    common = "loss.kl_to_ref_coeff=0.1 loss.correction.enabled=true train.updates_per_epoch=2 train.lr=1e-4 "
    sizes = "rollout.micro_batch_size=5 train.micro_batch_size=3 train.forward_micro_batch_tokens=70"
    for plain, split in zip(run(common, "a"), run(common + sizes, "b"), strict=True):
        assert plain["reward"] == split["reward"]
        assert plain["grad_norm"] == pytest.approx(split["grad_norm"], rel=1e-3)


def test_the_script_trains_exactly_as_the_command_does(run, arguments, tmp_path, monkeypatch):
    changes = "replay.enabled=true loss.kl_to_ref_coeff=0.1 scoring.kl_coeff=0.01 train.weight_decay=0.1"
    run(changes, "command")
    monkeypatch.setattr(sys, "argv", ["grpo-sync.py", *arguments(changes, "script")])
    runpy.run_path(str(ROOT / "sota-implementations/grpo/grpo-sync.py"), run_name="__main__")
    assert same_weights(tmp_path / "command/model", tmp_path / "script/model")


# These bring their own prompts or servers, and test/tasks/adapters runs them. test_image_runs.py runs shapes.
OF_ADAPTERS = {"mcp", "openenv", "reasoning_gym", "textarena", "trl_environment"}


@pytest.mark.parametrize("recipe", sorted(set(recipe_names()) - {*OF_ADAPTERS, "instructions", "shapes"}))
def test_every_recipe_runs_with_a_tiny_model(run, recipe):
    changes = "rollout.max_new_tokens=16 data.max_prompt_tokens=null train.steps=2"
    if recipe.startswith("gpu/"):  # real_vllm/test_recipes.py keeps the engine.
        changes += f" {ON_A_CPU} rollout.backend=transformers vllm.servers=0"
    steps = run(changes, recipe=recipe)
    assert all(line["grad_norm"] > 0 and "accuracy" in line for line in steps)


def test_every_epoch_trains_on_every_episode_once(arguments):
    config = load_config(arguments("train.steps=1 train.epochs=2 train.updates_per_epoch=3"))
    made, seen = parts.make_parts(config), []
    backward = made["loss"].backward
    made["loss"].backward = lambda batch: seen.append(batch["episode_id"].tolist()) or backward(batch)
    line = metrics(train(config, **made))[1]
    assert [len(part) for part in seen] == [5, 5, 6] * 2
    assert len({*seen[0], *seen[1], *seen[2]}) == len({*seen[3], *seen[4], *seen[5]}) == 16
    assert (line["updates"], made["collector"].policy_version) == (6, 1)
    assert line["log_prob_gap"] < 1e-5 < line["kl_to_inference"]


def test_dynamic_sampling_refills_the_batch_within_its_bound(run):
    steps = run("advantage.drop_flat_groups=true advantage.max_refills=9", reward="rarely")
    assert all(line["episodes"] >= 16 and line["scored_tokens"] > 3 * line["episodes"] for line in steps)
    assert any(line["refills"] for line in steps)
    bounded = run("advantage.drop_flat_groups=true advantage.max_refills=0", "bounded", reward="rarely")
    assert all(line["refills"] == 0 and line["episodes"] == 16 * (1 - line["flat_share"]) for line in bounded)


def test_replay_fills_the_place_of_flat_groups_and_says_so(run):
    steps = run("replay.enabled=true replay.max_age=2 train.steps=6", reward="rarely")
    assert all(line["episodes"] == 16 and line["replay/share"] == line["flat_share"] for line in steps[1:])
    assert {1 <= line["replay/age"] <= 2 for line in steps[1:] if line["replay/share"]} == {True}
    assert all(line["policy_age"] == 0 and line["log_prob_gap"] < 1e-5 for line in steps)


@pytest.mark.parametrize("replay", ["false", "true"])
def test_a_run_whose_groups_are_all_dropped_stops_with_the_cause(run, replay):
    with pytest.raises(RuntimeError, match=r"10 steps in a row.*100% of groups were flat"):
        run(
            f"advantage.drop_flat_groups=true advantage.max_refills=0 train.steps=99 replay.enabled={replay}",
            reward="constant",
        )


def test_all_flat_batches_change_nothing(run, tmp_path, model_folder):
    assert all("log_prob_gap" not in line and line["grad_norm"] == 0 for line in run(reward="constant"))
    assert same_weights(tmp_path / "run/model", model_folder)


@pytest.mark.parametrize("changes", ["", "rollout.prompts=1 eval.every=0"])
def test_a_reward_that_always_fails_stops_the_run_with_the_cause(arguments, capsys, changes):
    assert main(["train", *arguments(changes, reward="broken")]) == 1
    assert "'broken' raised KeyError: 'the cause'" in capsys.readouterr().err
    assert main(["train", *arguments(changes)]) == 0  # The folder is free for the corrected command.


def test_an_interrupted_run_keeps_its_model(arguments, tmp_path, model_folder):
    def interrupt():
        if made["collector"].policy_version == 2:
            raise KeyboardInterrupt

    config = load_config(arguments())
    made = parts.make_parts(config)
    made["collector"].pre_collect_hook = interrupt
    with pytest.raises(KeyboardInterrupt):
        train(config, **made)
    assert not same_weights(tmp_path / "run/model", model_folder)


def test_held_out_prompts_are_never_trained_on(arguments, tmp_path):
    for changes in ("", f"data.eval={tmp_path}/prompts.jsonl"):
        training, held_out = parts.load_splits(load_config(arguments(changes)))
        assert (len(training), len(held_out)) == (16, 4)
        assert not {prompt["prompt"] for prompt in training} & {prompt["prompt"] for prompt in held_out}


def test_a_bf16_checkpoint_is_trained_in_fp32(model, tokenizer, tmp_path):
    model.bfloat16().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    weight = parts.load_model(load_config([f"model.name={tmp_path}"]))[0].model.norm.weight.data
    for _ in range(100):
        weight -= 1e-4
    assert weight[0].item() == pytest.approx(0.99, abs=1e-4)


def test_a_models_text_cannot_drive_the_terminal(capsys):
    Display(1).say("[bold]a\x1b[2J\n:smile:")
    assert capsys.readouterr().out == "[bold]a\\x1b[2J\\n:smile:\n"


def test_evaluation_rethinks_only_when_asked_and_says_when_it_saw_the_answer(run, tmp_path, capsys):
    common = "train.steps=1 rethink.enabled=true rethink.probability=0.5"
    common += f" rethink.when={tmp_path}/rewards.py:always"
    for mode, turns in [("never", 1), ("blind", 2), ("with_answer", 2)]:
        (step,) = run(f"{common} eval.rethink={mode}", mode)
        assert 0 < step["rethought_share"] == step["turns"] - 1 < 1
        assert step["log_prob_gap"] < 1e-5
        last = metrics(tmp_path / mode)[-1]
        assert last["eval/turns"] == turns
        assert (
            ("eval/saw_answer" in last)
            == ("see the answer" in capsys.readouterr().out)
            == (mode == "with_answer")
        )


def test_a_scripts_own_evaluation_cannot_see_the_answer_unasked(arguments):
    made = parts.make_parts(load_config(arguments("rethink.enabled=true eval.rethink=with_answer")))
    with pytest.raises(ValueError, match="can see the answer"):
        train(load_config(arguments()), **made)


def test_an_interaction_and_tools_train_from_the_config(run, tmp_path):
    changes = f"interaction={tmp_path}/rewards.py:Echo tools=calculator rollout.max_turns=3"
    steps = run(f"{changes} reward=null scoring.timeout=60")
    assert all(1 < line["turns"] <= 3 and line["reward"] == line["reward/interaction"] for line in steps)
    assert all(line["log_prob_gap"] < 1e-5 for line in steps)


def test_a_csv_with_named_columns_trains_on_several_weighted_rewards(run, tmp_path):
    (tmp_path / "mine.csv").write_text(
        "Text;label\r\n" + "".join(f"t{index};00{index}\r\n" for index in range(9))
    )
    data = f"data.train={tmp_path}/mine.csv data.prompt_column=Text data.answer_column=label"
    rewards = f"reward={tmp_path}/rewards.py:low,{tmp_path}/rewards.py:by_label scoring.weights.by_label=2"
    for line in run(f"{data} {rewards}"):
        assert line["reward"] == pytest.approx(line["reward/low"] + 2 * line["reward/by_label"])


def test_prompts_without_answers_need_a_reward_and_then_have_no_accuracy(run, tmp_path, capsys):
    (tmp_path / "open.csv").write_text("prompt\na\nb\nc\nd\n")
    with pytest.raises(ValueError, match=r"open\.csv, prompt 1: it has no answer"):
        run(f"data.train={tmp_path}/open.csv reward=null")
    assert "accuracy" not in run(f"data.train={tmp_path}/open.csv")[0]
    assert "there is no accuracy" in capsys.readouterr().err


@pytest.mark.parametrize("lora", ["false", "true"])
def test_separate_copies_for_sampler_and_reference_give_the_same_run(run, lora):
    common = f"lora.enabled={lora} loss.kl_to_ref_coeff=0.1 scoring.kl_coeff=0.01 train.lr=1e-2 "
    for shared, apart in zip(
        run(common, "a"), run(common + "rollout.device=cpu model.reference_device=cpu", "b"), strict=True
    ):
        assert (shared["reward"], shared["kl_to_ref"]) == pytest.approx(
            (apart["reward"], apart["kl_to_ref"]), abs=1e-6
        )
        assert apart["log_prob_gap"] < 1e-5
    assert apart["kl_to_ref"] > 1e-4


@pytest.mark.parametrize(
    ("decay", "factors"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_the_rate_warms_up_and_decays(run, decay, factors):
    steps = run(f"train.steps=5 train.warmup_steps=2 train.decay={decay} train.lr=0.01 eval.every=0")
    assert [line["lr"] / 0.01 for line in steps] == pytest.approx([0.5, 1, *factors])


def test_the_gradient_is_clipped_before_it_is_applied(arguments):
    config = load_config(arguments("train.max_grad_norm=0.01 eval.every=0"))
    made, norms = parts.make_parts(config), []
    gradients = lambda: [parameter.grad for parameter in made["loss"].model.parameters()]  # noqa: E731
    made["optimizer"].register_step_pre_hook(
        lambda *_: norms.append(float(torch.nn.utils.get_total_norm(gradients())))
    )
    assert all(line["grad_norm"] > 0.1 for line in metrics(train(config, **made)))
    assert norms == pytest.approx([0.01] * 3, rel=1e-3)


def test_a_gradient_that_is_not_finite_is_skipped_and_three_in_a_row_stop_the_run(arguments, tmp_path):
    config = load_config(arguments("train.steps=9 eval.every=0"))
    made = parts.make_parts(config)
    made["loss"].model.model.norm.weight.register_hook(
        lambda gradient: gradient * (1 if made["collector"].policy_version in (0, 3) else torch.nan)
    )
    with pytest.raises(FloatingPointError, match="3 gradients in a row"):
        train(config, **made)
    assert [line["skipped_updates"] for line in metrics(tmp_path / "run")] == [0, 1, 2, 2, 3, 4]
    assert all(
        weight.isfinite().all() for weight in load_file(tmp_path / "run/model/model.safetensors").values()
    )


@pytest.mark.parametrize(
    ("phase", "setting"),
    [
        ("_backend", "rollout.micro_batch_size"),
        ("prepare", "train.forward_micro_batch_tokens"),
        ("backward", "train.micro_batch_tokens"),
    ],
)
def test_running_out_of_memory_names_the_setting_to_lower(arguments, phase, setting):
    config = load_config(arguments("train.epochs=2 eval.every=0"))
    made = parts.make_parts(config)
    owner = made["collector"].policy if phase == "_backend" else made["loss"]
    setattr(owner, phase, lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(torch.OutOfMemoryError, match=f"lower {setting}"):
        train(config, **made)


@pytest.mark.parametrize(
    ("load", "greedy"), [(factory.load_whole, "read_model"), (factory.load_sharded, "shard_model")]
)
def test_running_out_of_memory_while_loading_names_what_saves_memory(arguments, monkeypatch, load, greedy):
    monkeypatch.setattr(factory, greedy, lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    monkeypatch.setattr(factory, "join_ranks", lambda device: None)
    monkeypatch.setattr(factory, "of_leader", lambda value: value)
    with pytest.raises(torch.OutOfMemoryError, match=r"loading the model: set lora\.enabled"):
        load(load_config(arguments()), torch.device("cpu"))


def test_a_temperature_for_greedy_evaluations_brings_a_warning(arguments):
    with pytest.warns(UserWarning, match=r"eval\.temperature has no effect"):
        parts.rehearse(load_config(arguments("eval.temperature=0.3")), [{"prompt": "q", "answer": "1"}])


@pytest.mark.parametrize("source", ["", "checkpoints/step-000003"])
def test_a_runs_own_weights_are_not_passed_off_as_4_bit_ones(finished_run, source):
    with pytest.raises(ValueError, match=r"model\.load_in_4bit has no effect.*torchrl-llm eval"):
        main(["eval", "--traceback", str(finished_run() / source), "model.load_in_4bit=true"])


def test_a_replay_buffer_that_turns_overflow_is_named_and_not_refilled(run, tmp_path, capsys):
    turns = f"interaction={tmp_path}/rewards.py:Echo rollout.max_turns=4 rollout.prompts=4 train.steps=1"
    (line,) = run(f"{turns} eval.every=0 replay.enabled=true replay.capacity=16")
    assert line["turns"] > 1 and line["refills"] == 0
    assert "overwritten before any draw" in "".join(capsys.readouterr())


def test_an_objectives_own_metric_counts_the_updates_that_skipped_the_model(arguments):
    @policy_objective(skip_zero_advantage=True)
    def counting(log_prob, old_log_prob, advantage):
        return -advantage * log_prob, {"hit": (advantage != 0).float()}

    config, model = load_config(arguments("train.updates_per_epoch=4")), tiny_model()
    rows = groups(4, size=1)
    for index, one in enumerate(rows):
        one.update({("log_probs", "response"): torch.full((6,), -5.5), "advantage": float(index == 0)})
        one["group_id"] = one["episode_id"] = index
    learner = Learner(config, GRPOLoss(model, objective=counting), torch.optim.SGD(model.parameters()))
    assert learner.update(stack(rows), 1, version=0)["hit"] == 0.25


def test_an_import_that_fails_names_its_first_cause(arguments, monkeypatch, capsys):
    def fail(*_):
        raise ImportError("Could not import module 'Model'") from RuntimeError("operator nms does not exist")

    monkeypatch.setattr(factory, "read_model", fail)
    assert main(["train", *arguments()]) == 1
    assert "'Model' (RuntimeError: operator nms does not exist)" in capsys.readouterr().err


def test_a_sampler_that_misses_its_updates_is_reported_at_once(arguments, capsys):
    config = load_config(arguments("rollout.device=cpu train.lr=1e-2 eval.every=0"))
    made = parts.make_parts(config)
    made["collector"].policy._load = lambda weights: None
    train(config, **made)
    before, after = capsys.readouterr().out.split("far above what float32 explains", 1)
    assert ("step 1/3" in before, "step 2/3" in before, "missed a weight update" in after) == (
        True,
        False,
        True,
    )


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_without_vllm_the_error_gives_the_install_command(run):
    with pytest.raises(ImportError, match=r'pip install "torchrl_llm\[vllm\]"'):
        run("rollout.backend=vllm")


def test_a_run_reaches_the_loggers_its_rollouts_and_its_report(arguments, tmp_path):
    from torchrl.record.loggers import CSVLogger

    config = load_config([*arguments("log.tensorboard=true log.groups=3"), "prompt.system=${x} <script>"])
    folder = train(config, **parts.make_parts(config), loggers=[CSVLogger("mine", str(tmp_path))])
    logged = [line.split(",") for line in (tmp_path / "mine/scalars/reward.csv").read_text().splitlines()]
    expected = [(line["step"], line["reward"]) for line in metrics(folder) if "reward" in line]
    assert [(int(step), float(value)) for step, value in logged] == expected
    assert list((folder / "tensorboard").glob("events*"))
    groups = [json.loads(line) for line in (folder / "rollouts/step-000002.jsonl").read_text().splitlines()]
    assert len(groups) == 3 and "${x} <script>" in groups[0]["prompt"]
    advantages = [sample["advantage"] for sample in groups[0]["samples"]]
    assert sum(advantages) == pytest.approx(0, abs=1e-5) and any(advantages)
    assert "${x} <script>" not in (folder / "report.html").read_text()
