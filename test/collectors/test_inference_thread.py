"""What a worker's inference thread tells the learner, and in which order it does things."""

import queue
import threading
from types import SimpleNamespace

from helpers import row

from torchrl_llm import TransformersPolicy
from torchrl_llm.collectors.workers import inference
from torchrl_llm.collectors.workers.messages import Computing, Load, Loaded
from torchrl_llm.collectors.workers.weights import WeightsRefused


def start(policy):
    told = queue.SimpleQueue()
    served = inference.InferenceThread(policy, told.put, told.put)
    return served, told, threading.Thread(target=served.run, daemon=True)


def stop(served, thread):
    served.post(Load(9, 1, None))  # A new version without weights is refused.
    thread.join(60)
    assert not thread.is_alive()


def test_groups_that_come_together_share_a_pass_after_the_weights_before_them(model, tokenizer):
    policy, passes = TransformersPolicy(model, tokenizer, max_new_tokens=1, seed=0), []
    policy(row([3]))
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel()))
    served, told, thread = start(policy)
    served.post(Load(0, 0, None))
    futures = [
        served.sampler(0, 0).submit([row([3, 4, last], turn=0, episode_id=last)])[0] for last in (5, 6)
    ]
    thread.start()
    assert [told.get(timeout=60) for _ in range(3)] == [Loaded(0), Computing(True), Computing(False)]
    assert all(future.done() for future in futures) and passes == [4]
    stop(served, thread)
    assert isinstance(told.get(timeout=60), WeightsRefused)


def test_a_back_end_that_gets_nowhere_is_not_reported_as_computing(model, tokenizer, monkeypatch):
    class Stalling:
        calls = 0

        def add(self, requests):
            (self.request,) = requests

        def advance(self):
            self.calls += 1
            if self.calls in (3, 7, 9):
                self.request.append(5, 0.0, 0)
            return [self.request] * (self.calls == 9)

        def updating(self, version):
            return threading.Lock()

    # Each call of the back end takes long enough for a report to be due.
    backend = Stalling()
    clock = SimpleNamespace(monotonic=lambda: backend.calls * 100, sleep=lambda _: None)
    monkeypatch.setattr(inference, "time", clock)
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=3)
    policy._backend = lambda *_: backend
    served, told, thread = start(policy)
    served.sampler(0, 0).submit([row([3], turn=0, episode_id=1)])
    thread.start()
    assert [told.get(timeout=60) for _ in range(4)] == [Computing(True)] * 3 + [Computing(False)]
    stop(served, thread)
