import re

import pytest
from helpers import shared_data

from torchrl_llm import get_task

DEMO, GSM8K = get_task("demo"), get_task("gsm8k")


@pytest.mark.parametrize(
    "wording", ["{}", "It is {}", "3 and 4\n#### {}", "<answer>{}</answer> 5", "\\boxed{{{}}}, so 9"]
)
@pytest.mark.parametrize(
    ("number", "right"),
    [
        ("1250", True),
        ("1,250", True),
        ("$1250.00", True),
        ("1250.", True),
        ("12,50", False),
        ("-1250", False),
        ("-$1250", False),
        ("12500", False),
        ("1250.5", False),
    ],
)
def test_numbers_are_compared_by_value(wording, number, right):
    assert GSM8K.correct(wording.format(number), "Working, with a 7.\n#### 1,250") is right


@pytest.mark.parametrize(
    ("response", "right"),
    [
        ("<answer>3</answer><answer>7</answer>", False),
        ("<answer>3 or 7</answer>", False),
        ("#### 3\n#### 7", False),
        ("<answer>3 + 4 = 7</answer>", True),
        ("maybe \\boxed{3}</think>7", True),
        ("#### Step 1\nIt is 7", True),
        ("pages 3-7", True),
        ("\\boxed{\\frac{14}{2}}", True),
        ("1/7", False),
        ("7/0", False),
        ("", False),
        ("9" * 10_000, False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_final_answer_must_be_a_single_one(response, right):
    assert GSM8K.correct(response, 7) is right


def test_the_format_bonus_needs_one_mark_and_an_end():
    bonus = GSM8K.rewards["format"]
    assert bonus("#### 7", "stop_token")
    assert not any(
        [bonus("#### 7", "length"), bonus("7", "stop_token"), bonus("#### 7 #### 7", "stop_token")]
    )


@pytest.mark.parametrize("split", ["train", "test"])
def test_every_gsm8k_solution_is_right_and_only_for_its_own_answer(split):
    for prompt in GSM8K.prompts(source=shared_data(f"gsm8k/{split}.jsonl")):
        number = int(prompt["answer"].split("####")[1].replace(",", ""))
        assert GSM8K.correct(prompt["answer"], number)
        assert not GSM8K.correct(prompt["answer"], number + 1)


def test_the_demo_asks_for_the_largest_and_holds_its_evaluation_out():
    numbers = {}
    for split in ("train", "eval"):
        prompts = DEMO.prompts(split)
        numbers[split] = [frozenset(map(int, re.findall(r"\d+", prompt["prompt"]))) for prompt in prompts]
        assert [int(prompt["answer"]) for prompt in prompts] == list(map(max, numbers[split]))
    assert not set(numbers["train"]) & set(numbers["eval"])
    assert DEMO.correct("Of 12 and 34 it is 34.", "34", "stop_token")
    assert not DEMO.correct("Of 12 and 34", "34", "length")


def test_a_prompt_that_cannot_be_scored_is_refused_at_load():
    with pytest.raises(ValueError, match="prompt 2: the answer None is not a number"):
        GSM8K.prompts(source=[{"prompt": "a", "answer": 1}, {"prompt": "b"}])
