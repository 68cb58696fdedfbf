"""Who gets which GPU, and how much of it. Shares are worked out in the comments, in GiB."""

import functools
import itertools
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torchrl.envs import Compose

from torchrl_llm.trainers import Config, load_config, parts
from torchrl_llm.trainers.config.loading import recipe_names
from torchrl_llm.trainers.factories.sampler import policy, survey
from torchrl_llm.trainers.factories.sampler.gpu_plan import plan_gpus
from torchrl_llm.trainers.factories.sampler.resources import Machine, Needs
from torchrl_llm.utils.processes import visible_gpus

GIB = 1 << 30
SMALL = Needs(8 * GIB, 16 * GIB, 12 * GIB, copy=8 * GIB, engine=4 * GIB, heads=28, key_heads=4)
VLLM, ASYNC, RAY = "rollout.backend=vllm", "mode=async", "mode=async ray.enabled=true"
BY_NCCL = "mode=async workers.transfer=nccl"


@functools.cache
def config_of(settings):
    return load_config(settings.split())


def plan(settings, gpus, ranks=1, needs=SMALL, **machine):
    return plan_gpus(config_of(settings), Machine([80 * GIB] * gpus, ranks, ranks, **machine), needs)


def share(made):
    return made.config.vllm.options.get("gpu_memory_utilization")


@pytest.mark.parametrize(
    ("settings", "gpus", "ranks", "workers", "servers", "expected"),
    [
        # Of 68 usable, a resting learner leaves 44.
        (VLLM, 1, 1, [], [], 0.55),
        (f"{VLLM} model.device=cuda:1", 2, 1, [], [], 0.85),
        # One that trains leaves 32. vLLM gets its 4, and half of the other 28.
        (f"{VLLM} vllm.options.sleep=false", 1, 1, [], [], 0.22),
        (f"{VLLM} vllm.servers=1", 1, 1, [], ["0"], 0.22),
        (f"{VLLM} {ASYNC}", 1, 1, ["0"], [], 0.22),
        (f"{VLLM} vllm.servers=1 vllm.transfer=ipc", 2, 1, [], ["0"], 0.22),
        (f"{VLLM} vllm.servers=1 vllm.transfer=nccl", 2, 1, [], ["1"], 0.85),
        (f"{VLLM} vllm.servers=2", 2, 1, [], ["1", "1"], 0.42),
        (f"{VLLM} vllm.servers=4", 8, 4, [], ["4", "5", "6", "7"], 0.85),
        (f"{VLLM} vllm.servers=2 vllm.options.tensor_parallel_size=2", 8, 4, [], ["4,5", "6,7"], 0.85),
        (f"{VLLM} vllm.servers=2 vllm.gpus=[7,'1,2']", 8, 1, [], ["7", "1,2"], 0.85),
        (f"{VLLM} vllm.servers=1 vllm.options.gpu_memory_utilization=0.3", 2, 1, [], ["1"], 0.3),
        (
            f"{VLLM} vllm.servers=1 loss.kl_to_ref_coeff=1 model.reference_device=cuda:1",
            8,
            1,
            [],
            ["2"],
            0.85,
        ),
        (f"{VLLM} vllm.urls=[http://127.0.0.1:1] {ASYNC}", 2, 1, [], [], None),
        (f"{VLLM} {ASYNC} workers.count=3", 8, 2, ["2", "3", "4"], [], 0.85),
        (f"{VLLM} {ASYNC} workers.count=2 vllm.servers=2", 8, 4, ["4,5", "6,7"], ["0", "1"], 0.85),
        (f"{VLLM} {ASYNC} workers.gpus=['2,3'] vllm.servers=1", 8, 1, ["2,3"], ["0,1"], 0.85),
        (f"{VLLM} {ASYNC} vllm.servers=1 vllm.gpus=[3]", 8, 1, [], ["3"], 0.85),
        (f"{VLLM} {ASYNC} vllm.servers=2 vllm.transfer=nccl", 8, 4, ["0,4,5"], ["1", "2"], 0.85),
        (f"{VLLM} {BY_NCCL} vllm.servers=1 vllm.transfer=nccl", 8, 4, ["4,5"], ["1"], 0.85),
        (f"{VLLM} {BY_NCCL} workers.count=2 vllm.servers=1 vllm.transfer=ipc", 8, 4, ["4", "5"], ["0"], 0.85),
        (f"{ASYNC} workers.count=2", 2, 2, ["1", "0"], [], None),
        (f"{ASYNC} workers.count=2", 2, 1, ["1", "1"], [], None),
        (f"{ASYNC} rollout.device=cuda:1", 8, 1, [], [], None),
        (f"{ASYNC} rollout.device=cpu", 2, 1, [], [], None),
        (f"{ASYNC} model.device=cpu", 2, 1, [], [], None),
    ],
)
def test_each_part_gets_its_gpus_and_vllm_its_share(settings, gpus, ranks, workers, servers, expected):
    made = plan(settings, gpus, ranks)
    assert (made.config.workers.gpus, made.config.vllm.gpus, share(made)) == (workers, servers, expected)
    assert len(made.lines) == gpus and not made.warnings
    assert config_of(settings) == load_config(settings.split())


@pytest.mark.parametrize(
    ("settings", "gpus", "ranks", "each", "cluster", "expected"),
    [
        ("workers.count=2", 8, 4, 1, "45", 0.85),
        ("workers.count=3", 2, 1, 0.3333, "1", 0.28),
        ("ray.gpus=0.5", 2, 1, 0.5, "1", 0.42),
        ("ray.gpus=2 vllm.servers=1", 8, 1, 2, "12", 0.85),
        ("ray.gpus=1 workers.count=2", 2, 1, 1, "01", 0.22),
    ],
)
def test_rays_actors_keep_off_the_learners_gpus_where_they_can(
    settings, gpus, ranks, each, cluster, expected
):
    made = plan(f"{VLLM} {RAY} {settings}", gpus, ranks)
    assert (made.config.ray.gpus, "".join(made.of_cluster), share(made)) == (each, cluster, expected)


@pytest.mark.parametrize("gpus", [0, 8])
def test_a_running_cluster_places_its_actors_itself(gpus):
    made = plan(f"{VLLM} {RAY} workers.count=48 ray.gpus=2 vllm.servers=1", gpus, has_cluster=True)
    assert (made.of_cluster, made.config.vllm.gpus, share(made)) == ((), ["0,1"], 0.85)


def test_a_server_gets_as_many_gpus_as_the_weights_need_and_the_heads_allow():
    # Three would hold 140, but do not divide 28 heads.
    made = plan(f"{VLLM} vllm.servers=1", 8, needs=replace(SMALL, engine=140 * GIB))
    assert made.config.vllm.gpus == ["1,2,3,4"]
    made = plan(f"{VLLM} vllm.servers=1 vllm.options.pipeline_parallel_size=3", 8)
    assert (made.config.vllm.gpus, made.config.vllm.options["tensor_parallel_size"]) == (["1,2,3"], 1)


@pytest.mark.parametrize(
    ("settings", "gpus", "ranks", "message"),
    [
        ("", 2, 4, "4 ranks on this machine, but the run sees 2 GPUs"),
        (f"{ASYNC} workers.gpus=[2]", 2, 1, "workers.gpus has '2', but .* 0 to 1"),
        (f"{ASYNC} workers.gpus=[1] rollout.device=cuda:1", 2, 1, "rollout.device=cuda:1 .* only name GPU 0"),
        (f"{VLLM} vllm.servers=1 vllm.gpus=['1,1']", 2, 1, "vllm.gpus has one GPU twice"),
        (f"{VLLM} vllm.servers=1 vllm.gpus=['1,2,3']", 8, 1, "28 attention heads .* one of 1, 2, 4$"),
        (f"{VLLM} vllm.servers=1 vllm.gpus=['1,2,3,4,5,6,7']", 8, 1, "4 key heads over 7 GPUs"),
        (
            f"{VLLM} vllm.servers=1 vllm.gpus=[1] vllm.options.tensor_parallel_size=2",
            8,
            1,
            "does not go with",
        ),
        (f"{VLLM} vllm.servers=1 vllm.options.tensor_parallel_size=4", 2, 1, "vllm.options need 4 GPUs"),
        (f"{VLLM} vllm.options.tensor_parallel_size=2", 2, 1, "tensor_parallel_size needs vllm.servers"),
        (f"{VLLM} vllm.servers=1 vllm.transfer=nccl", 1, 1, "vllm.transfer=nccl needs servers apart"),
        (f"{VLLM} {ASYNC} vllm.servers=1 vllm.transfer=nccl", 1, 1, "apart from the worker's GPU"),
        (BY_NCCL, 1, 1, "workers.transfer=nccl needs workers apart"),
        (BY_NCCL, 0, 1, "workers.transfer=nccl needs a learner on a CUDA GPU"),
        (f"{BY_NCCL} workers.weights_dir=a", 2, 1, "without workers.transfer=shared"),
        (f"{VLLM} {BY_NCCL} vllm.servers=1", 2, 1, "set vllm.transfer too"),
        (f"{VLLM} vllm.servers=1 vllm.transfer=ipc vllm.gpus=[1]", 2, 1, "vllm.transfer=ipc needs"),
        (f"{VLLM} vllm.options.gpu_memory_utilization=0.95", 1, 1, "cannot hold .*utilization=0.95"),
        (f"{VLLM} vllm.options.gpu_memory_utilization=0.04", 1, 1, "3.2 GiB .* take 4.0 GiB"),
        (f"{VLLM} {ASYNC} workers.count=20", 1, 1, "GPU 0 cannot hold"),
        (f"{VLLM} lora.enabled=true", 1, 1, "model.precision=bf16"),
        (f"{RAY} ray.gpus=1 workers.count=3", 2, 1, "ray.gpus=1 needs 3 GPUs"),
        (f"{RAY} ray.gpus=1.5", 2, 1, "ray.gpus must be"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, gpus, ranks, message):
    with pytest.raises(ValueError, match=message):
        plan(settings, gpus, ranks)


def test_what_may_not_work_gets_a_warning():
    (full,) = plan(f"{VLLM} {ASYNC} vllm.options.gpu_memory_utilization=0.6", 1).warnings
    assert "GPU 0 has 80.0 GiB, but is expected to need 84.0 GiB" in full
    (idle,) = plan(f"{VLLM} {ASYNC} workers.gpus=['1,2']", 8).warnings
    assert "worker 0 does not use GPU 2" in idle and "vllm.servers=1" in idle


def test_engines_that_a_numbered_device_keeps_on_the_learners_gpu_get_a_warning():
    made = plan("rollout.backend=vllm mode=async scoring.kl_coeff=0.1 model.reference_device=cuda:1", 4)
    assert any("GPU 2, 3 is free" in warning for warning in made.warnings)


def test_a_gpu_is_known_by_its_uuid_too():
    settings, uuids = f"{VLLM} {ASYNC} workers.gpus=[GPU-aa]", ["GPU-aa11", "GPU-bb22"]
    shares = [share(plan(settings, 2, uuids=names)) for names in (uuids, uuids[::-1], [])]
    assert shares == [0.22, 0.85, 0.85]


def test_no_layout_promises_more_than_a_gpu_has():
    base = config_of(f"{VLLM} {ASYNC}")
    for gpus, ranks, workers, servers in itertools.product([1, 2, 3, 8], [1, 2, 8], [1, 2, 3], [0, 1, 2]):
        if ranks <= gpus:
            config = replace(base, vllm=replace(base.vllm, servers=servers))
            config.workers = replace(base.workers, count=workers)
            made = plan_gpus(config, Machine([80 * GIB] * gpus, ranks, ranks), SMALL)
            used = [36.0 * (gpu < ranks) for gpu in range(gpus)]
            for own, entry in itertools.product(made.config.workers.gpus, made.config.vllm.gpus or ["0"]):
                gpu = int(own.split(",")[int(entry)])
                used[gpu] += 80 * share(made)
                assert gpu >= ranks or ranks == gpus
            assert max(used) <= 80


def test_the_gpu_recipes_fit_the_machines_that_they_name():
    sizes = {"0.5b": (0.494e9, 24, 1), "3b": (3.09e9, 80, 1), "7b": (7.62e9, 80, 4)}
    for name in (name for name in recipe_names() if name.startswith("gpu/gsm8k")):
        config, (count, memory, ranks) = load_config([name]), sizes[name.split("-")[1]]
        whole = int(count) * (2 if config.lora.enabled else 4)
        trained = 0 if config.lora.enabled else whole // ranks
        needs = Needs(whole // ranks, 2 * trained, trained + 12 * GIB, whole, 2 * int(count))
        gpus = 8 if ranks > 1 else 1 + (config.mode == "async")
        made = plan_gpus(config, Machine([memory * GIB] * gpus, ranks, ranks), needs)
        assert (made.config.workers.gpus, made.config.vllm.gpus) == (config.workers.gpus, config.vllm.gpus)
        assert share(made) >= 0.4 and not made.warnings


def test_without_gpus_nothing_changes():
    made = plan(f"{VLLM} {ASYNC} lora.enabled=true workers.gpus=[3]", 0)
    assert made.config == config_of(f"{VLLM} {ASYNC} lora.enabled=true workers.gpus=[3]") and not made.lines
    assert survey.gpu_plan(Config()).config == Config()


@pytest.fixture
def three_gpus(monkeypatch):
    """As a scheduler gives them. Only the survey sees them."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    gpu = SimpleNamespace(total_memory=24 * GIB, uuid="aa")
    cuda = SimpleNamespace(
        is_available=lambda: True, device_count=lambda: 3, get_device_properties=lambda _: gpu
    )
    monkeypatch.setattr(survey, "torch", SimpleNamespace(cuda=cuda))


def test_a_run_prints_its_plan_and_its_workers_follow_it(three_gpus, arguments, monkeypatch, capsys):
    monkeypatch.setattr("torchrl_llm.trainers.factories.dry_run.require_extra", lambda *_: None)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    config = load_config(arguments(f"{VLLM} {ASYNC} lora.enabled=true model.precision=bf16 max_staleness=3"))
    parts.rehearse(config, prompts := parts.load_splits(config)[0])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "GPU 1, of 24.0 GiB: the learner's rank 1, 0.0 GiB",
        "GPU 2, of 24.0 GiB: worker 0's vLLM, 85%",
    ]
    options = parts.async_collector_options(config, prompts=prompts)
    assert list(map(visible_gpus, options["gpus"])) == ["7"]
    engine = {"gpu_memory_utilization": 0.85, "max_model_len": 2048, "sleep": False, "max_loras": 4}
    assert options["policy_factory"].args[0].vllm.options == engine


def test_a_workers_reference_goes_on_the_gpu_that_the_plan_shows_it(three_gpus, arguments, monkeypatch):
    config, asked = load_config(arguments("mode=async model.device=cuda:1 scoring.kl_coeff=0.1")), []
    monkeypatch.setattr(
        "torchrl_llm.trainers.factories.model.find_device", lambda name, key: asked.append(name)
    )
    monkeypatch.setattr("torchrl_llm.trainers.factories.model.load_whole", lambda *_: None)
    monkeypatch.setattr("torchrl_llm.trainers.factories.model.generators_untouched", nullcontext)
    monkeypatch.setattr("torchrl_llm.trainers.factories.env.KLReward", lambda load, **_: load() or Compose())
    parts.make_transforms(config, [{"prompt": "a", "answer": "1"}])
    assert asked == ["auto"]


def test_a_local_ray_cluster_gets_only_the_gpus_of_the_plan(three_gpus, arguments):
    options = parts.async_collector_options(load_config(arguments(f"{RAY} workers.count=4")))
    assert (options["cluster_gpus"], options["remote_config"]["num_gpus"]) == (("1", "2"), 0.5)


def test_an_engine_beside_the_learner_follows_the_plan(three_gpus, model, tokenizer, monkeypatch):
    monkeypatch.setattr(policy, "_policy_on", lambda config, model, tokenizer: config.vllm)
    needs = survey.needs_of(config := config_of(f"{VLLM} vllm.servers=2"), 1, model)
    size = sum(one.nbytes for one in model.parameters())
    assert replace(needs, step=0) == Needs(size, 2 * size, 0, size, size, heads=4, key_heads=2)
    assert survey.needs_of(config, 1, model.to(torch.bfloat16), trains=False).engine == size // 2
    vllm = parts.make_policy(config, model, tokenizer)
    assert (vllm.gpus, vllm.options) == (["1", "2"], {"gpu_memory_utilization": 0.85, "max_model_len": -1})
