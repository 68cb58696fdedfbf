import contextlib
import functools
import gc
import json
import signal

import fork_server
import pytest
import simulated_cuda
import torch
import torchrl.collectors  # noqa: F401 (so that its warnings on import are in no test's output)
from helpers import SMOLLM, tiny_model, tiny_tokenizer
from hypothesis import settings
from runs import REWARDS, metrics
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchrl_llm.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tiny models gain nothing from threads, and lose much when the machine is busy.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--no-fork-server", action="store_true", help="start every program in a new interpreter")
    parser.addoption("--simulated-cuda", action="store_true", help="add the device of test/simulated_cuda")


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and the tests of Ctrl-C would then never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.option.simulated_cuda:
        simulated_cuda.install()
    if not config.option.no_fork_server:
        fork_server.install()


def pytest_collection_finish():
    # Each full collection would go through all that the imports made: a third of a second.
    gc.freeze()


@pytest.fixture(autouse=True)
def _honour_fresh_interpreters(request):
    is_marked = request.node.get_closest_marker("fresh_interpreters")
    with fork_server.bypassed() if is_marked else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _keep_to_one_thread():
    """TorchRL's collectors leave more threads behind them, which would slow every later test."""
    yield
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)


@pytest.fixture
def simulated(request):
    """The simulated CUDA device, with its counts at zero."""
    if not request.config.option.simulated_cuda:
        pytest.skip("test_simulated_cuda.py runs this, with --simulated-cuda")
    gc.collect()
    (device := simulated_cuda.install()).reset()
    return device


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model(initializer_range=0.05).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def smollm_tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="session")
def smollm():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


def arguments_in(tmp_path, model_folder):
    (tmp_path / "rewards.py").write_text(REWARDS)
    columns = {"numbers": [1, 2], "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    lines = [json.dumps({"question": f"q{index}", "answer": str(index), **columns}) for index in range(20)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))

    def make(changes="", name="run", reward="low", recipe="demo"):
        base = "train.steps=3 train.lr=3e-3 rollout.group_size=4 rollout.max_new_tokens=4 eval.prompts=4"
        paths = [
            f"model.name={model_folder}",
            f"data.train={tmp_path}/prompts.jsonl",
            f"run.dir={tmp_path / name}",
        ]
        scoring = [f"reward={tmp_path}/rewards.py:{reward}", "scoring.timeout=null"]
        return [recipe, *base.split(), *paths, *scoring, *changes.split()]

    return make


@pytest.fixture
def arguments(tmp_path, model_folder):
    return arguments_in(tmp_path, model_folder)


@pytest.fixture
def run(arguments, tmp_path):
    def go(changes="", name="run", **others):
        assert main(["train", "--traceback", *arguments(changes, name, **others)]) == 0
        return [line for line in metrics(tmp_path / name) if "reward" in line]

    return go


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, model_folder):
    """The folder of a run that all tests with the same settings share. Copy it before changing it."""

    @functools.cache
    def get(changes="", **others):
        folder = tmp_path_factory.mktemp("finished")
        assert main(["train", "--traceback", *arguments_in(folder, model_folder)(changes, **others)]) == 0
        return folder / "run"

    return get
