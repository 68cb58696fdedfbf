"""Truncated rows on the simulated device: their numbers in bf16, and their launches, waits and memory."""

import random

import numpy as np
import pytest
import torch
from helpers import groups, relative_error, stack, tiny_model
from kept_cases import truncate

from torchrl_llm import GRPOLoss, use_mixed_precision
from torchrl_llm.data.kept import KeptSets
from torchrl_llm.modules.model.head import Head, LogitMap


def random_sets(tokens, size, among):
    rng = np.random.default_rng(0)
    ids = np.stack([rng.choice(among, size, replace=False) for _ in range(tokens)])
    return KeptSets(ids.ravel(), np.full(tokens, size)), torch.from_numpy(ids)


@pytest.mark.parametrize(("among", "logit_map"), [(50, LogitMap(1.0, 3.0)), (260, LogitMap()), (260, None)])
def test_in_bf16_the_head_renormalises_the_logits_that_the_sampler_gets(among, logit_map, simulated):
    model = use_mixed_precision(tiny_model("phi").cuda())
    head, (sets, ids), grad = Head(model, logit_map), random_sets(40, 5, among), torch.randn(2, 40)
    states = torch.randn(40, 32 if logit_map else 260).cuda().requires_grad_()
    inputs = [states, model.lm_head.weight, model.lm_head.bias] if logit_map else [states]
    with torch.autocast("cuda", torch.bfloat16):
        scores = head.score(states, ids[:, 0].cuda(), torch.ones(40).cuda(), True, sets)
        with torch.no_grad():
            sampled = head.logits(states).cpu().gather(1, ids).log_softmax(-1)
    torch.testing.assert_close(scores[0].cpu(), sampled[:, 0], atol=1e-5, rtol=0)

    rounded = [one.detach().cpu().bfloat16().double().requires_grad_() for one in inputs]
    logits = torch.nn.functional.linear(*rounded) if logit_map else rounded[0]
    log_probs = (3 * (logits / 3).tanh() if among == 50 else logits).gather(1, ids).log_softmax(-1)
    expected = torch.stack([log_probs[:, 0], -(log_probs.exp() * log_probs).sum(-1)])
    gradients = torch.autograd.grad(scores, inputs, grad.cuda()), torch.autograd.grad(expected, rounded, grad)
    for found, right in zip(*gradients, strict=True):
        assert relative_error(found.cpu(), right) < 0.005


def test_launches_and_waits_do_not_grow_with_the_truncated_rows(simulated):
    model = use_mixed_precision(tiny_model(vocab_size=4000).cuda())
    loss, counts = GRPOLoss(model, entropy_coeff=0.1, micro_batch_tokens=4096), []
    for size in (2, 4, 16):  # The first call also probes the model.
        rows = truncate(groups(2, size=size), random.Random(0))
        for one in rows:
            one.update({"advantage": torch.tensor(1.0), ("log_probs", "response"): torch.full((6,), -1.0)})
        simulated.reset()
        loss.backward(stack(rows))
        counts.append((simulated.launches, simulated.waits))
    assert counts[1] == counts[2]


@pytest.mark.parametrize(("among", "share"), [(4000, 0.6), (152_064 // 4, 1), (152_064, 1.02)])
def test_a_7b_heads_memory_is_bounded_however_many_ids_the_sets_have(among, share, simulated):
    """In the last case two chunks take the whole head, and the short third one copies its rows too."""
    (sets, _), peaks = random_sets(1800, 200, among), []
    with simulated.dry():
        model = use_mixed_precision(tiny_model())
        model.lm_head = torch.nn.Linear(3584, 152_064, bias=False, device="cuda")
        states, ones = torch.ones(1800, 3584, device="cuda"), torch.ones(1800, device="cuda")
        for own in (None, sets):
            model.zero_grad()
            simulated.reset()
            before = simulated.live
            Head(model, LogitMap()).score(states, ones.long(), ones, True, own).sum().backward()
            peaks.append(simulated.peak - before)
    assert peaks[1] <= share * peaks[0]
