"""Attention over a tree, against the formula with a dense mask in float64."""

import numpy as np
import pytest
import torch
from helpers import TensorSizes, assert_scorer_is_exact, row, stack, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.masking_utils import causal_mask_function

from torchrl_llm import compute_log_probs, use_cpu_kernels
from torchrl_llm.modules.attention import kernels, tree_attention
from torchrl_llm.modules.attention.interface import Mask, Scores
from torchrl_llm.modules.attention.tree import PrefixTree
from torchrl_llm.modules.attention.tree_attention import TreeLayout
from torchrl_llm.modules.capabilities import find_capabilities

RULES = {
    "causal": causal_mask_function,
    "window": lambda _, __, query, key: (key <= query) & (key > query - 7),
    "wide window": lambda _, __, query, key: (key <= query) & (key > query - 70),
    "chunks": lambda _, __, query, key: (key <= query) & (key // 20 == query // 20),
}


def random_tree(seed, count, skips):
    rng, sequences = np.random.default_rng(seed), [np.zeros(0, dtype=np.int64)]
    for _ in range(count):
        parent = sequences[rng.integers(len(sequences))]
        fresh = rng.integers(0, 3, rng.choice([1, 3, 90]))
        sequences.append(np.concatenate([parent[: rng.integers(len(parent) + 1)], fresh]))
    tree = PrefixTree(sequences[1:])
    if skips:
        tree.skip([rng.integers(len(one) + 1) for one in sequences[1:]])
    return tree


def dense_attention(tree, query, key, value, rule, scores):
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for branch in tree.branches:
        positions, path = torch.arange(len(branch.path)), torch.as_tensor(branch.path)
        own = slice(branch.shared, None)
        visible[path[own, None], path] = rule(0, 0, positions[own, None], positions)
    key, value = (one.repeat_interleave(query.shape[1] // key.shape[1], 1) for one in (key, value))
    products = torch.einsum("qhd,khd->hqk", query, key) * scores.scale
    if scores.softcap:
        products = scores.softcap * torch.tanh(products / scores.softcap)
    weights = products.exp() * visible
    sums = weights.sum(-1, keepdim=True) + (0 if scores.sinks is None else scores.sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / sums, value)


def errors_of(tree, rule, dtype, softcap=None, has_sinks=False, key_heads=2, value_width=8, device="cpu"):
    """The relative errors of the output, and of the gradient of each input."""
    size, own = 1 + max(int(one.path.max()) for one in tree.branches), len(tree.tokens)
    generator = torch.Generator().manual_seed(0)
    shapes = [(own, 4, value_width), (own, 4, 8), (size, key_heads, 8), (size, key_heads, value_width), (4,)]
    grad, *drawn = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    results = []
    for is_reference in (False, True):
        *inputs, sinks = (
            (one.double() if is_reference else one.to(device)).clone().requires_grad_() for one in drawn
        )
        scores = Scores(0.4, softcap, sinks if has_sinks else None)
        if is_reference:
            output = dense_attention(tree, *inputs, rule, scores)
        else:
            layout = TreeLayout(tree, torch.device(device))
            output = layout.attend(*inputs, Mask(layout, rule), scores)
        gradients = torch.autograd.grad(output, inputs + [sinks] * has_sinks, grad.to(output))
        results.append([one.detach().cpu().double() for one in (output, *gradients)])
    return [
        float((found - right).norm() / (1e-3 + right.norm())) for found, right in zip(*results, strict=True)
    ]


@settings(max_examples=150)
@given(
    st.builds(random_tree, st.integers(0, 10**6), st.integers(1, 9), st.booleans()),
    st.sampled_from(list(RULES)),
    st.sampled_from([None, 0.7]),
    st.booleans(),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([8, 5, 12]),
)
def test_any_tree_is_exact_with_windows_caps_sinks_and_grouped_heads(
    tree, rule, softcap, sinks, heads, width
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_BLOCK_SCORES_ON_CPU", 1)
        assert max(errors_of(tree, RULES[rule], torch.float64, softcap, sinks, heads, width)) < 1e-10


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_rounding_in_bf16_does_not_grow_with_the_trees_depth(softcap):
    deep = PrefixTree([np.array([0] * 3 * turn + [1]) for turn in range(1, 101)])
    assert max(errors_of(deep, causal_mask_function, torch.bfloat16, softcap)) < 0.01


def test_a_rule_with_gaps_is_not_taken_for_a_window():
    with pytest.raises(NotImplementedError, match="leaves out keys"):
        errors_of(random_tree(0, 9, False), lambda _, __, query, key: (query - key) % 3 != 1, torch.float32)


def episode(turns, length):
    """Each turn's last tokens are not in the next turn's context, so the tree is as deep as the turns."""
    tokens = np.random.default_rng(0).integers(3, 260, length).tolist()
    size = length // turns
    return [
        row(tokens[: end - size // 2], [end % 250 + 3] * (size // 2)) for end in range(size, length + 1, size)
    ]


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3_text", "gpt_oss"])
@pytest.mark.parametrize("turns", [1, 16])
def test_no_tensor_grows_faster_than_the_tokens(name, turns, monkeypatch):
    monkeypatch.setattr(kernels, "_BLOCK_SCORES_ON_CPU", 1)
    find_capabilities(model := tiny_model(name, max_position_embeddings=4096))

    def measured(length):
        saved = {}
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(id(t), t), lambda t: t)
        with TensorSizes() as recorded, hooks:
            rows = stack(episode(turns, length))
            torch.cat(compute_log_probs(model, rows, micro_batch_tokens=10**6)).sum().backward()
        return np.array([max(recorded.sizes), sum(one.numel() for one in saved.values())])

    assert (measured(1024) < 4.2 * measured(256)).all()


@pytest.mark.parametrize("fault", ["raises", "forward", "backward"])
def test_a_kernel_that_fails_its_trial_is_replaced_with_one_warning(fault, monkeypatch):
    class Faulty(kernels.CpuFlash):
        def forward(self, query, key, value):
            if fault == "raises":
                raise RuntimeError("no kernel image")
            return super().forward(query, key * (1 + (fault == "forward")), value)

        def backward(self, *tensors):
            of_query, of_key, of_value = super().backward(*tensors)
            return of_query, of_key * (fault != "backward"), of_value

    monkeypatch.setattr(tree_attention, "CpuFlash", Faulty)
    with pytest.warns(UserWarning, match="failed a trial") as caught:
        for name in ("llama", "gemma3_text"):
            assert_scorer_is_exact(model := use_cpu_kernels(tiny_model(name), "torch"), episode(4, 64))
            assert find_capabilities(model).packed
    assert len(caught) == 1
