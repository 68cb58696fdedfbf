import itertools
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
        ("<answer>x = 3 or x = 7</answer>", False),
        ("<answer>3 < 4</answer><answer>7</answer>", False),
        ("#### 7 or 3", False),
        ("#### 7 000", False),
        ("#### 1. Find it\n#### 7", True),
        ("#### 7. Done\nIt is 3", False),
        ("#### \N{EN DASH}7", False),
        ("\\boxed{\\sqrt{7}}", False),
        ("\\boxed{- 7}", False),
        ("\\boxed{7 \\text{ apples}}", True),
        ("<think>it may be 7", False),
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


def test_the_format_bonus_needs_an_end_and_leaves_the_verdict_alone():
    bonus = GSM8K.rewards["format"]
    assert [bonus(True, "stop_token"), bonus(True, "length"), bonus(False, "stop_token")] == [
        True,
        False,
        False,
    ]
    assert GSM8K.correct("7", 7)


@pytest.mark.parametrize("split", ["train", "test"])
def test_every_gsm8k_solution_is_right_and_only_for_its_own_answer(split):
    for prompt in GSM8K.prompts(source=shared_data(f"gsm8k/{split}.jsonl")):
        number = int(prompt["answer"].split("####")[1].replace(",", ""))
        assert GSM8K.correct(prompt["answer"], number)
        assert not GSM8K.correct(prompt["answer"], number + 1)


@pytest.mark.parametrize(("name", "word", "pick"), [("demo", "largest", max), ("smallest", "smallest", min)])
def test_the_demos_ask_for_their_number_and_hold_their_evaluation_out(name, word, pick):
    numbers = {}
    for split in ("train", "eval"):
        prompts = get_task(name).prompts(split)
        numbers[split] = [frozenset(map(int, re.findall(r"\d+", prompt["prompt"]))) for prompt in prompts]
        assert [int(prompt["answer"]) for prompt in prompts] == list(map(pick, numbers[split]))
        assert all(word in prompt["prompt"] for prompt in prompts)
    assert not set(numbers["train"]) & set(numbers["eval"])
    assert DEMO.correct("Of 12 and 34 it is 34.", "34", "stop_token")
    assert not DEMO.correct("Of 12 and 34", "34", "length")


def test_a_prompt_that_cannot_be_scored_is_refused_at_load():
    with pytest.raises(ValueError, match="prompt 2: the answer None is not a number"):
        GSM8K.prompts(source=[{"prompt": "a", "answer": 1}, {"prompt": "b"}])


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        ("so \\boxed{0.5}", "It is $\\boxed{\\frac{1}{2}}$.", True),
        ("\\boxed{2\\sqrt{2}}", "\\sqrt{8}", True),
        ("<answer>(x+1)^2</answer>", "x^2+2x+1", True),
        ("The answer is $12$.", 12, True),
        ("\\boxed{[0, 1)}", "[0, 1]", False),
        ("\\boxed{3} or \\boxed{7}", "7", False),
        ("\\boxed{7}</think>no idea", "7", False),
        ("", "7", False),
    ],
)
def test_math_answers_are_compared_as_mathematics(response, answer, right):
    assert get_task("math").correct(response, answer) is right


@pytest.mark.parametrize(
    ("response", "right"),
    [
        ("<answer>(6 - 2) * 5</answer>", True),
        ("<answer>5 \\times (6 - 2) = 20</answer>", True),
        (r"<answer>\(\left(6 - 2\right) \cdot 5\)</answer>", True),
        (r"<answer>\boxed{(6 - 2) * 5}</answer>", True),
        (r"<answer>(6 - 2) * 5 = \boxed{20}</answer>", True),
        (r"<answer>\boxed{(6 - 2) * 5 = 20}</answer>", True),
        (r"<answer>\boxed{5*(6-2)} = 20</answer>", True),
        (r"<answer>6 + 2 + 5 = \boxed{20}</answer>", False),
        (r"\textbf{5*(6-2)}", True),
        ("r</think>So 5*(6-2) = 20.", True),
        ("<answer>20</answer>", False),
        ("<answer>6 + 2 + 5 = 20</answer>", False),
        ("<answer>5 * 2 * 2</answer>", False),
        ("<answer>(6 - 2) * 5 * 1</answer>", False),
        ("<answer>(6 - 2) * 5</answer><answer>6 + 2 + 5</answer>", False),
        ("<answer>5 / (6 - 6)</answer>", False),
        ("", False),
    ],
)
def test_countdown_needs_each_number_once_and_the_target(response, right):
    assert get_task("countdown").correct(response, 20, [2, 5, 6]) is right


def test_countdown_reads_latex_fractions():
    correct = get_task("countdown").correct
    assert correct(r"<answer>\frac{48}{2} + 1</answer>", 25, [48, 2, 1])
    assert correct(r"So \[\dfrac{48}{\frac{6}{2}} = 16\]", 16, [48, 6, 2])
    assert not correct(r"<answer>\frac{48}{2 + 1}</answer>", 25, [48, 2, 1])


def test_countdown_puzzles_can_be_solved_and_are_held_out():
    def expressions(numbers):
        if len(numbers) == 1:
            yield str(numbers[0])
        for cut in range(1, len(numbers)):
            for parts in itertools.product(expressions(numbers[:cut]), "+-*/", expressions(numbers[cut:])):
                yield "({}{}{})".format(*parts)

    task = get_task("countdown")
    training, held_out = task.prompts("train"), task.prompts("eval")
    for puzzle in held_out[:8]:
        tries = (one for order in itertools.permutations(puzzle["numbers"]) for one in expressions(order))
        assert any(task.correct(one, puzzle["answer"], puzzle["numbers"]) for one in tries)
    first, second = (
        {(one["answer"], *sorted(one["numbers"])) for one in split} for split in (training, held_out)
    )
    assert not first & second


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        (" paris.", "Paris", True),
        ("r</think><answer>New  York</answer>", "new york", True),
        ("Paris or Rome", "Paris", False),
        ("It is 1,250.", 1250, True),
        ("007", "007", True),
        ("7", "007", False),
        ("", "*", False),
        ("0.00001", 1e-05, True),
        ("0.5", ".5", True),
        ("\\boxed{\\text{Paris}}", "Paris", True),
        ("It is 7", "Working.\n#### 7", True),
    ],
)
def test_custom_answers_are_numbers_or_text(response, answer, right):
    assert get_task("custom").correct(response, answer) is right
