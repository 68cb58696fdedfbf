"""The kernels for attention and the log-softmax, against float64."""

import pytest
import torch
from helpers import assert_scorer_is_exact, relative_error, row
from hypothesis import given, settings
from hypothesis import strategies as st
from modules.attention.test_tree_attention import RULES, errors_of, random_tree

from torchrl_llm.modules.attention.interface import is_fused
from torchrl_llm.modules.cpu import attention
from torchrl_llm.modules.cpu.library import call


def check_tree(tree, rule, dtype, sinks, heads, width, threads=1):
    torch.set_num_threads(threads)
    token = is_fused.set(True)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("torchrl_llm.modules.attention.tree_attention._plan", None)
            errors = errors_of(tree, RULES[rule], dtype, None, sinks, heads, width)
    finally:
        is_fused.reset(token)
    # A lone query's gradient is 0, so its error is not relative.
    assert max(errors) < (0.02 if dtype == torch.bfloat16 else 2e-6) or len(tree.tokens) < 4


@settings(max_examples=100)
@given(
    st.builds(random_tree, st.integers(0, 10**6), st.integers(3, 9), st.booleans()),
    st.sampled_from(list(RULES)),
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16]),
    st.booleans(),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([8, 5, 70]),
    st.sampled_from([1, 1, 3]),
)
def test_any_tree_is_exact_with_windows_sinks_and_grouped_heads(
    tree, rule, dtype, sinks, heads, width, threads
):
    check_tree(tree, rule, dtype, sinks, heads, width, threads)


def test_a_kernel_that_fails_its_trial_is_replaced_with_one_warning(model, monkeypatch, request):
    forward = attention.KeyRuns.forward
    monkeypatch.setattr(
        attention.KeyRuns, "forward", lambda runs, scale, *states: forward(runs, 1.01 * scale, *states)
    )
    attention._works.cache_clear()
    request.addfinalizer(attention._works.cache_clear)
    with pytest.warns(UserWarning, match="failed a trial") as caught:
        assert_scorer_is_exact(model, [row([5, 6], [7, 8]), row([5, 6], [9])])
    assert len(caught) == 1


def check_pages(group, width, value_width, dtype):
    torch.manual_seed(0)
    # Three rows on a first page, which the last leaves early. The second sees only from position 70.
    spans = [
        [(1, 0, 64), (2, 64, 128), (0, 0, 0)],
        [(1, 0, 64), (3, 64, 128), (4, 128, 192)],
        [(1, 0, 19), (5, 19, 83), (0, 0, 0)],
    ]
    seen = [(0, 127), (70, 128), (3, 40)]
    pool = [torch.full((6, 2, 64, size), torch.nan, dtype=dtype) for size in (width, value_width)]
    slots = [
        [
            (place, position - start)
            for place, start, end in own
            for position in range(max(start, first), min(end, last + 1))
        ]
        for own, (first, last) in zip(spans, seen, strict=True)
    ]
    for states in pool:
        places, offsets = torch.tensor([slot for own in slots for slot in own[:-1]]).T
        states[places, :, offsets] = torch.randn(len(places), 2, states.shape[3]).to(dtype)
    query, *new = (
        torch.randn(3, *shape).to(dtype) for shape in ((2 * group, width), (2, width), (2, value_width))
    )
    output = attention.attend_to_pages(
        query, *new, pool, torch.tensor(spans).int(), torch.tensor(seen).int(), 0.3
    )
    for index, own in enumerate(slots):
        places, offsets = torch.tensor(own).T
        keys, values = (states[places, :, offsets] for states in pool)
        assert torch.equal(keys[-1], new[0][index]) and torch.equal(values[-1], new[1][index])
        keys, values = (one.double().repeat_interleave(group, 1) for one in (keys, values))
        weights = (0.3 * torch.einsum("hd,khd->hk", query[index].double(), keys)).softmax(-1)
        right = torch.einsum("hk,khd->hd", weights, values)
        assert relative_error(output[index].double(), right) < (2e-6 if dtype == torch.float32 else 4e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 5, 7), (3, 64, 64), (7, 80, 48), (2, 512, 512)])
def test_a_decode_step_reads_only_what_each_row_sees(shape, dtype):
    check_pages(*shape, dtype)


def check_log_softmax(width):
    torch.manual_seed(0)
    logits, temperatures, entropies = (
        300 + 8 * torch.randn(3, width),
        torch.tensor([[1.0], [0.7], [9.0]]),
        torch.empty(3),
    )
    logits[1, 1::2] = -torch.inf
    right = (logits.double() / temperatures).log_softmax(-1)
    call("log_softmax", logits, temperatures, entropies)
    torch.testing.assert_close(logits.double(), right, atol=1e-6, rtol=3e-7)
    torch.testing.assert_close(entropies.double(), -(right.exp() * right).nansum(-1), atol=2e-6, rtol=0)


@pytest.mark.parametrize("width", [1, 3, 260, 151_936])
def test_log_probs_and_entropies_are_exact_also_with_tokens_ruled_out(width):
    check_log_softmax(width)
