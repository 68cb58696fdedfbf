"""Normalisers across real processes, which talk over loopback."""

import os
import random
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from helpers import groups, limit_memory, relative_error, stack, take_gradient, tiny_model
from loss_cases import Squared, flat, make_episodes, total, uncertain_only
from runs import wait_until
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torchrl_llm import GRPOLoss, shard_model
from torchrl_llm.trainers.distributed import ranks as distributed
from torchrl_llm.trainers.interrupts import Interruptions

OPTIONS = [{"objective": "dapo", "likelihood_coeff": 0.5}, {"objective": "gspo", "kl_to_ref_coeff": 0.1}]
OPTIONS += [{"objective": uncertain_only}]
CUTS = [0, 1]  # Rank 0 has no episode at all, or one of the five.


class Unshifted(Squared):
    shift = 0  # The loss here is -1.03, so adding 1 would magnify its rounding 40 times.


def check_sharding(batch):
    """Both ranks have the whole batch here, so FSDP's mean over ranks is the whole gradient."""
    GRPOLoss(plain := tiny_model(tie_word_embeddings=False)).backward(batch)
    expected = take_gradient(plain)
    for parts in ("", "layers", "layers and head"):
        model = tiny_model(tie_word_embeddings=False)
        for module in [*model.model.layers] * bool(parts) + [model.lm_head] * ("head" in parts) + [model]:
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
        GRPOLoss(model, micro_batch_size=4).backward(batch)
        gradient = torch.cat([parameter.grad.full_tensor().flatten() for parameter in model.parameters()])
        assert relative_error(gradient, expected) < 1e-5, parts


def check_shard_model(episodes, rank):
    """Each rank has its own part, so their numbers of passes differ, down to none."""
    cases = [("llama", OPTIONS[0]), ("bloom", OPTIONS[1]), ("qwen3_moe", {"entropy_coeff": 0.1})]
    for kind, name, options in [*((GRPOLoss, *case) for case in cases), (Unshifted, "llama", OPTIONS[2])]:
        plain, model = tiny_model(name), shard_model(tiny_model(name))
        expected = kind(plain, **options).backward(stack(flat(episodes)))
        whole = take_gradient(plain)
        for cut in CUTS:
            loss = kind(model, micro_batch_size=2, **options)
            output = loss.backward(stack(flat(episodes[cut:] if rank else episodes[:cut])))
            gradient = torch.cat([parameter.grad.full_tensor().flatten() for parameter in model.parameters()])
            model.zero_grad()
            assert relative_error(gradient, whole) < 1e-5, name
            torch.distributed.all_reduce(losses := total(output))
            assert losses.item() == pytest.approx(total(expected).item(), rel=1e-4)
            for metric in ("entropy", "clip_fraction", "ESS", "scored_tokens"):
                assert output[metric].item() == pytest.approx(expected[metric].item(), rel=1e-4)
    with pytest.raises(ValueError, match=r"loss\.backward"):
        loss(stack(flat(episodes)))


def check_prefixes_and_failures(rank):
    """The ranks keep different prefixes, and either may run out of memory at any point of a pass."""
    rows = [*groups(1, size=6, prompt=30), *groups(4, size=2, prompt=12)]
    for index, one in enumerate(rows):
        one.update({("log_probs", "response"): torch.full((6,), -5.5), "advantage": index - 5.5})
    cases = [
        ("lfm2", None, None),
        ("llama", 0, "forward"),
        ("llama", 1, "backward"),
        ("qwen3_moe", 0, "backward"),
    ]
    for name, failing, where in cases:
        plain, model = tiny_model(name), tiny_model(name)
        GRPOLoss(plain).backward(stack(rows))
        if failing == 0:
            model.gradient_checkpointing_enable()
        loss = GRPOLoss(shard_model(model), micro_batch_tokens=45 if failing is None else 100)
        loss.backward(own := stack(rows[6:] if rank else rows[:6]))
        if rank == failing:
            limit_memory(model, 35, where)
        with nullcontext() if failing is None else pytest.warns(UserWarning, match="ran out of memory"):
            loss.backward(own)
        gradient = torch.cat([parameter.grad.full_tensor().flatten() for parameter in model.parameters()])
        assert relative_error(gradient, 2 * take_gradient(plain)) < 1e-5, (name, failing, where)
    if rank:
        limit_memory(model, 2, "forward")
    with pytest.raises(torch.OutOfMemoryError, match="single row"), warnings.catch_warnings(action="ignore"):
        loss.backward(own)


def check_a_silent_rank(rank, folder):
    """The trainer's rank 0 gives up on a rank that never takes its order."""
    distributed._PATIENCE_OF_LEADER = timedelta(seconds=3)
    torch.distributed.barrier()
    ranks = distributed.Ranks(SimpleNamespace(is_sharded=True), Interruptions())
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"waited for the other ranks' backward.*within 3 seconds"):
            ranks.call("backward")
        (folder / "gave up").touch()
    wait_until((folder / "gave up").exists)


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    model, results = tiny_model(), []
    episodes = make_episodes(model, random.Random(0), 5)
    for options in OPTIONS:
        for cut in CUTS:
            loss = GRPOLoss(model, process_group=torch.distributed.group.WORLD, micro_batch_size=2, **options)
            output = loss.backward(stack(flat(episodes[cut:] if rank else episodes[:cut])))
            results.append((total(output), take_gradient(model)))
    torch.save(results, folder / f"{rank}.pt")
    check_sharding(stack(flat(episodes)))
    check_shard_model(episodes, rank)
    check_prefixes_and_failures(rank)
    check_a_silent_rank(rank, folder)
    torch.distributed.destroy_process_group()


def test_two_ranks_give_the_whole_gradient_also_if_one_is_empty_or_both_are_sharded(model, tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    results = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), strict=True)
    batch = stack(flat(make_episodes(model, random.Random(0), 5)))
    for options in OPTIONS:
        expected, gradient = total(GRPOLoss(model, **options).backward(batch)), take_gradient(model)
        for _ in CUTS:
            first, second = next(results)
            assert (first[0] + second[0]).item() == pytest.approx(expected.item(), rel=1e-5)
            assert relative_error(first[1] + second[1], gradient) < 1e-5
