"""A reward's file is run once, in a process that the whole run shares."""

import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from runs import metrics

from torchrl_llm.rewards import processes, sharing
from torchrl_llm.rewards.runner import RewardRunner, make_row_sample
from torchrl_llm.utils.functions import load_object

SAMPLE = make_row_sample({"prompt": "Q", "response": "abc"}, None)
SOURCE = """
import os, pathlib
with pathlib.Path(__file__).with_name("loads").open("a") as file:
    print(os.getpid(), file=file)

def process():
    return os.getpid()

def for_trl(completions, trainer_state, log_metric, **others):
    log_metric("step", trainer_state.global_step)
    log_metric("epoch", trainer_state.epoch)
    return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

def compute_score(data_source, solution_str, ground_truth, extra_info):
    return {"score": 0, "acc": True, "pred": solution_str}

async def judge(response):
    return len(response)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "model.py").write_text(SOURCE)
    return tmp_path / "model.py"


def loads(file):
    return list(map(int, file.with_name("loads").read_text().split()))


@pytest.mark.parametrize("mode", ["mode=sync", "mode=async max_staleness=0 workers.count=2"])
def test_a_run_loads_the_file_once_and_logs_what_its_functions_log(run, file, tmp_path, mode):
    changes = f"reward={file}:for_trl,{file}:compute_score scoring.timeout=60 rollout.prompts=2 train.steps=2"
    steps = run(f"{changes} {mode}")
    assert len(loads(file)) == 1
    assert [(line["logged/step"], line["logged/epoch"], line["reward"]) for line in steps] == [
        (0, 0, 0),
        (1, 2 / 16, 0.5),
    ]
    assert steps[0]["logged/compute_score/acc"] == 1
    assert [line["eval/reward"] for line in metrics(tmp_path / "run") if "eval/reward" in line] == [0, 1]
    with pytest.raises(ProcessLookupError):
        os.kill(loads(file)[0], 0)


def test_the_process_ends_with_its_last_user_and_a_copy_then_starts_its_own(file):
    first, second = (RewardRunner(f"{file}:process", timeout=60) for _ in range(2))
    copy = pickle.loads(pickle.dumps(second))
    first.score([SAMPLE], [0])
    first.close()
    assert [copy.score([SAMPLE], [0])[0].reward] == loads(file)
    second.close()
    assert [copy.score([SAMPLE], [0])[0].reward] == loads(file)[1:]
    copy.close()


@pytest.mark.parametrize("is_costly", [False, True])
def test_callers_that_wait_get_more_processes_unless_the_file_is_costly_to_load(file, monkeypatch, is_costly):
    monkeypatch.setattr(sharing.SharedProcesses, "_longest_wait", 0)
    burn = f"began = time.process_time()\nwhile time.process_time() < began + {1.1 * is_costly}: pass"
    file.write_text(f"{SOURCE}\nimport time\n{burn}\ndef slow(): return time.sleep(0.3)")
    runner = RewardRunner(f"{file}:slow", timeout=60)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda group: runner.score([SAMPLE] * 2, [group] * 2), range(2)))
    runner.close()
    assert len(loads(file)) == (1 if is_costly else 2)


def test_the_file_of_an_async_function_is_loaded_only_here(file):
    assert RewardRunner(f"{file}:judge", timeout=60).score([SAMPLE], [0])[0].reward == 3
    assert loads(file) == [os.getpid()]


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("import no_such_module", ImportError, "no_such_module"),
        ("import os\nos.nothing", AttributeError, "nothing"),
        ("import sys\nsys.exit(0)", RuntimeError, r"called exit\(0\) as it was loaded"),
        ("def processes(): ...", ValueError, "did you mean 'processes'"),
    ],
)
def test_a_file_that_cannot_be_loaded_is_refused_at_once(file, source, error, message, timeout):
    file.write_text(source)
    with pytest.raises(error, match=message):
        RewardRunner(f"{file}:process", timeout=timeout)


def test_a_file_that_never_loads_is_given_up(file, monkeypatch):
    monkeypatch.setattr(processes, "_LOAD_SECONDS", 0.3)
    file.write_text("import time\ntime.sleep(1000)")
    with pytest.raises(RuntimeError, match=r"the rewards process did not load within 0\.3 s"):
        RewardRunner(f"{file}:process", timeout=60)


def test_a_stopped_scoring_process_costs_one_sample(file):
    runner = RewardRunner(f"{file}:process", timeout=0.5)
    os.kill(loads(file)[0], signal.SIGSTOP)
    with pytest.warns(UserWarning, match="'process' took longer than the timeout"):
        lost, scored = runner.score([SAMPLE] * 2, [0, 0])
    runner.close()
    assert lost.failure and scored.reward == loads(file)[1]


SPAWNING = """
import multiprocessing

def check(response, result):
    result.value = len(response)

def checked(response):
    context = multiprocessing.get_context("spawn")
    result = context.Value("i", 0)
    process = context.Process(target=check, args=(response, result))
    process.start()
    process.join()
    return result.value
"""


@pytest.mark.fresh_interpreters
@pytest.mark.parametrize("name", ["checker.py", "code.py", "résumé v1.2.py"])
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_process_that_a_reward_starts_finds_the_files_functions(tmp_path, name, method):
    (tmp_path / name).write_text(SPAWNING.replace("spawn", method))
    with closing(RewardRunner(f"{tmp_path / name}:checked", timeout=120)) as runner:
        assert [score.reward for score in runner.score([SAMPLE], [0])] == [3]


def test_a_file_may_import_a_module_that_has_its_name(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/wrapped_grader.py").write_text("value = 1")
    source = f"import sys\nsys.path.insert(0, {str(tmp_path / 'other')!r})\nfrom wrapped_grader import value"
    (tmp_path / "wrapped_grader.py").write_text(source)
    assert load_object(f"{tmp_path}/wrapped_grader.py:value") == 1
