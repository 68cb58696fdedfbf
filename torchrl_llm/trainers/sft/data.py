"""From a config to the conversations of a supervised run, and to each step's batch."""

import hashlib
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from ...data.images.messages import images_in, images_of
from ...data.prompts.columns import Wanted, folded
from ...data.prompts.demonstrations import COMPLETION, OPENING, TOOLS, Demonstrations, read_demonstrations
from ...data.prompts.layouts import is_missing
from ...envs.demonstrations.dataset import SFTDataset
from ...envs.transforms.templates import columns_in, value_or_none
from ...tasks.problems import columns_of, distinct, text_of, without
from ...tasks.task import Prompts
from ..config.schema import Config
from ..factories.data import has_eval_split, interaction_of, load_held_out, task_of, with_all_columns
from ..runs.folder import prompts_digest

Row = dict[str, Any]

# These tell the samples of one problem apart.
_OF_A_SAMPLE = (COMPLETION, OPENING, TOOLS, "response", "reward")
_OF_A_PROMPT = ("system", "system_prompt", "instruction", "input", "context", "history")
_MOST_SHAPES = 64


@dataclass
class Splits:
    """All conversations of a run, and the indices of those for each use.

    Attributes:
        shapes: one conversation of each kind, on which the chat template is tried before the first step.
        overlap: how many were left out, since their prompts are held out.
    """

    records: Demonstrations
    training: list[int]
    held_out: list[int]
    shapes: list[int]
    has_images: bool
    overlap: int

    def fingerprints(self) -> dict[str, str | None]:
        splits = {"sft.data": self.training, "sft.eval_data": self.held_out}
        return {key: prompts_digest(map(self.records.__getitem__, own)) for key, own in splits.items()}


def problem_finder(config: Config) -> Callable[[Mapping[str, Any]], Row]:
    """A function from a row to a small stand-in, which `distinct` and `without` treat as its prompt.

    In a file of conversations, a column such as `id` or `model` tells responses apart, and not problems. So
    only the columns that the template shows count, unless an interaction or an agent may read the others.
    """
    all_count = bool(config.sft.data is None or config.agent or interaction_of(config))

    def problem_of(row: Mapping[str, Any]) -> Row:
        if all_count or OPENING in row:
            columns = columns_of({name: value for name, value in row.items() if name not in _OF_A_SAMPLE})
        else:
            shown = columns_in(config.prompt.template, row) - {"prompt"}
            columns = {
                name: str(value) for name in shown if not is_missing(value := value_or_none(name, row))
            }
        return {"prompt": _digest(text_of(row)), "columns": _digest(repr(sorted(columns.items())))}

    return problem_of


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


def _read(config: Config, split: str) -> Iterable[tuple[str, Row]]:
    sft, data, fetches = config.sft, config.data, config.images.fetch_urls
    if sft.data is not None:
        source = sft.data if split == "train" else sft.eval_data
        return read_demonstrations(
            source, Wanted(sft.prompt_column, None, False), sft.response_column, fetches
        )
    wanted = Wanted(data.prompt_column, data.answer_column, False)
    if (source := getattr(data, split)) is None:
        if (own := task_of(config).sources.get(split)) is None:
            raise ValueError(f"task={config.task} has no prompts of its own: set sft.data or data.train")
        source, wanted = own() if callable(own) else own, Wanted(None, None, False)
    rows = read_demonstrations(source, wanted, sft.response_column, fetches)
    return ((place, with_all_columns(config, [row])[0]) for place, row in rows)


def scored_prompts(config: Config) -> Prompts:
    """The task's held-out prompts, if `sft.accuracy` has each evaluation answer them."""
    return load_held_out(config) if config.sft.accuracy else []


def load_conversations(config: Config, scored: Prompts) -> Splits:
    """Read and split the conversations. None is trained on whose prompt is held out, or is among `scored`."""
    sft, most = config.sft, config.eval.prompts * (config.eval.every != 0)
    has_own = most > 0 and (has_eval_split(config) if sft.data is None else sft.eval_data is not None)
    problem_of = problem_finder(config)
    problems: list[Row] = []
    shapes: dict[object, int] = {}

    def noted(placed: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
        for place, row in placed:
            shapes.setdefault(_shape(row), len(problems))
            problems.append(problem_of(row))
            yield place, row

    own = list(itertools.islice(_read(config, "eval"), most)) if has_own else []
    records = Demonstrations(noted(itertools.chain(own, _read(config, "train"))))
    chosen, rest = problems[: len(own)], problems[len(own) :]
    if not has_own:
        pool = distinct(rest)
        # Without sft.data, these are the prompts that an RL run holds out.
        count = (
            len(pool) // 2 if sft.data is None else min(math.ceil(sft.eval_share * len(pool)), len(pool) - 1)
        )
        chosen = random.Random(0).sample(pool, min(most, count))
    left = without(rest, chosen)
    free, trained = set(map(id, left)), set(map(id, without(left, list(map(problem_of, scored)))))
    training = [index for index, one in enumerate(problems) if id(one) in trained]
    held_out = [index for index, one in enumerate(problems) if id(one) not in free][: len(own) or None]
    if not training:
        raise ValueError("the prompts of all conversations are held out, so none is left to train on")
    has_images = any(shape[0] for shape in shapes)  # type: ignore[index]
    overlap = len(problems) - len(training) - len(held_out)
    return Splits(records, training, held_out, list(shapes.values())[:_MOST_SHAPES], has_images, overlap)


def notices(config: Config, splits: Splits) -> Iterator[str]:
    """Lines on what the run adds to the conversations, and on what it leaves out."""
    is_the_tasks = config.prompt.system is None and not config.prompt.templated
    if config.sft.data is not None and is_the_tasks and (system := task_of(config).system):
        yield f"Each gets the system prompt {system!r} from task={config.task} (task=custom adds none)"
    for name in _unseen_columns(config, splits):
        yield (
            f"warning: the model never sees the column {name!r}: put its text in the messages, "
            f"or name it in prompt.template as {{{name}}}"
        )
    if splits.overlap:
        yield f"warning: {splits.overlap:,} conversations are left out, since their prompts are held out"


def _unseen_columns(config: Config, splits: Splits) -> list[str]:
    """The columns that hold a part of the prompt in well-known layouts, and that the template leaves out."""
    rows = [splits.records[index] for index in splits.shapes]
    # `sample` writes the column that `data.prompt_column` names beside `prompt`, which has the same text.
    names = {name for row in rows for name, value in row.items() if value != row["prompt"]}
    shown = {name.partition(".")[0] for row in rows for name in columns_in(config.prompt.template, row)}
    return sorted(name for name in names - shown if folded(name) in _OF_A_PROMPT)


def count_trained(config: Config, prompts: Prompts) -> int:
    """How many of these prompts a supervised run with this config trains on."""
    splits, problem_of = load_conversations(config, scored_prompts(config)), problem_finder(config)
    trained = [problem_of(splits.records[index]) for index in splits.training]
    return len(prompts) - len(without(list(map(problem_of, prompts)), trained))


def _shape(row: Row) -> tuple[Any, ...]:
    """What decides whether the templates take a conversation."""
    messages = [*([] if isinstance(row["prompt"], str) else row["prompt"]), *row[COMPLETION]]
    kinds = [(one["role"], bool(one.get("tool_calls")), "reasoning_content" in one) for one in messages]
    has_images = bool(images_of(row) or images_in([*row[COMPLETION], {"content": row.get(OPENING)}]))
    return has_images, frozenset(row), kinds[0], frozenset(itertools.pairwise(kinds))


class Batches:
    """Each step's rows. They follow from the seed and the step, so a resumed run gets the same."""

    def __init__(self, config: Config, dataset: SFTDataset, training: list[int]) -> None:
        self._config, self._dataset, self._training = config, dataset, np.array(training)
        self.steps_per_epoch = math.ceil(len(training) / config.sft.batch_size)
        self.too_long_rows = 0
        self._order = -1, self._training

    def of_step(self, step: int) -> TensorDictBase:
        """An epoch has each conversation once, so its last batch may be smaller."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        if self._config.data.shuffle and self._order[0] != epoch:
            self._order = epoch, np.random.default_rng((self._config.seed, epoch)).permutation(self._training)
        size = self._config.sft.batch_size
        batch = self._dataset[chosen := self._order[1][place * size : (place + 1) * size].tolist()]
        if not epoch:
            self.too_long_rows += sum(self._dataset.too_long.get(index, 0) for index in chosen)
        return batch

    def state_dict(self) -> dict[str, int]:
        return {"too_long_rows": self.too_long_rows}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.too_long_rows = state["too_long_rows"]
