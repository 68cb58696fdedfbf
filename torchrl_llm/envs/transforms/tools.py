"""Tool use: the model calls Python functions, and sees their results in its next turn.

`Tools` describes the functions in the prompt, parses calls out of each response, runs them, and appends the
results as messages. A result appears only in the next row's prompt, so it is never trained on.
"""

import functools
import json
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Context
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, Unbounded

from ...data.chat.calls import PLAIN_SYNTAXES, WORD, Call, JsonCall, Reading, best_reading
from ...data.images.messages import Content, content_of
from ...data.rows import rows_of
from ...rewards.answers import outside_reasoning
from ...utils.arithmetic import evaluate
from ...utils.checks import check_count, check_number
from ...utils.functions import Function
from ..chat import Draft
from ..tool_wording import offer_tools, results_as_shown
from ..toolbox import Outcome, Toolbox, needs_object
from .base import TurnTransform, set_ending, transforms_of, was_cut_off
from .interaction import Interaction

_Bound = tuple[dict[str, str], functools.partial | Exception]
"""The fields that say which call a result answers, and the call to run or the error to show."""

_counting = threading.Lock()


class Tools(TurnTransform):
    """Runs the tool calls in each response, and gives the policy another turn with their results.

    Tools are offered, read and answered in the format of the model's chat template, and arguments arrive in
    the types that a function declares. A response without a call ends the episode. A malformed call, an
    exception, `sys.exit` or a timeout becomes an error message for the model. The calls of a step run
    concurrently, in threads or as coroutines. They are not sandboxed, and have this process's permissions.
    A function may return a Pillow image, or a list of texts and images, if the env has a processor.

    At reset, it adds the tools' schemas to the prompt. After a call, it extends `context` and `messages`
    under `"next"`, and clears that turn's reward and done flags. The scalars `("tools", "calls")` and
    `("tools", "errors")` there count that turn's calls, and those that failed.

    Args:
        tools: a function (sync or async) or a `"file.py:function"`, or several in a list or in a dict by
            name. Their schemas are made from their type hints and docstrings. If one is an object, or an
            object's method, that object's `close()` is called when the env closes. An attribute
            `tool_schema`, a dict of a `description` and `parameters`, replaces the schema. A method that is
            taken from its class, such as `Game.look`, is called on the episode's `Interaction` object.
        timeout: seconds allowed for one call. A coroutine is then cancelled, and a thread is interrupted.
        max_turns: the most turns in an episode. A call in the last is not run, and truncates the episode.
        max_calls: the most calls that are run for one response. The rest get one error message.
        max_result_length: the most characters in a result. A longer one is cut, with a note saying so.
        parser: in place of the template's syntax, a function from a response to a list of
            `{"name": ..., "arguments": {...}}`. If it raises a ValueError, the model sees the message.

    Attributes:
        counts: a dict with the total numbers of `calls` and of `errors`.

    Example:
        >>> from torchrl.envs import TransformedEnv
        >>> from torchrl_llm import LLMEnv, Tools, calculator
        >>> env = TransformedEnv(LLMEnv(["What is 12 * 34?"], tokenizer), Tools(calculator))
        >>> batch = env.reset()
        >>> call = '{"name": "calculator", "arguments": {"expression": "12 * 34"}}'
        >>> batch[0]["text", "response"] = f"<tool_call>{call}</tool_call>"
        >>> result = env.step(batch)[0]["next"]
        >>> result["messages"][-1], result["done"].item()
        ({'role': 'tool', 'name': 'calculator', 'content': '408'}, False)
    """

    def __init__(
        self,
        tools: Function | Sequence[Function] | Mapping[str, Function],
        *,
        timeout: float = 30.0,
        max_turns: int = 8,
        max_calls: int = 8,
        max_result_length: int = 4000,
        parser: Callable[[str], Sequence[Call | ValueError]] | None = None,
    ) -> None:
        super().__init__()
        check_number("timeout", timeout, above=0)
        check_count("max_turns", max_turns, minimum=2)
        check_count("max_calls", max_calls)
        check_count("max_result_length", max_result_length)
        self._toolbox = Toolbox(tools)
        # An async worker's copies of an env share the functions that it finds among a transform's attributes.
        self._functions, self.schemas = self._toolbox.functions, self._toolbox.schemas
        self.timeout, self.max_turns, self.parser = timeout, max_turns, parser
        self.max_calls, self.max_result_length = max_calls, max_result_length
        self.counts = {"calls": 0, "errors": 0}

    def transform_observation_spec(self, spec: Composite) -> Composite:
        counts = {name: Unbounded(spec.shape, dtype=torch.long) for name in self.counts}
        spec["tools"] = Composite(counts, shape=spec.shape)
        return spec

    def _shape(self, draft: Draft, columns: Mapping[str, Any]) -> None:
        conventions, self._env._has_tools = self._encoder.conventions(draft.chat_options), True
        if self.parser is None:
            conventions.check_calls_can_be_read()
            if conventions.call_syntax and not isinstance(conventions.call_syntax.body, JsonCall):
                for name in self._functions:
                    if not re.fullmatch(WORD, name):
                        raise ValueError(
                            f"this model's calls cannot name the tool {name!r}: give it one word"
                        )
        offer_tools(draft, self.schemas, conventions)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        if len(transforms_of(self.container, Tools)) > 1:
            raise ValueError("an env takes one Tools: give it all the functions, in a list")
        makers = transforms_of(self.container, TurnTransform)
        if any(isinstance(one, Interaction) for one in makers[: makers.index(self)]):
            warnings.warn(
                "put Tools before the Interaction, which otherwise takes a tool call for a move", stacklevel=1
            )
        for row in rows_of(tensordict_reset):
            self._count(row, [])
        return super()._reset(tensordict, tensordict_reset)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for result in rows_of(next_tensordict):
            self._count(result, [])
        turns = []
        for place, row, result in self._ending_turns(tensordict, next_tensordict):
            if was_cut_off(row) or not (calls := self._calls_in(self._own_text(row, result))):
                continue
            if result.get("turn") < self.max_turns and self._may_go_on(row, result):
                turns.append((place, row, result, calls))
            else:
                set_ending(result, truncated=True)
        runnable = [
            (place, fields["name"], call)
            for place, _, _, calls in turns
            for fields, call in calls
            if not isinstance(call, Exception)
        ]
        ran = self._run(runnable)
        for _, row, result, calls in turns:
            outcomes = [
                _as_content((None, call) if isinstance(call, Exception) else next(ran)) for _, call in calls
            ]
            self._count(result, [failed for _, failed in outcomes])
            results = [
                {"role": "tool", **fields, "content": self._bounded(text)}
                for (fields, _), (text, _) in zip(calls, outcomes, strict=True)
            ]
            self._reply(row, result, results_as_shown(results, self._encoder, self._env._chat_options))
        return next_tensordict

    def _run(self, calls: list[tuple[int, str, functools.partial]]) -> Iterator[Outcome]:
        """Each call's outcome, in order. A call comes with its episode's place and its tool's name."""
        methods = [(place, name, call) for place, name, call in calls if needs_object(call.func)]
        plain = [(name, call) for _, name, call in calls if not needs_object(call.func)]
        of_methods, of_plain = iter(list[Outcome]()), iter(self._toolbox.run(plain, self.timeout))
        if methods:
            if not (interactions := transforms_of(self.container, Interaction)):
                raise TypeError(
                    f"the tool {methods[0][1]} is a method, which needs an Interaction after Tools"
                )
            of_methods = iter(interactions[-1]._call_tools(methods, self.timeout))
        outcomes = [next(of_methods if needs_object(call.func) else of_plain) for _, _, call in calls]
        return iter(self._toolbox.settle([name for _, name, _ in calls], outcomes, self.timeout))

    def _calls_in(self, response: str) -> list[_Bound]:
        if self.parser is None:
            calls = self._conventions.read_calls(outside_reasoning(self._conventions.with_tags(response)))
        else:
            try:
                calls = list(self.parser(response))
            except ValueError as error:
                calls = [error]
        if len(calls) > self.max_calls:
            calls[self.max_calls :] = [ValueError(f"only {self.max_calls} calls are run in one turn")]
        return [self._bind(call) for call in calls]

    def _bind(self, call: Call | ValueError) -> _Bound:
        if isinstance(call, ValueError):
            return {"name": "error"}, call
        fields = {"name": call["name"]}
        if re.fullmatch(WORD, str(call.get("id", ""))):
            fields["tool_call_id"] = str(call["id"])
        if call["name"] not in (names := self._functions):
            return fields | {"name": "error"}, ValueError(
                f"there is no such tool; the tools are {', '.join(names)}"
            )
        try:
            return fields, self._toolbox.bind(call["name"], call["arguments"])
        except TypeError as error:
            return fields, error

    def _count(self, row: TensorDictBase, failed: list[bool]) -> None:
        for name, count in ("calls", len(failed)), ("errors", sum(failed)):
            row.set(("tools", name), torch.tensor(count))
            with _counting:
                self.counts[name] += count

    def _bounded(self, text: Content) -> Content:
        if not isinstance(text, str):
            return [part | {"text": self._bounded(part["text"])} if "text" in part else part for part in text]
        if len(text) > (limit := self.max_result_length):
            text = f"{text[:limit]} [cut: {len(text) - limit} more characters]"
        # JSON can spell half a surrogate pair, which no tokenizer takes.
        return text.encode(errors="replace").decode()

    def close(self) -> None:
        """Close the objects behind the tools."""
        self._toolbox.close(self.timeout)


def _as_content(outcome: Outcome) -> tuple[Content, bool]:
    """What the model sees of a call's value or its error, and whether the call failed."""
    value, error = outcome
    if error is None:
        try:
            content = content_of(value)
            return json.dumps(value, ensure_ascii=False, default=str) if content is None else content, False
        except Exception as unprintable:
            error = unprintable
    return f"Error ({type(error).__name__}): {error}", True


# Up to "Raises", this docstring is the tool's schema, so changing it changes the model's prompt.
def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * / // ** %, as in (12 + 3) * 4.

    Raises:
        ValueError: for anything but arithmetic, a division by zero, or a result that is too large.

    Example:
        >>> from torchrl_llm import calculator
        >>> calculator("(12 + 3) * 4"), calculator("0.1 + 0.2")
        ('60', '0.3')
    """
    value = evaluate(str(expression))
    if value.denominator == 1:
        return str(value.numerator)
    rounding = Context(prec=15)
    return format(rounding.divide(value.numerator, value.denominator).normalize(rounding), "f")


def parse_calls(response: str) -> Reading:
    """Read plain JSON calls: in `<tool_call>` tags, after `[TOOL_CALLS]`, or as the whole response.

    Calls inside reasoning are ignored. A malformed call is returned as a ValueError, in its place.
    """
    return best_reading(*(syntax.read(outside_reasoning(response)) for syntax in PLAIN_SYNTAXES))
