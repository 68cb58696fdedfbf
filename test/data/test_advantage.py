import copy
import math
import pickle
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import row, stack
from tensordict import TensorDict, lazy_stack
from torchrl.data import (
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    TensorDictReplayBuffer,
)

from torchrl_llm import MCAdvantage, SSRReplayBuffer

BUFFERS = {
    "plain": lambda transform, size=64: ReplayBuffer(storage=LazyStackStorage(size), transform=transform),
    "list": lambda transform, size=64: ReplayBuffer(
        storage=ListStorage(size), transform=transform, collate_fn=lazy_stack
    ),
    "tensordict": lambda transform, size=64: TensorDictReplayBuffer(
        storage=LazyStackStorage(size), transform=transform
    ),
    "ssr": lambda transform, size=64: SSRReplayBuffer(size, transform=transform),
}


@pytest.fixture(params=BUFFERS)
def make_buffer(request):
    return BUFFERS[request.param]


def group(rewards, group_id=0, **others):
    return [
        row([3], [4] * (1 + i), reward=reward, group_id=group_id, **others)
        for i, reward in enumerate(rewards)
    ]


def advantages(batch):
    return batch["advantage"].flatten().tolist()


def estimate(rows, size, **options):
    return advantages(MCAdvantage(size, **options).inv(stack(rows)))


RETURNS = [3.0, 0.0, 1.0, 0.5]
MEAN, DEVIATION = statistics.mean(RETURNS), statistics.stdev(RETURNS)


@pytest.mark.parametrize(
    ("estimator", "formula"),
    [
        ("zscore", lambda value: (value - MEAN) / DEVIATION),
        ("centered", lambda value: value - MEAN),
        ("leave_one_out", lambda value: value - (sum(RETURNS) - value) / 3),
        ("batch_scaled", lambda value: (value - MEAN) / statistics.stdev(RETURNS + [9.0] * 4)),
        (lambda returns: returns - returns.min(), lambda value: value),
    ],
)
def test_estimators_match_their_formulas(estimator, formula):
    result = estimate(group(RETURNS) + group([9.0] * 4, 1), 4, estimator=estimator)
    assert result == pytest.approx([*map(formula, RETURNS), 0, 0, 0, 0], rel=1e-5)


def test_an_unscored_episode_is_left_out():
    assert estimate(group([1, math.nan, 0]), 3, estimator="centered") == [0.5, 0, -0.5]
    assert estimate(group([1, math.nan, math.nan]) + group([math.nan] * 3, 1), 3) == [0] * 6


def test_equal_rewards_give_exactly_zero():
    assert estimate(group([0.1] * 7), 7) == [0] * 7


def test_interleaved_groups_with_the_same_prompt_stay_two(make_buffer):
    buffer = make_buffer(MCAdvantage(2, estimator="centered"))
    first, second = group([1, 0]), group([10, 4], 1)
    buffer.extend(stack([first[0], second[0], first[1], second[1]]))
    assert advantages(buffer[:]) == [0.5, -0.5, 3, -3]
    assert buffer.sample(4)["advantage"].shape == (4, 1, 1)
    assert "advantage" not in first[0]


def test_all_turns_of_an_episode_share_its_advantage_and_wait_for_its_end(make_buffer):
    def turn(episode, number, reward, done):
        return row(
            [3] * (1 + number), [4], reward=reward, group_id=0, episode_id=episode, turn=number, done=done
        )

    buffer = make_buffer(MCAdvantage(2, estimator="centered"))
    buffer.extend(stack([turn(0, 0, 0, False), turn(1, 0, 0, True)]))
    assert len(buffer) == 0
    buffer.extend(stack([turn(0, 1, 1, True)]))
    assert advantages(buffer[:]) == [0.5, 0.5, -0.5]


@pytest.mark.parametrize("turns", [(0.1, 0.2), (1.1, 2.2), (10.1, 20.2), (100.3, -100.1), (0.1,) * 30])
def test_turns_that_add_up_to_the_same_return_have_no_advantage(turns):
    def episode(number, rewards):
        return [
            row([3], [4], reward=one, group_id=0, episode_id=number, turn=turn, done=turn == len(rewards) - 1)
            for turn, one in enumerate(rewards)
        ]

    advantage = MCAdvantage(2)
    assert not any(advantages(advantage.inv(stack(episode(0, turns) + episode(1, [sum(turns)])))))
    assert advantage.counts["flat_groups"] == 1
    assert estimate(episode(0, turns) + episode(1, [sum(turns) + 1e-3]), 2)[-1] > 0.7


def test_two_writers_each_add_half_of_each_group(make_buffer):
    buffer = make_buffer(MCAdvantage(4, estimator="centered"), 200)

    def write(reward):
        for group_id in range(50):
            buffer.extend(stack(group([reward] * 2, group_id)))

    with ThreadPoolExecutor(2) as writers:
        list(writers.map(write, [0, 1]))
    assert sorted(advantages(buffer[:])) == [-0.5] * 100 + [0.5] * 100


def test_rows_added_one_by_one_are_stored_as_rows(make_buffer):
    buffer = make_buffer(MCAdvantage(2, estimator="centered"))
    for one in group([1, 0]) + group([0, 4], 1):
        buffer.add(one)
    assert advantages(buffer[:]) == [0.5, -0.5, -2, 2]


def test_dense_rows_go_into_a_tensor_storage():
    buffer = ReplayBuffer(storage=LazyTensorStorage(8), transform=MCAdvantage(2, estimator="centered"))
    rewards = torch.tensor([1.0, 0, 0, 4]).view(2, 2, 1)
    buffer.extend(
        TensorDict({"group_id": torch.tensor([[0, 0], [1, 1]]), ("next", "reward"): rewards}, [2, 2])
    )
    assert advantages(buffer[:]) == [0.5, -0.5, -2, 2]


def test_emptying_the_buffer_drops_a_half_full_group(make_buffer):
    buffer = make_buffer(transform := MCAdvantage(2, estimator="centered"))
    buffer.extend(stack(group([100])))
    buffer.empty()
    assert transform.held_rows == 0
    buffer.extend(stack(group([1, 0])))
    assert advantages(buffer[:]) == [0.5, -0.5]


@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_a_half_full_group_is_saved_with_the_buffer(make_buffer, way):
    buffer = make_buffer(MCAdvantage(2, estimator="centered"))
    buffer.extend(stack(group([1])))
    if way == "state_dict":
        restored = make_buffer(MCAdvantage(2, estimator="centered"))
        restored.load_state_dict(buffer.state_dict())
    else:
        restored = copy.deepcopy(buffer) if way == "deepcopy" else pickle.loads(pickle.dumps(buffer))
    buffer.empty()
    restored.add(group([0])[0])
    assert (advantages(restored[:]), len(restored), len(buffer)) == ([0.5, -0.5], 2, 0)


def test_abandoned_groups_are_bounded_counted_and_reported():
    transform = MCAdvantage(2, max_held_groups=3)
    with pytest.warns(UserWarning, match="oldest are dropped"):
        for group_id in range(10):
            transform.inv(stack(group([1], group_id)))
    assert (transform.held_rows, transform.counts["evicted_groups"]) == (3, 7)


def test_flat_groups_and_truncated_episodes_can_be_dropped():
    rows = group([1, 1, math.nan]) + group([3, 0], 1) + group([0], 1, truncated=True)
    assert estimate(rows, 3, estimator="centered", drop_flat_groups=True) == [2, -1, -1]
    assert estimate(rows, 3, estimator="centered", drop_truncated=True) == [0, 0, 0, 2, -1]
    assert MCAdvantage(3, drop_flat_groups=True).inv(stack(rows[:3])) is None


def test_sizes_that_cannot_work_are_refused(make_buffer):
    with pytest.raises(ValueError, match="no others to be compared with"):
        MCAdvantage(1)
    with pytest.raises(ValueError, match="holds 3 rows, too few for a group of 4"):
        make_buffer(MCAdvantage(4), 3).extend(stack(group([1])))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([row([9], [4], reward=0, group_id=0)], "two different prompts"),
        (group([0, 0]), "3 episodes, but grpo_size is 2"),
        (group([0, 0], 1, episode_id=5, turn=0), "came twice"),
        (group([math.inf]), "infinite"),
        ([row([3], [4], reward=0)], "group_id"),
    ],
)
def test_a_refused_write_names_the_cause_and_loses_nothing(rows, cause):
    transform = MCAdvantage(2, estimator="centered")
    transform.inv(stack(group([1])))
    with pytest.raises((ValueError, KeyError), match=cause):
        transform.inv(stack(rows))
    assert advantages(transform.inv(stack(group([0])))) == [0.5, -0.5]


def test_a_bad_estimator_is_refused():
    with pytest.raises(ValueError, match="one of zscore"):
        MCAdvantage(2, estimator="z")
    with pytest.raises(ValueError, match="one finite advantage each"):
        estimate(group([1, 1]), 2, estimator=lambda returns: returns / returns.std())


def test_emptying_a_restored_buffer_drops_the_restored_half_group(make_buffer):
    buffer, restored = make_buffer(MCAdvantage(2)), make_buffer(transform := MCAdvantage(2))
    buffer.extend(stack(group([1])))
    restored.load_state_dict(buffer.state_dict())
    assert transform.held_rows == 1
    restored.empty()
    assert transform.held_rows == 0


def test_two_prompts_under_one_id_are_found_without_turn_numbers():
    rows = [row([3 + episode], [4], reward=0, group_id=0, episode_id=episode) for episode in range(2)]
    with pytest.raises(ValueError, match="two different prompts"):
        estimate(rows, 2)


def test_calling_it_like_a_module_says_what_to_do():
    with pytest.raises(ValueError, match=r"inv\(batch\)"):
        MCAdvantage(2)(stack(group([1, 0])))


def test_a_plain_list_of_rows_is_taken():
    buffer = BUFFERS["list"](MCAdvantage(2, estimator="centered"))
    buffer.extend(group([1, 0]))
    assert advantages(buffer[:]) == [0.5, -0.5]
