"""Kept sets on their way through buffers, files, other processes and TorchRL's padded layout."""

import copy
import random

import pytest
import torch
from helpers import ROOT, relative_error, row, stack, take_gradient
from kept_cases import sets_of, truncated_episodes, with_sets
from loss_cases import flat
from multi_turn import make_env
from torchrl.collectors import Collector
from torchrl.data import (
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives.llm import GRPOLoss as StockLoss

from torchrl_llm import (
    FullSequences,
    GRPOLoss,
    MCAdvantage,
    SSRReplayBuffer,
    SyncLLMCollector,
    TransformersPolicy,
)
from torchrl_llm.data.rows import rows_of
from torchrl_llm.data.serialization import RowStorage, pack_rows, unpack_rows

WIDTHS = {"prompt_width": 40, "response_width": 8}


def make_policy(model, tokenizer):
    return TransformersPolicy(model, tokenizer, max_new_tokens=4, top_k=20, top_p=0.7, seed=0)


def by_turn(batch):
    return {(int(one["episode_id"]), int(one["turn"])): sets_of(one) for one in rows_of(batch)}


@pytest.mark.parametrize(
    "make_buffer",
    [
        lambda **options: ReplayBuffer(storage=LazyStackStorage(64), **options),
        lambda **options: TensorDictReplayBuffer(storage=LazyStackStorage(64), **options),
        lambda **options: ReplayBuffer(storage=ListStorage(64), collate_fn=stack, **options),
        SSRReplayBuffer,
    ],
)
def test_rethought_turns_keep_their_sets_through_a_message_and_a_buffer(make_buffer, model, tokenizer):
    batch = SyncLLMCollector(make_env(tokenizer, 3), make_policy(model, tokenizer)).next()
    (buffer := make_buffer(transform=MCAdvantage(3))).extend(stack(unpack_rows(pack_rows(batch))))
    assert batch["turn"].max() > 0
    for _ in range(2):
        drawn = buffer.sample(4)
        assert by_turn(drawn).items() <= by_turn(batch).items()
        assert drawn[0]["kept", "tokens"].dtype == torch.int32
        assert GRPOLoss(model, entropy_coeff=0.1)(drawn)["kl_to_inference"] < 1e-9


def test_a_stock_collector_gives_each_turn_its_own_sets(model, tokenizer):
    env, policy = make_env(tokenizer, 3), make_policy(model, tokenizer)
    batch = Collector(env, policy, frames_per_batch=18, total_frames=18, use_buffers=False).next()
    output = GRPOLoss(model)(stack(one.set("advantage", torch.ones(1)) for one in rows_of(batch)))
    assert output["log_prob_gap"] < 1e-5 and output["fresh_tokens"] > 18


def stored_row(episode):
    one = row([3], [4, 5], group_id=episode // 2, episode_id=episode, turn=0, reward=episode, done=True)
    return with_sets(one, [[4], [70_000 + episode, 5]])


def test_a_saved_buffer_keeps_the_sets_of_stored_and_of_held_rows(tmp_path):
    (buffer := SSRReplayBuffer(8, transform=MCAdvantage(2))).extend(stack(map(stored_row, range(3))))
    buffer.dumps(tmp_path)
    (loaded := SSRReplayBuffer(8, transform=MCAdvantage(2))).loads(tmp_path)
    loaded.extend(stack([stored_row(3)]))
    assert by_turn(loaded.sample(2)) == by_turn([*map(stored_row, range(4))])


def test_stored_rows_of_format_2_open():
    (storage := RowStorage(8)).loads(ROOT / "test/format_2/rows")
    assert by_turn(storage[:]) == by_turn([stored_row(0), stored_row(1)])


def test_only_a_state_with_truncated_rows_is_closed_to_releases_that_would_misread_them():
    for one, number in [(stored_row(0), 2), (stored_row(0).exclude("kept", "top_k", "top_p"), 1)]:
        storage, advantage = RowStorage(2), MCAdvantage(2)
        storage.set(0, one)
        advantage.inv(stack([one]))
        assert storage.state_dict()["format"] == advantage.get_extra_state()["format"] == number


def test_a_dense_storage_takes_truncated_and_plain_rows_for_our_loss_alone(model, tokenizer):
    rows = [one.exclude("masks") for one in flat(truncated_episodes(model, random.Random(0), 5))]
    for one in rows:
        one["policy_versions", "response"] = torch.ones_like(one["tokens", "response"])  # As a worker's have.
    loss = GRPOLoss(model, kl_to_ref_coeff=0.1, entropy_coeff=0.1)
    loss.backward(stack(rows))
    expected = take_gradient(model)
    buffer = ReplayBuffer(storage=LazyTensorStorage(32), transform=FullSequences(**WIDTHS, kept_width=70))
    buffer.extend(stack(rows))
    wider = FullSequences(**WIDTHS, kept_width=80)(buffer[:])
    assert wider["kept", "tokens"].shape == (len(rows), 80) and 0 in wider["top_k"]
    for batch in (buffer[:], wider):
        loss.backward(batch)
        assert relative_error(take_gradient(model), expected) < 1e-5
    wrapper = TransformersWrapper(
        model, tokenizer=copy.deepcopy(tokenizer), input_mode="tokens", generate=False, pad_output=True
    )
    with pytest.raises(KeyError, match=r"log.prob"):
        StockLoss(wrapper, entropy_bonus=False, masking_strategy="rlhf")(wider)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "top_k or top_p.*whole vocabulary"),
        (WIDTHS, "give a kept_width"),
        ({**WIDTHS, "kept_width": 2}, "needs 3 tokens, but kept_width is 2"),
        ({"kept_width": 9}, "give prompt_width"),
    ],
)
def test_a_conversion_that_would_lose_the_sets_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        FullSequences(**options)(stored_row(0))
