"""Runs of the command with a teacher."""

import json
import shutil

import pytest
import torch
from helpers import tiny_model
from runs import finish, metrics, same_weights, start, step_lines, without_times
from safetensors.torch import load_file
from teacher_server import serving
from vision_models import save_vlm, tiny_vlm, write_prompts

from torchrl_llm import TeacherPrompt
from torchrl_llm.cli import main
from torchrl_llm.trainers import load_config, parts
from torchrl_llm.trainers.factories.expected_memory import expected_memory
from torchrl_llm.trainers.factories.model import find_device
from torchrl_llm.trainers.factories.sampler.survey import needs_of
from torchrl_llm.trainers.report.curves import read_series
from torchrl_llm.trainers.report.summaries import without_idle_metrics

ALONE = "reward=null rollout.group_size=1 rollout.prompts=8 "


def save_teacher(folder, tokenizer, seed=1, **options):
    """It prefers four tokens, which a student can learn in a few steps."""
    model = tiny_model("phi", seed=seed, initializer_range=0.05, **options)
    model.lm_head.bias.data[10:14] = 6
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@pytest.fixture
def taught(tmp_path, tokenizer, arguments):
    save_teacher(tmp_path / "teacher", tokenizer)
    return f"teacher.name={tmp_path}/teacher "


@pytest.fixture
def unanswered(tmp_path):
    (tmp_path / "bare.jsonl").write_text("\n".join(json.dumps({"prompt": f"q{n}"}) for n in range(20)))
    return f"data.train={tmp_path}/bare.jsonl "


def kl(lines):
    return [line["kl_to_teacher"] for line in lines]


def test_a_teacher_alone_needs_no_reward_no_answers_and_no_group(run, taught, unanswered, tmp_path, capsys):
    lines = run(taught + ALONE + unanswered + "loss.distill_estimator=full train.steps=20 train.lr=3e-2")
    assert kl(lines)[-1] < kl(lines)[0] / 2 and all(line["log_prob_gap"] < 1e-5 for line in lines)
    shown = capsys.readouterr().out
    assert "step 20/20  KL to teacher " in shown and "After step 20: no reward on 4 held-out prompts" in shown
    assert "equal rewards" not in shown
    shutil.rmtree(tmp_path / "teacher")  # Only training needs it.
    assert main(["eval", str(tmp_path / "run"), "--traceback"]) == 0


def test_with_rewards_the_two_add(run, taught, capsys):
    (plain,) = run("train.steps=1", "plain")
    (both,), (double,) = (run(f"{taught} train.steps=1 loss.distill_coeff={n}", f"by{n}") for n in (1, 2))
    assert both["reward"] == plain["reward"] and both["kl_to_teacher"] == double["kl_to_teacher"] > 0.1
    assert double["loss_kl_to_teacher"] == pytest.approx(2 * both["loss_kl_to_teacher"])
    (alone,) = run(f"{taught} train.steps=1 advantage.estimator=none", "alone")
    assert len({round(line["grad_norm"], 4) for line in (plain, both, alone)}) == 3
    assert f"reward {both['reward']:.2f}  KL to teacher" in capsys.readouterr().out


def test_groups_of_one_report_their_accuracy_but_no_zero_variance_groups(run, taught, tmp_path):
    lines = run(taught + ALONE)
    assert all("accuracy" in line and not {"flat_share", "flat_token_share"} & line.keys() for line in lines)
    assert "eval/accuracy" in metrics(tmp_path / "run")[-1]


def test_held_out_prompts_need_answers_if_the_training_prompts_have_them(
    arguments, taught, unanswered, tmp_path, capsys
):
    words = ["train", "--dry-run", *arguments(f"{taught} reward=null data.eval={tmp_path}/bare.jsonl")]
    assert main(words) != 0
    assert "bare.jsonl, prompt 1: " in capsys.readouterr().err
    assert main([*words, unanswered.strip()]) == 0


def test_without_rewards_no_evaluation_counts_as_the_best(run, taught, unanswered, tmp_path):
    run(taught + ALONE + unanswered + "eval.every=1 checkpoint.keep=9")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000003"]


def test_the_report_keeps_held_out_scores_when_only_the_training_prompts_lack_answers(
    run, taught, unanswered, tmp_path
):
    (tmp_path / "answered.jsonl").write_text('{"prompt": "r", "answer": "1"}')
    run(f"{taught}{ALONE}{unanswered} train.steps=1 data.eval={tmp_path}/answered.jsonl")
    kept = without_idle_metrics(read_series(tmp_path / "run"))
    assert "eval/reward" in kept and "reward" not in kept


def test_a_mixture_without_any_rewards_shows_no_held_out_reward(run, taught, unanswered, capsys):
    run(taught + ALONE + unanswered + "train.steps=1 mixture.a.weight=1 mixture.b.weight=1")
    assert "After step 1, over the tasks by weight: no reward on" in capsys.readouterr().out


def test_a_teacher_on_the_learners_device_is_counted_once_under_any_name(arguments, taught):
    devices = "null", find_device("auto", "model.device").type, "cuda:7"
    default, named, apart = (load_config(arguments(f"{taught} teacher.device={one}")) for one in devices)
    assert expected_memory(named, 1).parts == expected_memory(default, 1).parts
    assert expected_memory(named, 1).parts["teacher"] > 0 and "teacher" not in expected_memory(apart, 1).parts
    assert needs_of(named, 1) == needs_of(apart, 1)


@pytest.mark.parametrize("estimator", ["sampled", "full"])
def test_a_model_teaches_itself_only_if_it_is_shown_more(run, model_folder, estimator):
    own = f"teacher.name={model_folder} loss.distill_estimator={estimator} train.steps=1 {ALONE}"
    assert kl(run(own, "same")) == [pytest.approx(0, abs=1e-6)]
    assert abs(kl(run(own + "teacher.template={prompt}={answer}", "shown"))[0]) > 1e-5


@pytest.mark.parametrize(
    "changes",
    [
        "train.updates_per_epoch=2 replay.enabled=true teacher.template={answer}:{prompt}",
        "loss.distill_estimator=full lora.enabled=true rollout.top_k=20 model.precision=bf16",
    ],
)
def test_a_run_resumes_exactly_and_only_with_its_own_teacher(
    run, taught, tmp_path, tokenizer, capsys, changes
):
    whole = run(f"{taught} {changes} train.steps=4", "whole")
    run(f"{taught} {changes} train.steps=2", "halves")
    (tmp_path / "teacher").rename(moved := tmp_path / "moved")
    save_teacher(tmp_path / "teacher", tokenizer, seed=2)
    resume = ["resume", str(tmp_path / "halves"), "train.steps=4"]
    assert main(resume) != 0 and "weights of the teacher that the run began with" in capsys.readouterr().err
    assert main([*resume, f"teacher.name={moved}", "--traceback"]) == 0
    assert without_times(step_lines(tmp_path / "halves")) == without_times(whole)
    assert same_weights(tmp_path / "whole/model", tmp_path / "halves/model")


def test_a_served_teacher_gives_the_run_of_a_local_one(run, taught, tmp_path, tokenizer):
    with serving(save_teacher(tmp_path / "same", tokenizer), tokenizer) as server:
        served = run(f"teacher.name=big teacher.url={server.url} {ALONE}", "served")
    assert kl(served) == pytest.approx(kl(run(taught + ALONE)), rel=1e-3)


def test_an_async_run_learns_from_older_rows(run, taught):
    changes = "mode=async workers.count=1 train.steps=20 train.lr=3e-2 teacher.template={answer}:{prompt}"
    lines = run(f"{taught} {ALONE} {changes} loss.distill_estimator=full")
    assert kl(lines)[-1] < kl(lines)[0] / 2


@pytest.mark.parametrize("estimator", ["sampled", "full"])
def test_a_run_moves_to_two_ranks_as_if_it_had_stayed_on_one(run, taught, tmp_path, estimator):
    changes = f"{taught} loss.distill_estimator={estimator} rollout.prompts=3 train.micro_batch_size=3 "
    plain = run(changes + "train.steps=3", "plain")
    run(changes + "train.steps=1", "moved")
    assert "2 ranks" in finish(start("resume", tmp_path / "moved", "train.steps=3", ranks=2))
    assert kl(step_lines(tmp_path / "moved")) == pytest.approx(kl(plain), rel=1e-3)
    weights = (load_file(tmp_path / name / "model/model.safetensors") for name in ("plain", "moved"))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_each_task_of_a_mixture_has_its_own_rewards_and_template(taught, unanswered, tmp_path, model_folder):
    (tmp_path / "mix.yaml").write_text(
        "task: custom\ntrain: {steps: 2}\neval: {prompts: 2}\n"
        "rollout: {prompts: 4, group_size: 2, max_new_tokens: 3}\n"
        f"mixture:\n  bare: {{data.train: {tmp_path}/bare.jsonl}}\n"
        f"  shown: {{data.train: {tmp_path}/prompts.jsonl, teacher.template: '{{prompt}} {{answer}}'}}\n"
    )
    paths = [f"model.name={model_folder}", f"run.dir={tmp_path}/run"]
    assert main(["train", "--traceback", str(tmp_path / "mix.yaml"), taught.strip(), *paths]) == 0
    for line in step_lines(tmp_path / "run"):
        assert line["kl_to_teacher"] > 0.1
        assert "task/shown/accuracy" in line and "task/bare/accuracy" not in line


def test_the_runs_template_passes_over_a_task_whose_prompts_are_templated(arguments, taught):
    words = arguments(f"{taught} teacher.template=Hint:{{prompt}} mixture.raw.prompt.templated=true")
    with pytest.raises(ValueError, match=r"teacher\.template has no effect"):
        load_config(words)
    config = load_config([*words, "mixture.plain.weight=1"])
    transform = parts.make_transforms(config, parts.load_splits(config)[0])
    assert sum(isinstance(one, TeacherPrompt) for one in transform.modules()) == 1


def test_a_teacher_sees_the_images(run, tmp_path, arguments, model_folder, capsys):
    write_prompts(tmp_path / "prompts.jsonl")
    student, (model, processor) = save_vlm(tmp_path / "student"), tiny_vlm(seed=1)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "teacher")
    on = f"model.name={student} loss.distill_estimator=full train.steps=1 teacher.name="
    assert kl(run(f"{on}{student}", "same")) == [pytest.approx(0, abs=1e-5)]
    assert kl(run(f"{on}{tmp_path}/teacher", "other"))[0] > 1e-3


def test_a_teacher_with_other_tokens_is_refused_before_any_weights_are_loaded(
    arguments, tmp_path, smollm_tokenizer, capsys
):
    tiny_model().config.save_pretrained(tmp_path / "other")
    smollm_tokenizer.save_pretrained(tmp_path / "other")
    assert main(["train", *arguments(f"teacher.name={tmp_path}/other")]) != 0
    assert "the teacher's tokens are not the student's" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("teacher.name=null loss.distill_coeff=1", "loss.distill_coeff has no effect without teacher.name"),
        ("teacher.name=null rollout.group_size=1", "rollout.group_size must be at least 2"),
        ("teacher.name=null advantage.estimator=none", "nothing is trained without a teacher.name"),
        ("teacher.name=/no/such/folder", "teacher.name"),
        ("loss.distill_coeff=0", "teacher.name has no effect with loss.distill_coeff=0"),
        ("teacher.timeout=5", "teacher.timeout has no effect without teacher.url"),
        ("teacher.url=http://127.0.0.1:1 rollout.temperature=0.7", "rollout.temperature=1"),
        ("rollout.group_size=1 replay.enabled=true", "replay.enabled has no effect"),
        ("rollout.group_size=1 loss.options.clip_high=0.3", "loss.options has no effect without advantages"),
        ("teacher.template={solution}", "has {solution}, but prompt 1 has no such value"),
    ],
)
def test_settings_that_cannot_work_are_refused(arguments, taught, capsys, changes, message):
    assert main(["train", *arguments(taught + changes)]) != 0
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        "advantage.estimator=gdpo",
        "data.order=pass_rate",
        "loss.correction.enabled=true",
        "loss.options.clip_high=0.3",
        "scoring.kl_coeff=0.1",
    ],
)
def test_groups_without_rewards_refuse_what_needs_advantages(arguments, taught, unanswered, capsys, change):
    words = arguments(f"{taught} {unanswered} reward=null train.steps=20")
    assert main(["train", "--dry-run", *words, "advantage.estimator=none"]) == 0
    assert main(["train", "--dry-run", *words, change]) != 0
    error = capsys.readouterr().err
    assert "has no effect without rewards" in error and ".".join(change.split("=")[0].split(".")[:2]) in error


def test_a_task_without_rewards_is_named_and_is_never_dropped(
    taught, unanswered, tmp_path, arguments, capsys
):
    words = ["train", "--dry-run", *arguments(f"{taught} reward=null mixture.shown.weight=1")]
    words.append(f"mixture.bare.{unanswered.strip()}")
    assert main(words) == 0
    (line,) = (one for one in capsys.readouterr().out.splitlines() if "teacher alone" in one)
    assert "on bare: " in line and "answer" in line
    assert main([*words, "advantage.drop_flat_groups=true"]) != 0
    assert "mixture.bare: without rewards, advantage.drop_flat_groups" in capsys.readouterr().err


def test_the_likelihood_term_can_train_without_advantages(arguments):
    changes = "advantage.estimator=none rethink.enabled=true loss.likelihood_coeff=1"
    assert main(["train", "--dry-run", "--traceback", *arguments(changes)]) == 0


def test_a_preview_shows_the_teachers_prompt_and_needs_no_answers(arguments, taught, unanswered, capsys):
    assert (
        main(["preview", *arguments(f"{taught} {unanswered} reward=null teacher.template=Hint:{{prompt}}")])
        == 0
    )
    shown, warned = capsys.readouterr()
    student, teacher = shown.split("--- as the teacher sees it")[:2]
    assert "user\nq0" in student and "user\nHint:q0" in teacher
    assert "Rewards: none." in shown and "training would stop" not in shown + warned


def test_eval_refuses_a_teacher(model_folder, capsys):
    assert main(["eval", f"model.name={model_folder}", f"teacher.name={model_folder}"]) != 0
    assert "teacher.name has no effect outside training" in capsys.readouterr().err


@pytest.mark.parametrize("estimator", ["sampled", "full"])
def test_a_row_that_is_too_long_for_the_teacher_blames_it(arguments, tmp_path, tokenizer, capsys, estimator):
    for part in (tiny_model("gpt2", n_positions=40), tokenizer):
        part.save_pretrained(tmp_path / "short")
    changes = f"teacher.name={tmp_path}/short loss.distill_estimator={estimator} eval.every=0"
    assert main(["train", *arguments(changes)]) != 0
    assert "the teacher cannot score a batch: a row's prompt and response come to" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["teacher.device=cpu", "teacher.load_in_4bit=true"])
def test_a_teacher_that_cannot_be_sharded_is_refused_before_any_weights_load(
    arguments, model_folder, monkeypatch, capsys, change
):
    given, key = arguments(f"teacher.name={model_folder} {change}"), change.partition("=")[0]
    assert main(["train", "--dry-run", "--ranks=2", *given]) == 1
    assert key in capsys.readouterr().err
    config = load_config(given)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=key):
        parts.rehearse(config, [])
