import json

import datasets
import pytest

from torchrl_llm import load_prompts

RECORDS = [
    {"Question": "Caf\xe9\u2028?", "answer": "007", "level": 1},
    {"Question": "b", "answer": "2", "level": 2},
]
EXPECTED = [{"prompt": one["Question"], "answer": one["answer"], "level": one["level"]} for one in RECORDS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n \n"])
def test_a_file_gives_the_same_prompts_however_it_was_saved(tmp_path, encoding, ending):
    text = ending.join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
    (tmp_path / "a.jsonl").write_bytes(text.encode(encoding))
    assert load_prompts(tmp_path / "a.jsonl") == EXPECTED


def test_python_objects_are_taken():
    assert load_prompts(datasets.Dataset.from_list(RECORDS)) == load_prompts(iter(RECORDS)) == EXPECTED
    assert load_prompts(EXPECTED) == EXPECTED
    messages = [{"role": "user", "content": "a"}]
    assert load_prompts(["a", {"messages": messages}]) == [{"prompt": "a"}, {"prompt": messages}]


@pytest.mark.parametrize(
    ("source", "request_made"),
    [
        ("owner/set", ("owner/set", None, "train")),
        ("owner/set.v2:main@test[:5]", ("owner/set.v2", "main", "test[:5]")),
    ],
)
def test_a_hub_id_names_the_subset_and_the_split(monkeypatch, source, request_made):
    hub = {request_made: datasets.Dataset.from_list(RECORDS)}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, name, split: hub[path, name, split])
    assert load_prompts(source) == EXPECTED
    with pytest.raises(ValueError, match="owner/other is not a file, and did not load from the hub"):
        load_prompts("owner/other")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not a line of JSON"),
        (b'{"text": "a"}', "none of the columns"),
        (b'{"prompt": " "}', "text or a list of messages"),
        (b'{"prompt": [{"role": "user"}]}', "'role' and 'content'"),
        (b'{"prompt": "a", "media": "a.png"}', "media"),
        (b"[1]", "expected an object"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_names_the_line_and_the_cause(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3: .*{cause}"):
        load_prompts(tmp_path / "a.jsonl")


def test_a_missing_file_is_not_taken_for_a_hub_id():
    with pytest.raises(FileNotFoundError, match=r"data/train\.jsonl"):
        load_prompts("data/train.jsonl")
    with pytest.raises(ValueError, match="no prompts"):
        load_prompts([])
    with pytest.raises(TypeError, match="choose one of 'train'"):
        load_prompts(datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)))
