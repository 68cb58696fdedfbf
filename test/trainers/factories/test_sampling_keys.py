"""The keys for truncated sampling, what a run says of them, and the length that vLLM gets."""

import json
import random
import shutil

import pytest
import yaml
from transformers import LlamaConfig

from torchrl_llm.cli import main
from torchrl_llm.trainers import load_config, load_run, parts
from torchrl_llm.trainers.factories.sampler.lengths import longest_prompt, max_model_len
from torchrl_llm.trainers.factories.sampler.notices import sampling_notices
from torchrl_llm.trainers.runs.record import allowed_changes
from torchrl_llm.utils.checks import KEPT_CAP


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("rollout.top_k=0", "rollout.top_k must be"),
        ("rollout.top_k=1", "is greedy"),
        ("rollout.top_p=0", "rollout.top_p must be"),
        ("eval.top_p=1.5", "eval.top_p must be"),
        ("eval.top_k=5 eval.samples=0", "eval.top_k has no effect without eval.samples"),
        ("eval.top_p=0.5", "eval.top_p has no effect without eval.samples"),
        ("rollout.lockstep=false mode=async", "rollout.lockstep has no effect without mode=sync"),
        ("rollout.cuda_graphs=false rollout.backend=vllm", "vllm.options.enforce_eager"),
        ("rollout.backend=vllm vllm.options.gpu_memory_utilization=85", "must be at most 1"),
        ("rollout.backend=vllm vllm.options.tensor_parallel_size=two", "tensor_parallel_size must be"),
        ("rollout.backend=vllm vllm.options.revision=v2", "set model.revision"),
        ("model.revision=v2", "is a folder"),
    ],
)
def test_a_key_that_cannot_act_is_refused(settings, message, arguments, capsys):
    assert main(["train", *arguments(settings)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.filterwarnings("error:top_p=")
def test_the_implied_top_k_is_said_once_and_recorded(run, arguments, tmp_path, capsys, model, tokenizer):
    run(settings := "rollout.top_p=0.9 train.steps=1 eval.every=0")
    assert capsys.readouterr().out.count(f"comes with rollout.top_k={KEPT_CAP}") == 1
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["rollout"]["top_k"] == KEPT_CAP
    config = load_config(arguments(settings))
    assert not allowed_changes(tmp_path / "run", config)
    policy = parts.make_policy(config, model, tokenizer)
    assert (policy.top_k, policy.top_p) == (KEPT_CAP, 0.9)

    free = [
        "rollout.lockstep=false",
        "rollout.cuda_graphs=false",
        "eval.top_k=3",
        "model.trust_remote_code=true",
    ]
    assert len(allowed_changes(tmp_path / "run", load_run(tmp_path / "run", free))) == len(free)
    for change in ("rollout.top_k=20", "rollout.top_p=0.5"):
        with pytest.raises(ValueError, match=f"cannot change {change.partition('=')[0]}"):
            allowed_changes(tmp_path / "run", load_run(tmp_path / "run", [change]))
    assert main(["eval", str(tmp_path / "run"), "rollout.top_p=0.5"]) == 1
    assert "set eval.top_p" in capsys.readouterr().err


@pytest.mark.parametrize("lockstep", [True, False])
def test_lockstep_reaches_training_and_evaluation(lockstep, arguments, monkeypatch):
    monkeypatch.setattr(parts, "SyncLLMCollector", lambda env, policy, lockstep: lockstep)
    made = parts.make_parts(load_config(arguments(f"rollout.lockstep={lockstep}")))
    assert made["collector"] is made["eval_collector"] is lockstep


def test_settings_that_the_model_prescribes_and_the_run_lacks_are_named(model_folder, tmp_path):
    def notices(prescribed, *settings, section="rollout"):
        (tmp_path / "generation_config.json").write_text(json.dumps(prescribed))
        return list(sampling_notices(load_config([f"model.name={tmp_path}", *settings]), section))

    shutil.copy(model_folder / "config.json", tmp_path)
    card = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 1.0, "repetition_penalty": 1.1}
    assert notices(card, "rollout.top_k=20") == [
        "The model's generation_config.json has temperature=0.7, repetition_penalty=1.1, which this run does "
        "not use. To follow it, set rollout.temperature=0.7. There is no key for repetition_penalty."
    ]
    assert "set eval.temperature=0.7 eval.top_k=20." in notices(card, "rollout.top_k=20", section="eval")[0]
    assert not notices(card | {"repetition_penalty": 1.0}, "rollout.top_k=20", "rollout.temperature=0.7")
    assert not notices(card | {"do_sample": False})
    assert not notices({"eos_token_id": 2, "top_k": -1})


def tokens_of(tokenizer, text):
    return len(
        tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True
        ).input_ids
    )


def test_the_longest_prompt_counts_the_fields_that_the_template_shows(tokenizer):
    config = load_config(
        ["task=custom", "prompt.template='{meta.text} {prompt}'", "data.max_prompt_tokens=null"]
    )
    prompts = [{"prompt": "q", "answer": "1", "meta": {"text": "x" * size}} for size in (900, 1, 1)]
    assert longest_prompt(config, tokenizer, prompts, enough=200) > 900


def test_the_longest_prompt_need_not_be_the_largest(tokenizer):
    # "he" is one token, so the 150 prompts with the most bytes are not the longest.
    prompts = [{"prompt": "he" * 40, "note": ""}] * 150 + [{"prompt": "x", "note": "é" * 16}]
    prompts += [{"prompt": "x" * size, "note": ""} for size in range(1, 50)]
    random.Random(0).shuffle(prompts)
    config = load_config(["prompt.template={note}{prompt}{note}", "prompt.thinking=none", "prompt.system="])
    lengths = sorted(tokens_of(tokenizer, one["note"] + one["prompt"] + one["note"]) for one in prompts)
    assert longest_prompt(config, tokenizer, prompts) == lengths[-1]
    config.data.max_prompt_tokens = lengths[-1] - 1
    assert longest_prompt(config, tokenizer, prompts) == lengths[-2]


def test_vllms_length_follows_from_the_runs(tokenizer):
    def length(settings, positions=32768, prompts=({"prompt": "x" * 5000}, {"prompt": "x"})):
        plain = "rollout.backend=vllm rollout.max_new_tokens=1000 prompt.thinking=none prompt.system="
        config = load_config(f"{plain} {settings}".split())
        return max_model_len(config, LlamaConfig(max_position_embeddings=positions), tokenizer, list(prompts))

    needed = tokens_of(tokenizer, "x" * 5000) + 1000
    assert length("") == length(f"vllm.options.max_model_len={needed}") == needed
    assert length("data.max_prompt_tokens=512 eval.max_new_tokens=16000") == 16512
    assert length("tools=[calculator] rollout.max_context_tokens=9000") == 10000
    assert length("tools=[calculator]") == length("", prompts=()) == -1
    assert [length("data.max_prompt_tokens=9", positions) for positions in (32768, 2048)] == [4096, 2048]
    with pytest.warns(UserWarning, match="the model has 5,000 positions"):
        assert length("", 5000) == -1
    with pytest.raises(ValueError, match=f"max_model_len={needed - 1} is too short.* {needed} tokens"):
        length(f"vllm.options.max_model_len={needed - 1}")
