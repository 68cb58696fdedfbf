"""Each route to a matrix product, against float64."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from helpers import assert_sampler_is_exact, assert_scorer_is_exact, relative_error, row, stack, tiny_model
from hypothesis import example, given, settings
from hypothesis import strategies as st

from torchrl_llm import TransformersPolicy, use_cpu_kernels, use_mixed_precision
from torchrl_llm.modules.cpu.names import ROUTES
from torchrl_llm.modules.cpu.products import product, product_into, route_works
from torchrl_llm.modules.model.head import Head, LogitMap

SIZES = st.sampled_from([1, 2, 5, 16, 20, 21, 33, 48, 96, 97, 130, 400])


def laid_out(rows, columns, dtype, layout, around):
    if layout == "transposed":
        return laid_out(columns, rows, dtype, "slice", around).T
    # Rows of bf16 are multiplied in pairs only if they lie an even number of entries apart.
    whole = torch.full((rows + 2, 2 * columns + 3 + (layout == "even")), around, dtype=dtype)
    part = whole[1:-1, 1 : 2 * columns + 1 : 2] if layout == "every other" else whole[1:-1, 1 : columns + 1]
    return part.copy_(torch.randn(rows, columns))


def check_product(route, rows, depth, columns, dtype, layouts, threads=1):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    # Our kernel must not read past a slice's edge. In bf16 torch's do, and multiply that by 0.
    around = torch.nan if route == "native" else 1e9
    left, weight = (
        laid_out(size, depth, dtype, one, around) for size, one in zip((rows, columns), layouts, strict=True)
    )
    bias, right = torch.randn(columns).to(dtype), left.double() @ weight.double().T
    tolerance = depth**0.5 * (5e-6 if dtype == torch.float32 else 0.04)
    result = product(route, left, weight, bias)
    assert (result.dtype, result.is_contiguous()) == (dtype, True)
    torch.testing.assert_close(result.double(), right + bias, atol=tolerance, rtol=0)
    guarded = torch.ones(rows + 2, columns)
    product_into(route, left, weight, guarded[1:-1], adds=True)
    tolerance = depth**0.5 * 5e-6 if route == "native" else tolerance
    torch.testing.assert_close(guarded[1:-1].double(), right + 1, atol=tolerance, rtol=0)
    assert (guarded[[0, -1]] == 1).all()


@settings(max_examples=150)
@given(
    st.sampled_from([*ROUTES, "native", "native"]),
    SIZES,
    SIZES,
    SIZES,
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.tuples(*[st.sampled_from(["slice", "even", "transposed", "every other"])] * 2),
    st.sampled_from([1, 1, 1, 3]),
)
@example("native", 3, 20001, 7, torch.float32, ("slice", "slice"), 1)
@example("native", 90, 5000, 19, torch.bfloat16, ("slice", "slice"), 1)
@example("native", 7, 9, 9000, torch.float32, ("slice", "slice"), 2)
@example("native", 4200, 9, 300, torch.float32, ("transposed", "transposed"), 2)
def test_each_route_equals_the_product_in_float64(route, rows, depth, columns, dtype, layouts, threads):
    if route_works(route, dtype):
        check_product(route, rows, depth, columns, dtype, layouts, threads)


@pytest.mark.parametrize("layouts", list(itertools.product(["even", "transposed"], repeat=2)))
@pytest.mark.parametrize("shape", [(3, 70, 19), (33, 4200, 50), (130, 802, 97), (21, 1, 5), (130, 801, 97)])
def test_bf16_in_pairs_is_summed_in_fp32(shape, layouts):
    check_product("native", *shape, torch.bfloat16, layouts, threads=2)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("kernels", ["native", "native/layers:torch", "native/bf16_decode:torch"])
def test_the_head_takes_bf16_factors_only_where_our_kernel_decodes_in_bf16(model, kernels, is_transposed):
    if is_transposed:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().T.contiguous().T)
    head = Head(use_mixed_precision(use_cpu_kernels(model, kernels)), LogitMap())
    states, targets = torch.randn(131, 32, requires_grad=True), torch.randint(260, (131,))
    given = states, model.lm_head.weight
    factors = [
        (one if "bf16_decode" in kernels else one.bfloat16()).detach().double().requires_grad_()
        for one in given
    ]
    logits = factors[0] @ factors[1].T
    right = logits.log_softmax(-1)[range(131), targets]
    with torch.no_grad():
        assert head.logits(states[:0]).shape == (0, 260)
        torch.testing.assert_close(head.logits(states).double(), logits, atol=1e-5, rtol=0)
    scored, _ = head.score(states, targets, torch.ones(131), entropy=False)
    torch.testing.assert_close(scored.double(), right, atol=1e-5, rtol=0)
    gradients = torch.autograd.grad(scored.sum(), given), torch.autograd.grad(right.sum(), factors)
    assert all(relative_error(ours.double(), theirs) < 5e-3 for ours, theirs in zip(*gradients, strict=True))


def test_a_head_that_is_gathered_rounds_as_a_whole_one_does(model, monkeypatch):
    class Sharded(torch.nn.Parameter):
        pass

    model, states = use_mixed_precision(use_cpu_kernels(model, "native")), torch.randn(3, 32)
    whole, weight = Head(model, LogitMap()).logits(states), model.lm_head.weight.detach()
    model.lm_head.weight = Sharded(weight)
    monkeypatch.setattr("torchrl_llm.modules.model.head.unsharded", lambda _: weight)
    assert torch.equal(Head(model, LogitMap()).with_own_weights().logits(states), whole)


def test_our_own_route_works_and_refuses_shapes_that_do_not_fit():
    assert route_works("native", torch.float32) and route_works("native", torch.bfloat16)
    with pytest.raises(RuntimeError, match="2x3 and 5x4 cannot be multiplied"):
        product("native", torch.ones(2, 3), torch.ones(4, 5))


@pytest.mark.parametrize("route", ROUTES)
def test_a_fused_optimisers_step_reaches_the_next_pass_unannounced(tokenizer, route):
    model = use_cpu_kernels(tiny_model("phi"), route)
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=7, seed=0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
    for _ in range(2):
        assert_sampler_is_exact(model, policy(stack(row([5, 6, 7]) for _ in range(3))))
        assert_scorer_is_exact(model, [row([5, 6], list(range(3, 120)))])
        ids = torch.tensor([[5, 6, 7, 8]])
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


MANY_SHAPES = """
import psutil, torch
from torchrl_llm.modules.cpu.products import product, route_works

torch.set_num_threads(1)
assert route_works("onednn", torch.float32)
numbers, sizes = torch.randn(1000, 64), []
for rows in range(100, 1000):
    product("onednn", numbers[:rows], numbers[:64])
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[-1] - sizes[200])
"""


@pytest.mark.skipif(not route_works("onednn", torch.float32), reason="this torch has no oneDNN")
def test_kernels_for_old_shapes_are_not_kept():
    def growth(**settings):
        plain = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
        return int(subprocess.check_output([sys.executable, "-c", MANY_SHAPES], env=plain | settings))

    assert growth() < growth(LRU_CACHE_CAPACITY="1024", ONEDNN_PRIMITIVE_CACHE_CAPACITY="1024") / 4
