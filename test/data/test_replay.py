import itertools
import json
import warnings
from collections import Counter

import pytest
import torch
from helpers import plain_log_probs, row, stack
from multi_turn import make_env
from scipy.stats import chisquare
from torchrl.data import LazyStackStorage, ReplayBuffer, TensorDictReplayBuffer

from torchrl_llm import (
    GRPOLoss,
    MCAdvantage,
    SSRReplayBuffer,
    SSRSampler,
    SyncLLMCollector,
    TransformersPolicy,
)


def episodes(advantages, first_id=0, version=0, turns=lambda episode: 1):
    return stack(
        row(
            [3],
            [4],
            advantage=[[float(advantage)]],
            episode_id=episode,
            turn=turn,
            done=turn == turns(episode) - 1,
            policy_version=version,
        )
        for episode, advantage in enumerate(advantages, first_id)
        for turn in range(turns(episode))
    )


def ids(batch):
    return batch["episode_id"].tolist()


def filled(advantages, capacity=1000, **options):
    """A buffer in which these episodes are no longer fresh."""
    buffer = SSRReplayBuffer(capacity, seed=0, **options)
    buffer.extend(episodes(advantages))
    buffer.sample(1)
    return buffer


@pytest.mark.parametrize("alpha", [0.0, 0.5, 1.0, 2.0])
@pytest.mark.parametrize("keep_fresh", [True, False])
def test_episodes_are_drawn_in_proportion_to_their_advantage(alpha, keep_fresh):
    magnitudes = torch.tensor([0.5, 1.0, 2.0, 0.25, 3.0])
    # Spread over several blocks of the sum table, with different numbers of turns.
    advantages = [
        value for index, size in enumerate(magnitudes) for value in [(-1) ** index * size, *[0] * 60]
    ]
    buffer = SSRReplayBuffer(1000, alpha=alpha, keep_fresh=keep_fresh, seed=0)
    buffer.extend(episodes(advantages, turns=lambda episode: 1 + episode % 3))
    buffer.sample(1)
    slots, _ = buffer.sampler.sample(buffer.storage, 20_000)
    first_slots = {slot: int(one["episode_id"]) for slot, one in enumerate(buffer[:]) if one["turn"] == 0}
    counts = Counter(first_slots[slot] for slot in slots.tolist() if slot in first_slots)
    assert sorted(counts) == [0, 61, 122, 183, 244]
    shares = magnitudes.double() ** alpha
    assert chisquare([counts[key] for key in sorted(counts)], 20_000 * shares / shares.sum()).pvalue > 0.01


def test_a_batch_keeps_fresh_episodes_that_teach_and_is_topped_up():
    buffer = filled([1, -1, 0])
    buffer.extend(episodes([0, 0.01, 0, -0.01], first_id=10, version=3))
    batch = buffer.sample(6)
    assert ids(batch)[:2] == [11, 13]
    assert set(ids(batch)[2:]) <= {0, 1}
    assert batch["replayed"].tolist() == [False] * 2 + [True] * 4
    assert batch["age"].tolist() == [0] * 2 + [3] * 4
    assert buffer.sample(50)["replayed"].all()
    assert not batch["replayed"][0]
    assert "replayed" not in buffer[0]


def test_fresh_episodes_are_never_cut_and_never_padded_with_themselves():
    buffer = SSRReplayBuffer(10)
    buffer.extend(episodes([1, 2, 3]))
    assert ids(buffer.sample(2)) == [0, 1, 2]
    buffer.empty()
    buffer.extend(episodes([1, 0], first_id=5))
    assert ids(buffer.sample(4)) == [5]


def test_wholly_prioritised_draws_treat_fresh_episodes_like_the_rest():
    buffer = filled([1], keep_fresh=False)
    buffer.extend(episodes([1e-9, 1], first_id=1))
    batch = buffer.sample(40)
    assert set(zip(ids(batch), batch["replayed"].tolist(), strict=True)) == {(0, True), (2, False)}


def test_an_empty_buffer_raises_and_all_zero_advantages_give_the_fresh_rows():
    buffer = SSRReplayBuffer(10, batch_size=4, alpha=0)
    assert not buffer.can_sample()
    with pytest.raises(RuntimeError, match="empty buffer"):
        buffer.sample()
    buffer.extend(episodes([0, 0]))
    assert ids(buffer.sample()) == [0, 1]
    assert not buffer.can_sample()
    with pytest.raises(RuntimeError, match="nothing to draw"):
        buffer.sample()


def test_extreme_priorities_still_draw():
    assert set(ids(filled([1e-30, 1e30], alpha=50).sample(20))) == {1}
    assert set(ids(filled([1e-30], alpha=50).sample(20))) == {0}


def test_old_episodes_expire():
    buffer = filled([1], max_age=2)
    buffer.extend(episodes([1], first_id=1, version=2))
    assert set(ids(buffer.sample(30))) == {0, 1}
    buffer.sampler.policy_version = 3
    assert set(ids(buffer.sample(30))) == {1}


def test_earlier_episodes_are_cleared_every_so_many_draws():
    buffer, seen = SSRReplayBuffer(100, clear_every=3, seed=0), []
    for step in range(5):
        buffer.extend(episodes([1], first_id=step))
        seen.append(set(ids(buffer.sample(50))))
    assert seen == [{0}, {0, 1}, {0, 1, 2}, {3}, {3, 4}]


@pytest.mark.parametrize("draw_between", [True, False])
def test_an_episode_that_lost_a_row_to_the_capacity_is_never_drawn(draw_between):
    buffer = SSRReplayBuffer(5, seed=0)
    buffer.extend(episodes([1, 1], turns=lambda _: 2))
    if draw_between:
        buffer.sample(1)
    buffer.extend(episodes([1], first_id=2, turns=lambda _: 2))
    buffer.sample(1)
    batch = buffer.sample(30)
    assert set(ids(batch)) == {1, 2}
    assert batch["turn"].tolist() == [0, 1] * 30


def test_an_episode_waits_for_its_last_turn():
    lone = SSRReplayBuffer(10)
    lone.add(episodes([1], turns=lambda _: 2)[0])
    assert not lone.can_sample(1)
    buffer, rows = filled([1]), episodes([1], first_id=1, turns=lambda _: 2)
    buffer.add(rows[0])
    assert ids(buffer.sample(2)) == [0, 0]
    buffer.add(rows[1])
    assert ids(buffer.sample(2)) == [1, 1, 0]


@pytest.mark.parametrize("buffer_class", [ReplayBuffer, TensorDictReplayBuffer])
def test_the_sampler_works_in_stock_buffers(buffer_class):
    buffer = buffer_class(storage=LazyStackStorage(10), sampler=SSRSampler(seed=0), batch_size=2)
    for first_id in (0, 2):
        buffer.extend(episodes([1, 0], first_id))
        batch, info = buffer.sample(return_info=True)
    assert (ids(batch), info["replayed"].tolist()) == ([2, 0], [False, True])


def test_replayed_rows_keep_their_log_probs_so_their_ratio_is_real(model, tokenizer):
    buffer = SSRReplayBuffer(100, transform=MCAdvantage(3), seed=0)
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=4, seed=0)
    SyncLLMCollector(make_env(tokenizer, 3), policy, replay_buffer=buffer).next()
    buffer.sample(6)
    with torch.no_grad():
        model.model.norm.weight.mul_(1.5)
        batch = buffer.sample(6)
        shifts = torch.cat([plain_log_probs(model, one) - one["log_probs", "response"] for one in batch])
    output = GRPOLoss(model, objective="gspo").backward(batch)
    assert output["kl_to_inference"].item() == pytest.approx(
        (shifts.exp() - shifts - 1).mean().item(), rel=1e-3
    )
    assert output["kl_to_inference"] > 0.01
    assert output["fresh_tokens"] == 0


@pytest.mark.parametrize("way", ["dumps", "state_dict"])
def test_a_saved_buffer_draws_the_same_batches(model, tokenizer, tmp_path, way):
    def make(seed):
        return SSRReplayBuffer(
            40, batch_size=9, transform=MCAdvantage(3), max_age=3, clear_every=5, seed=seed
        )

    collector = SyncLLMCollector(
        make_env(tokenizer, 3), TransformersPolicy(model, tokenizer, max_new_tokens=4, seed=0)
    )
    batches = [(collector.next(), collector.update_policy_weights_())[0] for _ in range(8)]
    buffer, restored = make(0), make(1)
    for batch in batches[:3]:
        buffer.extend(batch)
        buffer.sample()
    buffer.extend(batches[3][:-1])  # One group is fresh, and one is not yet complete.
    if way == "dumps":
        buffer.dumps(tmp_path / "buffer")
        restored.loads(tmp_path / "buffer")
    else:
        torch.save(buffer.state_dict(), tmp_path / "state.pt")
        restored.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))

    for batch in [batches[3][-1:], *batches[4:]]:
        buffer.extend(batch)
        restored.extend(batch)
        for one, other in itertools.zip_longest(buffer.sample(), restored.sample()):
            assert (one.filter_non_tensor_data() == other.filter_non_tensor_data()).all()
            assert all(
                one[key] == other[key] for key in ("context", "messages", "answer", ("text", "response"))
            )


def test_a_damaged_or_newer_save_is_refused_and_the_buffer_stays(tmp_path):
    buffer = filled([1, 2])
    buffer.dumps(tmp_path / "buffer")
    rows = tmp_path / "buffer" / "storage" / "rows.json"
    saved = rows.read_text()
    for text, cause in [
        (saved[:50], "damaged"),
        (json.dumps({**json.loads(saved), "format": 3}), "format 3"),
    ]:
        rows.write_text(text)
        with pytest.raises(ValueError, match=cause):
            buffer.loads(tmp_path / "buffer")
    assert set(ids(buffer.sample(20))) == {0, 1}


@pytest.mark.parametrize("writes", [[3], [2, 1]])
def test_overwriting_rows_that_were_never_drawn_brings_a_warning(writes):
    buffer, written = SSRReplayBuffer(6, seed=0), itertools.count(0, 10)
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            buffer.extend(episodes([1, -1], next(written), turns=lambda episode: 3))
            buffer.sample(2)
    with pytest.warns(UserWarning, match="overwritten before any draw"):
        for count in writes:
            buffer.extend(episodes([1] * count, next(written), turns=lambda episode: 3))
