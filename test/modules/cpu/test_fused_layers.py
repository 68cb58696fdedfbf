"""The fused kernels against their formulas in float64, and which modules they may stand in for."""

import collections

import pytest
import torch
from helpers import (
    assert_sampler_is_exact,
    assert_scorer_is_exact,
    relative_error,
    row,
    stack,
    take_gradient,
    tiny_model,
)
from torch.nn import functional
from transformers.models.llama import modeling_llama as llama

from torchrl_llm import GRPOLoss, TransformersPolicy, compute_log_probs, use_cpu_kernels, use_mixed_precision
from torchrl_llm.modules.capabilities import find_capabilities
from torchrl_llm.modules.cpu import layers, matching
from torchrl_llm.modules.cpu.choice import choice_of

ROWS = [
    row([5, 6, 7], list(range(first, first + 9)), advantage=first - 15.0, log_probs=[-5.0] * 9)
    for first in (10, 20, 30)
]


def rotated(states, cos, sin):
    first, second = states.chunk(2, -1)
    return states * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def check_layers(width, dtype):
    torch.manual_seed(0)
    states, other = 5 * torch.randn(2, 2, 3, 37, 2 * width).to(dtype)[..., :width]
    weight, tables = torch.randn(width).to(dtype), torch.randn(2, 1, 37, width).to(dtype)
    cases = [
        (
            lambda x, w: layers.rms_norm(x, w, 1.0, 0.3),
            lambda x, w: (1 + w) * x / (x.square().mean(-1, True) + 0.3).sqrt(),
            weight,
        ),
        (lambda x, y: layers.gated(x, y, "silu"), lambda x, y: x * x.sigmoid() * y, other),
        (
            lambda x, y: layers.gated(x, y, "gelu_tanh"),
            lambda x, y: functional.gelu(x, approximate="tanh") * y,
            other,
        ),
        (lambda x, y: layers.rotated(x, *tables) + y, lambda x, y: rotated(x, *tables.double()) + y, other),
    ]
    for ours, formula, second in cases:
        results = []
        for function, kind in ((ours, dtype), (formula, torch.float64)):
            inputs = [one.to(kind).detach().requires_grad_() for one in (states, second)]
            output = function(*inputs)
            results.append([output.detach(), *torch.autograd.grad(output, inputs, other.to(kind))])
        for found, right in zip(*results, strict=True):
            assert relative_error(found.double(), right) < (1e-6 if dtype == torch.float32 else 6e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [6, 32, 150])
def test_results_and_gradients_equal_the_formulas(width, dtype):
    check_layers(width, dtype)


def test_what_is_not_finite_stays_so():
    gate = torch.tensor([[torch.nan, torch.inf, -1e30, 1e30]])
    assert layers.gated(gate, torch.ones(1, 4), "silu").isfinite().tolist() == [[False, False, True, True]]
    assert layers.rms_norm(gate.bfloat16(), torch.ones(4).bfloat16(), 0.0, 1e-6).isnan().all()


@pytest.fixture
def calls(monkeypatch):
    counts, call = collections.Counter(), layers.call
    monkeypatch.setattr(layers, "call", lambda name, *given: (counts.update([name]), call(name, *given)))
    return counts


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", (5, 2, 4)),
        ("qwen3", (9, 2, 4)),
        ("gemma3_text", (13, 2, 4)),
        ("lfm2", (7, 2, 2)),
        ("cohere", (0, 2, 0)),
        ("gpt2", (0, 0, 0)),
    ],
)
def test_each_family_gets_the_kernels_that_match_it_and_no_others(name, expected, calls):
    assert_scorer_is_exact(model := tiny_model(name), ROWS)
    calls.clear()
    with torch.no_grad():
        compute_log_probs(model, stack(ROWS))
        assert (calls["rms_norm"], calls["gated"], calls["rotate"]) == expected
        calls.clear()
        compute_log_probs(use_cpu_kernels(model, "torch"), stack(ROWS))
    assert not calls


class ClampedMLP(llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=50)) * self.up_proj(x))


class StoppedMLP(llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)).detach() * self.up_proj(x))


class ScaledMLP(llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x * 1.001)


class NormWithOuterEpsilon(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize("kind", [ClampedMLP, StoppedMLP, ScaledMLP, NormWithOuterEpsilon])
def test_a_module_that_differs_only_at_the_edges_keeps_its_own_code(model, kind):
    first, second = (
        layer.mlp if issubclass(kind, llama.LlamaMLP) else layer.input_layernorm
        for layer in model.model.layers
    )
    assert first in dict(matching.fast_forwards(model, choice_of(model), None))
    first.__class__ = kind
    forwards = dict(matching.fast_forwards(model, choice_of(model), None))
    assert first not in forwards and second in forwards


def test_a_layers_own_forward_and_hooks_still_count_and_nothing_stays_behind(model, tokenizer):
    rotary, policy = (
        llama.apply_rotary_pos_emb,
        TransformersPolicy(model, tokenizer, max_new_tokens=8, seed=0),
    )
    policy(stack([row([5, 6, 7])]))
    first, second = (layer.mlp for layer in model.model.layers)
    first.up_proj.forward = lambda states: 2 * states @ first.up_proj.weight.T
    first.down_proj.register_forward_hook(lambda layer, inputs, output: -output)
    second.act_fn.register_forward_hook(lambda layer, inputs, output: output + 1)
    model.model.layers[0].input_layernorm.register_forward_hook(lambda layer, inputs, output: output.mul_(2))
    assert_sampler_is_exact(model, policy(stack([row([5, 6, 7])])))
    assert_scorer_is_exact(model, ROWS)
    assert [layer for layer in model.modules() if "forward" in vars(layer)] == [first.up_proj]
    assert llama.apply_rotary_pos_emb is rotary


def test_a_wrong_kernel_is_found_by_the_probe_and_not_used(model, monkeypatch, caplog):
    monkeypatch.setattr(matching, "_agree", lambda *_: True)
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    assert_scorer_is_exact(model, ROWS)
    assert "runs without fused kernels" in caplog.text
    assert_scorer_is_exact(use_cpu_kernels(model, "native"), ROWS)


@pytest.mark.parametrize("tied", [False, True])
def test_hooks_on_weights_see_each_passs_gradient_and_the_sum_is_the_same(tied):
    model = tiny_model(tie_word_embeddings=tied)
    loss, seen = GRPOLoss(model, micro_batch_size=1), collections.Counter()
    loss.backward(stack(ROWS))
    assert all(one.grad.layout == torch.strided for one in model.parameters())
    in_place = take_gradient(model)
    for name, weight in model.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda _, name=name: seen.update([name]))
    loss.backward(stack(ROWS))
    assert set(seen.values()) == {3} and len(seen) == len(list(model.parameters()))
    assert relative_error(in_place, take_gradient(model)) < 1e-6


def test_autograds_own_functions_leave_an_earlier_gradient_alone_and_can_go_back_twice(model):
    weights = list(model.parameters())
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    total = torch.cat(compute_log_probs(model, stack(ROWS))).sum()
    first, second = (torch.autograd.grad(total, weights, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    assert (take_gradient(model) == 1).all()


def test_the_backward_pass_keeps_much_less_than_plain_torch_does(model):
    def kept_bytes(kernels):
        kept = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one: kept.setdefault(one.untyped_storage().data_ptr(), one), lambda one: one
        ):
            compute_log_probs(use_cpu_kernels(model, kernels), stack([row([5], [7] * 200)]))
        of_layers = (one for one in kept.values() if one.shape[-1] != 260)  # Without the log-probs.
        return sum(one.nbytes for one in of_layers if not isinstance(one, torch.nn.Parameter))

    find_capabilities(model)
    assert kept_bytes("auto") < 0.6 * kept_bytes("torch")


def test_a_weight_is_rounded_to_bf16_once_for_all_passes(model):
    weight, casts = use_mixed_precision(model).model.layers[0].mlp.up_proj.weight, []

    class Casts(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            casts.append(
                operator is torch.ops.aten._to_copy.default and args[0].data_ptr() == weight.data_ptr()
            )
            return operator(*args, **(kwargs or {}))

    (loss := GRPOLoss(model, micro_batch_size=1)).backward(stack(ROWS))
    with Casts():
        loss.backward(stack(ROWS))
    assert sum(casts) == 1


def test_a_gate_with_a_trained_scale_of_one_keeps_its_gradient(model):
    class Scaled(llama.LlamaMLP):
        def forward(self, x):
            return self.scale * super().forward(x)

    (mlp := model.model.layers[0].mlp).__class__ = Scaled
    mlp.scale = torch.nn.Parameter(torch.tensor(1.0))
    assert_scorer_is_exact(model, ROWS)


@pytest.mark.parametrize("wrapper", ["checkpoint", "compiled forward", "compiled function"])
def test_a_part_that_the_user_has_checkpointed_or_compiled_is_exact(model, wrapper):
    class Wrapped(torch.nn.Module):
        def forward(self, x):
            return self.call(x)

    outer, inner = Wrapped(), model.model.layers[0].mlp
    outer.inner, model.model.layers[0].mlp = inner, outer
    if wrapper == "checkpoint":
        outer.call = lambda x: torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=False)
    else:
        name = "forward" if wrapper == "compiled forward" else "call"
        setattr(outer, name, torch.compile(lambda x: inner(x), backend="eager", dynamic=True))
    assert_scorer_is_exact(model, ROWS)


def test_a_rotation_that_casts_back_is_left_alone_in_bf16(calls):
    assert_scorer_is_exact(model := tiny_model("olmo2"), ROWS)
    calls.clear()
    with torch.no_grad():
        assert torch.cat(compute_log_probs(model.bfloat16(), stack(ROWS))).isfinite().all()
    assert calls["gated"] == 2 and not calls["rotate"]
