"""What a decode step costs on the simulated device."""

import logging

import pytest
import torch
from helpers import TokenCounter, tiny_model
from modules.policies.test_batching import drain, fixed_length, group, stepwise
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchrl_llm import use_mixed_precision


class Operations(TorchDispatchMode):
    """Each operator with the shapes of its inputs, and the weights that were cast."""

    def __init__(self, model):
        super().__init__()
        self.seen, self.cast = [], []
        self._names = {one.untyped_storage()._cdata: name for name, one in model.named_parameters()}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        self.seen.append((operator, [one.shape for one in tensors]))
        if operator is torch.ops.aten._to_copy.default:
            self.cast += filter(None, [self._names.get(args[0].untyped_storage()._cdata)])
        return operator(*args, **(kwargs or {}))


def begun(model, tokenizer, **options):
    policy = fixed_length(use_mixed_precision(model.cuda()), tokenizer, 200, **options)
    requests = [*group(policy, [3] * 62, 5), *group(policy, [4, 5], 2)]
    (backend := stepwise(policy)).add(requests)
    drain(backend, requests, steps=3)
    return backend, requests


MODELS = {
    "frozen": lambda: tiny_model("gemma2").requires_grad_(False),
    "hybrid": lambda: tiny_model("lfm2"),
    "lora": lambda: get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear")),
}


@pytest.mark.parametrize("kind", MODELS)
def test_steps_have_the_same_shapes_cast_no_weight_and_wait_once(kind, tokenizer, simulated):
    backend, requests = begun(model := MODELS[kind](), tokenizer, cuda_graphs=False, top_k=9, top_p=0.9)
    steps = []
    for _ in range(3):  # The first group goes past the end of a page.
        simulated.reset()
        with Operations(model) as operations:
            drain(backend, requests, steps=1)
        assert (operations.cast, simulated.waits.total(), simulated.uploads) == ([], 1, 0)
        steps.append(operations.seen)
    assert steps[0] == steps[1] == steps[2]


def test_a_step_is_one_graph_and_waits_once_also_when_rows_leave(tokenizer, simulated):
    launches = []
    for layers in (1, 3):
        backend, requests = begun(tiny_model(num_hidden_layers=layers), tokenizer)
        simulated.reset()
        drain(backend, requests, steps=2)
        launches.append(simulated.launches.copy())
    assert launches[0] == launches[1] and launches[0]["graph"] == 2
    simulated.reset()
    for request in requests[:4]:
        backend.cancel(request)
        drain(backend, requests, steps=1)
    assert simulated.waits.total() == 4


def test_a_models_hooks_are_called_at_every_step(tokenizer, simulated):
    counter = TokenCounter(model := tiny_model().cuda())
    drain(*begun(model, tokenizer), steps=2)
    assert counter.passes[-5:] == [64, 8, 8, 8, 8]


def test_a_model_that_waits_for_the_host_is_not_captured(tokenizer, simulated, caplog):
    model = tiny_model()
    model.model.norm.forward = lambda states: states * (1 + states.isinf().any().item())
    with caplog.at_level(logging.WARNING):
        begun(model, tokenizer)
    assert "without CUDA graphs" in caplog.text and not simulated.launches["graph"]
