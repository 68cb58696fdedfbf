"""`task=reasoning_gym:NAME`: problems from one of reasoning-gym's generators, with its own scorer."""

import ast
import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from ...rewards.answers import after_reasoning
from ...utils.checks import check_count, require_extra, suggestion
from ..task import Prompts, Task
from .common import OwnRandom, check_options, take_splits

# Their scorers pass the answer to `eval`, or to SymPy's `parse_expr`, which calls `eval`.
RUN_THE_ANSWER = (
    "binary_matrix",
    "countdown",
    "intermediate_integration",
    "n_queens",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
    "spiral_matrix",
    "string_insertion",
)


def make_task(name: str, options: Mapping[str, Any]) -> Task:
    require_extra("reasoning-gym", f"task=reasoning_gym:{name}")
    from reasoning_gym.factory import DATASETS

    if name in RUN_THE_ANSWER:
        raise ValueError(f"task=reasoning_gym:{name} is refused: its scorer runs the model's answer as code")
    if name == "composite":
        raise ValueError("task=reasoning_gym:composite is refused: it may hold scorers that run an answer")
    if name not in DATASETS:
        raise ValueError(f"reasoning-gym has no task {name!r}{suggestion(name, DATASETS)}")
    fields = [field.name for field in dataclasses.fields(DATASETS[name][1])]
    check_options(f"reasoning_gym:{name}", options, {*fields, "train_size", "eval_size"} - {"size"})
    settings = {"seed": 0, **options}
    splits = take_splits(settings)
    check_count("task_options.seed", settings["seed"], minimum=0)
    # Text, so that a reward's process gets it cheaply, and makes the generator only once.
    source = json.dumps([name, settings | {"size": splits["train"].stop}])
    _dataset(source)
    return Task(
        sources={split: functools.partial(_prompts, source, splits, split) for split in splits},
        rewards={"score": functools.partial(score, source)},
        correct=functools.partial(correct, source),
        check=_require_entry,
        grade_references=False,  # Some tasks have no reference, or one that is not a response.
    )


@functools.lru_cache(maxsize=32)
def _dataset(source: str) -> Any:
    from reasoning_gym.factory import DATASETS, create_dataset

    name, settings = json.loads(source)
    for field in dataclasses.fields(DATASETS[name][1]):
        if isinstance(field.default, tuple) and isinstance(settings.get(field.name), list):
            settings[field.name] = tuple(settings[field.name])
    try:
        with OwnRandom(settings["seed"]).in_use():
            return create_dataset(name, **settings)
    except (AssertionError, TypeError, ValueError) as error:
        raise ValueError(f"task=reasoning_gym:{name} cannot take these task_options: {error}") from None


def _prompts(source: str, splits: Mapping[str, range], split: str) -> Prompts:
    """Different seeds can give the same question, so training leaves out those that are held out."""
    held_out = _generate(source, splits["eval"])
    if split == "eval":
        return list(held_out.values())
    generated = _generate(source, splits["train"])
    if not (training := [row for question, row in generated.items() if question not in held_out]):
        raise ValueError(
            f"these task_options give only {len(held_out)} different questions, which are all held out: "
            "widen them, or lower task_options.eval_size"
        )
    return training


def _generate(source: str, indices: range) -> dict[str, dict[str, Any]]:
    """The first row with each question."""
    dataset, rows = _dataset(source), dict[str, dict[str, Any]]()
    with OwnRandom(dataset.seed + indices.start).in_use():
        for entry in map(dataset.__getitem__, indices):
            row = {"prompt": entry["question"], "answer": entry["answer"], "entry": repr(_literal(entry))}
            rows.setdefault(entry["question"], row)
    return rows


def _literal(value: Any) -> Any:
    """The value as a Python literal. Unlike JSON, that keeps the tuples and number keys that scorers use."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {_literal(key): _literal(item) for key, item in value.items()}
    for kind in (list, tuple):
        if isinstance(value, kind):
            return kind(map(_literal, value))
    if isinstance(value, set | frozenset):  # Their order would differ between processes.
        return sorted(map(_literal, value), key=repr)
    is_plain = type(value) in (str, int, float, bool, type(None)) and repr(value) not in (
        "inf",
        "-inf",
        "nan",
    )
    return value if is_plain else str(value)


def _require_entry(prompt: Mapping[str, Any]) -> None:
    if not isinstance(prompt.get("entry"), str):
        raise ValueError("it has no column 'entry', which reasoning-gym's scorer needs")


def score(source: str, response: str, final_answer: str | None, entry: str) -> float:
    """The library's score, from 0 to 1, of the marked answer or else of all that follows the reasoning."""
    answer = after_reasoning(response).strip() if final_answer is None else final_answer
    scorer, problem = _dataset(source).score_answer, ast.literal_eval(entry)
    try:
        return float(scorer(answer, problem))
    except Exception:
        # Some scorers raise on an answer of the wrong form. Left unscored, that would never cost anything.
        scorer(problem["answer"], problem)  # If this raises too, the answer is not at fault.
        return 0.0


def correct(source: str, response: str, final_answer: str | None, entry: str) -> bool:
    """Whether the answer gets the full score."""
    return score(source, response, final_answer, entry) >= 1
