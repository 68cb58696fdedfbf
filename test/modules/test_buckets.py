"""Weights in buckets. The references are the tensors themselves, and transformers' own checkpoints."""

import os
import subprocess
import sys
import weakref
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
from helpers import tiny_model
from safetensors.torch import load_file
from torch import distributed

from torchrl_llm.modules import buckets
from torchrl_llm.modules.buckets import Entry, StreamedWeights, into_buckets, size_of
from torchrl_llm.modules.model.lazy import LazyTensor
from torchrl_llm.modules.model.weights import checkpoint_weights, link_weights, streamed


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), atol=0, rtol=0)


def test_buckets_are_bounded_and_few_at_the_shapes_of_a_7b_model():
    layer = [(3584, 3584), (3584,), (512, 3584), (512,), (512, 3584), (512,), (3584, 3584)]
    layer += [(18944, 3584)] * 3 + [(3584,)] * 2
    shapes = [(152064, 3584), *layer * 28, (3584,), (152064, 3584)]
    entries = [Entry(str(index), shape, torch.bfloat16) for index, shape in enumerate(shapes)]
    made = into_buckets(entries)
    assert [entry for bucket in made for entry in bucket] == entries
    assert all(size_of(bucket) <= 256 << 20 or len(bucket) == 1 for bucket in made)
    assert len(made) < len(entries) / 3


def test_any_tensor_survives_and_only_what_saves_bytes_is_rounded():
    weights = {
        "odd": torch.randn(3).half(),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 2),
        "flags": torch.tensor([True, False, True]),
        "strided": torch.randn(3, 5, dtype=torch.float64).T,
        "rounded": torch.randn(4, 4),
    }
    assert_same(StreamedWeights.of(weights).items(), weights)
    wanted = {"rounded": torch.bfloat16, "scalar": torch.bfloat16, "odd": torch.float32}
    narrowed = StreamedWeights.of(weights).narrowed(wanted)
    assert_same(narrowed.items(), weights | {"rounded": weights["rounded"].bfloat16()})


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_linked_model_reads_each_bucket_once_and_holds_two_at_most(name, monkeypatch, tmp_path):
    monkeypatch.setattr(buckets, "_LEAST_BYTES", 5000)
    trained, passing = tiny_model(name, seed=1, num_hidden_layers=3), tiny_model(name, num_hidden_layers=3)
    weights, reads, alive = streamed(trained), [], []

    def read(bucket):
        assert sum(one() is not None for one in alive) < 2
        reads.append(bucket)
        alive.append(weakref.ref((content := weights.read(bucket)).untyped_storage()))
        return content

    link_weights(replace(weights, read=read), passing, torch.bfloat16)
    assert all(isinstance(one, LazyTensor) for one in passing.parameters())
    found = {name: one.clone() for name, one in checkpoint_weights(passing, torch.bfloat16)}
    assert len(reads) == len(set(reads)) > 5
    assert {entry.dtype for bucket in reads for entry in bucket} == {torch.bfloat16}
    trained.bfloat16().save_pretrained(tmp_path)
    assert_same(found, {"lm_head.weight": trained.lm_head.weight} | load_file(tmp_path / "model.safetensors"))


def gather_on(rank, folder):
    from torch.distributed.tensor import Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = f"file://{folder}/store"
    distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    mesh, exchanges, exchange = (
        distributed.init_device_mesh("cpu", (2,)),
        [],
        distributed.all_gather_into_tensor,
    )
    distributed.all_gather_into_tensor = lambda whole, *rest: (
        exchanges.append(len(whole)) or exchange(whole, *rest)
    )
    torch.manual_seed(0)
    shapes = {"even": (64, 32), "uneven": (5, 3), "on one rank": (1, 7), "columns": (4, 6), "whole": (3,)}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    sharded = {
        name: one if name == "whole" else distribute_tensor(one, mesh, [Shard(int(name == "columns"))])
        for name, one in weights.items()
    }
    found = StreamedWeights.of(sharded).narrowed({"even": torch.bfloat16}).items()
    assert_same(found, weights | {"even": weights["even"].bfloat16()})
    assert len(exchanges) == 1 and exchanges[0] < weights["even"].nbytes * 0.6
    distributed.destroy_process_group()


def test_ranks_gather_a_bucket_in_one_exchange_of_rounded_shards(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, __file__, str(rank), str(tmp_path)] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    assert [rank.wait(300) for rank in ranks] == [0, 0]


if __name__ == "__main__":
    gather_on(int(sys.argv[1]), sys.argv[2])
