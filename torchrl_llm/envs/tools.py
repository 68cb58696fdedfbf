"""Lets the model call Python functions."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase

from .._background import run_together
from .._checks import check_count, check_number
from .._functions import Function, named_functions
from ._chat import Draft, Messages
from ._tool_calls import CALL_FORMAT, Call, parse_calls, schema_of
from ._transform import TurnTransform, set_ending, was_cut_off


class Tools(TurnTransform):
    """Runs the calls in each response, and gives the results back as messages. A response without one ends.

    A malformed call, an exception or a timeout becomes a result that the model sees. The calls of a step run
    at once, in threads or as coroutines, with this process's rights.

    Args:
        tools: functions, sync or async, or as `"file.py:function"`: one, a list, or a dict by name. Type
            hints and docstrings make their schemas.
        timeout: seconds for one call. A coroutine is then cancelled, but a thread can only be left behind.
        max_turns: a call in the last turn is not run, and the episode is truncated.
        max_calls: in one response. The rest get one error.
        max_result_length: in characters. A longer result is cut, and says so.
        parser: for a model with another syntax, a function from a response to a list of
            `{"name": ..., "arguments": {...}}`. The model sees a ValueError that it raises.

    Attributes:
        counts: totals of `calls` and of `errors`.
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
        self._functions = named_functions(tools, "tool")
        self.schemas = [
            schema_of(name, inspect.unwrap(function)) for name, function in self._functions.items()
        ]
        self.timeout, self.max_turns, self.parser = timeout, max_turns, parser or parse_calls
        self.max_calls, self.max_result_length = max_calls, max_result_length
        self.counts = {"calls": 0, "errors": 0}

    def _shape(self, draft: Draft, columns: Mapping[str, Any]) -> None:
        if self._encoder.template_reads("tools"):
            draft.chat_options["tools"] = self.schemas
            return
        listed = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in self.schemas)
        offer = (
            f"You can use these tools:\n{listed}\nTo use one, write {CALL_FORMAT} and wait for the result."
        )
        if draft.messages[0]["role"] == "system":
            draft.messages[0]["content"] += f"\n\n{offer}"
        else:
            draft.messages[0]["content"] = f"{offer}\n\n{draft.messages[0]['content']}"

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        turns = []
        for _, row, result in self._ending_turns(tensordict, next_tensordict):
            if was_cut_off(row) or not (calls := self._calls_in(self._response_text(row, result))):
                continue
            if result.get("turn") < self.max_turns and self._may_go_on(row, result):
                turns.append((row, result, calls))
            else:
                set_ending(result, truncated=True)
        runnable = [call for _, _, calls in turns for _, call in calls if not isinstance(call, Exception)]
        outcomes = iter(list(run_together(runnable, self.timeout)))
        for row, result, calls in turns:
            results = [
                (name, self._text(*((None, call) if isinstance(call, Exception) else next(outcomes))))
                for name, call in calls
            ]
            self._reply(row, result, self._as_messages(results))
        return next_tensordict

    def _calls_in(self, response: str) -> list[tuple[str, Any]]:
        """Each call's name, with the bound function or with what is wrong."""
        try:
            calls = list(self.parser(response))
        except ValueError as error:
            calls = [error]
        if len(calls) > self.max_calls:
            calls[self.max_calls :] = [ValueError(f"only {self.max_calls} calls are run in one turn")]
        return [("error", call) if isinstance(call, ValueError) else self._bind(call) for call in calls]

    def _bind(self, call: Call) -> tuple[str, Any]:
        if (function := self._functions.get(call["name"])) is None:
            return "error", ValueError(f"there is no such tool; the tools are {', '.join(self._functions)}")
        try:
            inspect.signature(function).bind(**call["arguments"])
        except TypeError as error:
            return call["name"], error
        return call["name"], functools.partial(function, **call["arguments"])

    def _text(self, value: Any, error: BaseException | None) -> str:
        if error is None and not isinstance(value, str):
            try:
                value = json.dumps(value, ensure_ascii=False, default=str)
            except (TypeError, ValueError) as unprintable:
                error = unprintable
        self.counts["calls"] += 1
        self.counts["errors"] += error is not None
        text = value if error is None else f"Error ({type(error).__name__}): {error}"
        if len(text) > self.max_result_length:
            limit = self.max_result_length
            text = f"{text[:limit]} [cut: {len(text) - limit} more characters]"
        # JSON can spell half a surrogate pair, which no tokenizer takes.
        return text.encode(errors="replace").decode()

    def _as_messages(self, results: list[tuple[str, str]]) -> Messages:
        if self._encoder.shows_tool_messages(self._env._chat_options):
            return [{"role": "tool", "name": name, "content": text} for name, text in results]
        content = "\n".join(f"<tool_response>\n{text}\n</tool_response>" for _, text in results)
        return [{"role": "user", "content": content}]
