"""What a reward function is given. The names of its parameters tell which system it was written for.

- Ours: `def exact(response, answer)` gets one sample. `def ranked(samples)` gets a list of them, as dicts.
- TRL's: `def exact(completions, answer, **kwargs)` gets a list for each argument, and may log values.
- verl's: `def compute_score(data_source, solution_str, ground_truth, extra_info)` gets one sample. With those
  names in the plural, it gets lists.

This module loads without torch, so that the processes that run reward functions start quickly.
"""

import contextlib
import copy
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..utils.background import is_async
from .completions import ChatText, Watch, WatchedMessage

Sample = dict[str, Any]
"""One response with all that a function can ask for, by name. The prompt's other columns are in `info`.

An env adds `_episode`, an `Episode`, and `_state`, a `TrainerState`. It may add `_group_size`, and
`_messages` with all reasoning in `<think>` tags. The runner adds `_group`, the id of the sample's group.
"""

FORMS = ("auto", "text", "messages")
LOGGERS = ("log_metric", "log_extra")

# `load_prompts` renames these columns, and a function may still ask for them by their own names.
ALIASES = {"solution": "answer", "ground_truth": "answer", "question": "prompt", "problem": "prompt"}
_OF_ONE_SAMPLE = {"response", "reasoning", "final_answer", "well_formed", "tokens", "episode_tokens"}
_OF_ONE_SAMPLE |= {"prompt", "messages", "finish_reason", "info"}
_OF_TRL = {"prompts", "completion_ids", "trainer_state", *LOGGERS}


@dataclass(frozen=True)
class TrainerState:
    """The run's progress, under the names that it has in transformers' `TrainerState`.

    Attributes:
        global_step: the steps that the weights had been trained for when they sampled the responses.
        max_steps: the steps of the whole run, or 0 if that is not known.
        epoch: `global_step` in passes over the training prompts, or None if that is not known.
    """

    global_step: int = 0
    max_steps: int = 0
    epoch: float | None = None
    num_train_epochs: int = 0
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True


@dataclass(frozen=True)
class Episode:
    """What TRL and verl take for the response, which with tools is more than the last turn.

    Attributes:
        messages, tokens: the assistant's and the tools' turns since the user last spoke.
        text: all that follows the prompt, without special tokens, or else the text that an agent returned.
        turns: how many the policy took.
    """

    messages: list[dict[str, Any]]
    tokens: list[int] | None
    text: str
    turns: int = 1


@dataclass(frozen=True)
class Signature:
    """All that has to be known of a function in order to call it. It can be sent between processes."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    takes_all: bool
    is_async: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        # First, since `inspect` would hide an AttributeError from a file that is only now being run.
        is_coroutine = is_async(function)
        parameters = inspect.signature(function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        return cls(
            tuple(one.name for one in named),
            tuple(one.name for one in named if one.default is one.empty),
            any(one.kind is one.VAR_KEYWORD for one in parameters),
            is_coroutine,
        )

    def style(self, form: str) -> str:
        """`ours`, `samples`, `trl`, `verl` or `verl_lists`. `form` is one of `FORMS`."""
        for name, style in {
            "completions": "trl",
            "solution_strs": "verl_lists",
            "solution_str": "verl",
        }.items():
            if name in self.names:
                return style
        if _OF_ONE_SAMPLE.intersection(self.names):
            return "ours"
        if "samples" in self.names and not self.takes_all:
            return "samples"
        # `**kwargs` alone could be either, but only TRL's functions have a form to choose.
        return "trl" if _OF_TRL.intersection(self.names) or (self.takes_all and form != "auto") else "ours"


def offered(signature: Signature, sample: Sample, form: str, watch: Watch | None = None) -> dict[str, Any]:
    """Every argument that this function could get from a sample, or one item of each of its lists.

    `form` is one of `FORMS`, or `trial` for messages whose use is told to `watch`.
    """
    style = signature.style(form)
    columns = {name: sample[target] for name, target in ALIASES.items()} | sample["info"]
    for name in signature.names:
        if (folded := name.strip().lower()) in (*ALIASES, "answer", "prompt"):
            columns.setdefault(name, sample[ALIASES.get(folded, folded)])
    if style == "trl":
        return columns | {"answer": sample["answer"]} | _for_trl(sample, form, watch or Watch())
    own = {name: value for name, value in sample.items() if not name.startswith("_")}
    if style == "samples":
        group = {"group": sample.get("_group", 0), "group_size": sample.get("_group_size")}
        return {"samples": own | group | {"messages": sample.get("_messages", sample["messages"])}}
    ours = own | {name: value for name, value in columns.items() if name not in own}
    if style == "ours":
        is_open = signature.takes_all and not _OF_ONE_SAMPLE.intersection(signature.names)
        return (
            ours | {name: value for name, value in _for_verl(sample).items() if name not in ours}
            if is_open
            else ours
        )
    # verl passes nothing else, so a column must not replace a default such as `score=1.0`.
    asked = {name: value for name, value in ours.items() if name in signature.required}
    return asked | {name + "s" * (style == "verl_lists"): value for name, value in _for_verl(sample).items()}


def state_of(samples: Sequence[Sample]) -> TrainerState:
    states = [sample.get("_state", TrainerState()) for sample in samples]
    return max(states, key=lambda state: state.global_step)


def _episode(sample: Sample) -> Episode:
    message = {"role": "assistant", "content": sample["response"]}
    return sample.get("_episode") or Episode([message], sample.get("tokens"), sample["response"])


def _for_trl(sample: Sample, form: str, watch: Watch) -> dict[str, Any]:
    prompt, completion, tokens = sample["prompt"], sample["response"], sample.get("tokens")
    is_text = isinstance(prompt, str)
    if form in ("messages", "trial") or (form == "auto" and not is_text):
        prompt = [{"role": "user", "content": prompt}] if is_text else prompt
        episode = _episode(sample)
        # Copies, since a function may append the completion to the prompt.
        prompt, completion, tokens = *copy.deepcopy((prompt, episode.messages)), episode.tokens
        if form == "trial":
            completion = [WatchedMessage(message, watch) for message in completion]
    elif form == "auto":
        prompt, completion = ChatText(prompt, "user", watch), ChatText(completion, "assistant", watch)
    return {"prompts": prompt, "completions": completion} | (
        {} if tokens is None else {"completion_ids": tokens}
    )


def _for_verl(sample: Sample) -> dict[str, Any]:
    info, episode = sample["info"], _episode(sample)
    truth = _fields(info, "reward_model").get("ground_truth")
    # verl counts the prompt and each reply as turns too.
    added = {"num_turns": 2 * episode.turns, "rollout_reward_scores": {}}
    return {
        "data_source": info.get("data_source"),
        "solution_str": episode.text,
        "ground_truth": info.get("ground_truth", sample["answer"]) if truth is None else truth,
        "extra_info": _fields(info, "extra_info") | added,
    }


def _fields(info: Mapping[str, Any], column: str) -> dict[str, Any]:
    """A column that holds a dict. A table has it as JSON, or as the columns `column.field`."""
    value = info.get(column)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    prefix = f"{column}."
    flat = {name.removeprefix(prefix): one for name, one in info.items() if str(name).startswith(prefix)}
    return flat | (dict(value) if isinstance(value, Mapping) else {})
