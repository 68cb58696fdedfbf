"""The quick entries of a row, against what tensordict and torch make of the same values."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from tensordict import (
    NonTensorData,
    TensorDict,
    is_tensor_collection,
    lazy_stack,
    set_capture_non_tensor_stack,
)
from tensordict.utils import is_non_tensor
from torch.utils._pytree import tree_map
from torchrl.data import LazyStackStorage, ReplayBuffer
from torchrl.envs import TransformedEnv

from torchrl_llm import LLMEnv, MCAdvantage, Reward, SyncLLMCollector
from torchrl_llm.data.entries import entry, new_row, tensor_of, wrap
from torchrl_llm.data.rows import TEXT, rows_of, stack_rows, write_object


def make_row(wrapper, make=TensorDict):
    objects = {"ids": (1, 2), "messages": [{"content": "a"}], "answer": None, "text": "b"}
    objects["info"] = {"pair": ([1], 2), "ordered": OrderedDict(tests=[3])}
    return make({key: wrapper(value) for key, value in objects.items()} | {"turn": torch.tensor(1)})


def contents(value):
    """All that can be seen of a result."""
    if is_non_tensor(value):
        return value.shape, value.device, value.is_locked, type(value).__name__, value.tolist()
    if is_tensor_collection(value):
        return type(value), value.shape, value.is_locked, {key: contents(own) for key, own in value.items()}
    return value.tolist() if torch.is_tensor(value) else value


def written_at(row, other):
    batch = lazy_stack([row, other])
    batch[0] = other.clone().set("text", "c")
    return batch


def merged(row, other):
    with set_capture_non_tensor_stack(True):
        return lazy_stack([row, other]).get("text")


USES = {
    "nothing": lambda row, other: row,
    "item": lambda row, other: [row["ids"], row["answer"], row.get("text").data],
    "copy": lambda row, other: row.copy(),
    "clone": lambda row, other: row.clone(),
    "deepcopy": lambda row, other: copy.deepcopy(row),
    "copy_module": lambda row, other: copy.copy(row.get("text")),
    "pickle": lambda row, other: pickle.loads(pickle.dumps(row)),
    "lock": lambda row, other: row.lock_(),
    "unlock": lambda row, other: row.unlock_().lock_().unlock_(),
    "to": lambda row, other: row.to("cpu"),
    "apply": lambda row, other: row.apply(torch.neg),
    "tree_map": lambda row, other: tree_map(torch.neg, row),
    "expand": lambda row, other: row.expand(2),
    "unsqueeze": lambda row, other: row.unsqueeze(0),
    "empty": lambda row, other: row.get("text").empty(),
    "zeros_like": lambda row, other: torch.zeros_like(row),
    "to_dict": lambda row, other: row.exclude("turn").to_dict(),
    "equal": lambda row, other: [(row == other).all(), (other == row).all()],
    "stack": lambda row, other: torch.stack([row, other]),
    "stack_second": lambda row, other: torch.stack([other, row]),
    "column": lambda row, other: lazy_stack([row, other])["messages"],
    "written_at": written_at,
    "merged": merged,
    "set_": lambda row, other: row.set_("text", NonTensorData("c")),
    "update": lambda row, other: row.update({"text": NonTensorData("c")}),
    "update_from": lambda row, other: other.set("text", "c").update_(row),
    "assign": lambda row, other: setattr(row.get("text"), "data", "c") or row,
    "nested": lambda row, other: TensorDict(inner=row, device="cpu"),
}


@pytest.mark.filterwarnings("ignore:set_capture_non_tensor_stack")
@pytest.mark.parametrize("use", USES)
def test_a_quick_row_acts_as_a_plain_one(use):
    expected = contents(USES[use](make_row(NonTensorData), make_row(NonTensorData)))
    for other in (NonTensorData, wrap):
        assert contents(USES[use](make_row(wrap, new_row), make_row(other))) == expected


def test_a_quick_row_is_stored_as_a_plain_one(tmp_path):
    assert b"torchrl_llm" not in pickle.dumps(make_row(wrap, new_row))
    make_row(wrap, new_row).exclude("info").memmap(tmp_path)
    assert type(TensorDict.load_memmap(tmp_path).get("text")) is NonTensorData


@pytest.mark.parametrize("changes_the_copy", [False, True])
def test_no_change_passes_between_a_row_and_its_shallow_copy(changes_the_copy):
    row = make_row(wrap, new_row)
    changed, kept = (row.copy(), row) if changes_the_copy else (row, row.copy())
    changed["messages"][0]["content"] = "c"
    changed["messages"].append({})
    changed["info"]["pair"][0].append(4)
    changed["info"]["ordered"]["tests"].append(5)
    changed.set_("text", NonTensorData("c")).lock_()
    assert contents(kept) == contents(make_row(NonTensorData))


def test_a_step_builds_no_wrapper_and_keeps_its_copies_apart(tokenizer):
    def meddling(info, response):
        info["tests"].append("of the reward")
        return len(response)

    def policy(batch):
        for row, text in zip(rows_of(batch), ["a", "bb"], strict=True):
            write_object(row, TEXT, text)
        return batch

    env = LLMEnv([{"prompt": "Hello", "tests": []}], tokenizer, group_size=2)
    batch = SyncLLMCollector(TransformedEnv(env, Reward(meddling)), policy).next()
    buffer = ReplayBuffer(storage=LazyStackStorage(2), transform=MCAdvantage(2))
    buffer.extend(batch)
    stored = buffer[:]
    for row in (*rows_of(batch), *rows_of(stored)):
        for key in ("context", "info", TEXT, ("next", "messages")):
            assert type(row.get(key)) is type(wrap(None))

    batch[0]["next", "messages"].clear()
    batch[0]["info"]["tests"].append("of the user")
    assert "advantage" not in batch[0] and len(stored[0]["next", "messages"]) == 2
    assert stored[0]["info"] == stored[1]["info"] == {"tests": []}


def test_a_batch_from_next_shares_no_list_with_the_prompts_a_hook_or_its_other_rows(tokenizer):
    def policy(batch):
        return stack_rows(row.set(TEXT, wrap("a")) for row in rows_of(batch))

    asked, seen = [{"role": "user", "content": "Hello"}], []
    env = LLMEnv([{"prompt": copy.deepcopy(asked), "tests": []}], tokenizer, group_size=2)
    collector = SyncLLMCollector(env, policy)
    collector.post_collect_hook = seen.append
    batch = collector.next()
    batch[0]["info"]["tests"].append("of the user")
    batch[0]["prompt"].clear()
    batch[0]["messages"][0]["content"] = "changed"
    assert batch[0]["next", "messages"][:1] == asked
    for other in (batch[1], seen[0][0], collector.next()[0]):
        assert (other["info"], other["prompt"], other["messages"]) == ({"tests": []}, asked, asked)


@pytest.mark.parametrize("default", [torch.float32, torch.float64])
def test_tensors_are_those_of_torch(default):
    torch.set_default_dtype(default)
    try:
        for numbers in (2**62 + 1, 0.1, [True], (1, 2), [-0.1, float("-inf")], [[0.5]], []):
            torch.testing.assert_close(tensor_of(numbers), torch.tensor(numbers), rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_entries_are_those_that_get_finds():
    row = TensorDict(a=1, b={"c": 2}, lazy=lazy_stack([TensorDict(d=3)]), text=NonTensorData("e"))
    keys = [
        "a",
        "b",
        "text",
        "x",
        ("b", "c"),
        ("b", "x"),
        ("x", "c"),
        ("a", "x"),
        (("b",), "c"),
        ("lazy", "d"),
    ]
    for key in keys:
        assert contents(entry(row, key)) == contents(row.get(key, None))
