"""Finds tool calls in a response, and describes functions as tools."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from transformers.utils import get_json_schema
from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException

from ..data._answers import outside_reasoning

Call = Mapping[str, Any]

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_BARE_CALL = re.compile(r'\s*+(<\|python_tag\|>)?\s*+(?=\[?\s*+\{\s*+"(name|type)"\s*:)')
CALL_FORMAT = '<tool_call>{"name": "...", "arguments": {...}}</tool_call>'


def parse_calls(response: str) -> list[Call | ValueError]:
    """JSON in `<tool_call>` tags, after `[TOOL_CALLS]`, or as the whole response. Reasoning is skipped."""
    text = outside_reasoning(response)
    if "<tool_call>" in text:
        blocks = [block.partition("</tool_call>")[0] for block in text.split("<tool_call>")[1:]]
    elif "[TOOL_CALLS]" in text:
        blocks = text.split("[TOOL_CALLS]")[1:]
    elif (bare := _BARE_CALL.match(text)) and re.search('"(arguments|parameters)"', text):
        blocks = [text[bare.end() :]]
    else:
        return []
    return [call for block in blocks for call in _read_block(block)]


def _read_block(block: str) -> list[Call | ValueError]:
    try:
        value = json.loads(block)
    except (ValueError, RecursionError) as error:
        return [ValueError(f"the call is not valid JSON ({getattr(error, 'msg', 'it is too large')})")]
    return [_read_call(call) for call in (value if isinstance(value, list) and value else [value])]


def _read_call(call: Any) -> Call | ValueError:
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, dict):
            return {"name": call["name"], "arguments": arguments}
    return ValueError('a call needs a "name", and an object as its "arguments"')


def schema_of(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    try:
        schema = get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, TypeError):
        # transformers asks for a type and a description of every argument. A plain function may have neither.
        schema = {"type": "function", "function": _plain_schema(function)}
    schema["function"] = {"name": name} | {
        k: v for k, v in schema["function"].items() if k not in ("name", "return")
    }
    return schema


def _plain_schema(function: Callable[..., Any]) -> dict[str, Any]:
    signature = inspect.signature(function, eval_str=True)
    parameters = [p for p in signature.parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    kinds = {p.name: _JSON_TYPES.get(getattr(p.annotation, "__origin__", p.annotation)) for p in parameters}
    return {
        "description": inspect.getdoc(getattr(function, "func", function)) or "",
        "parameters": {
            "type": "object",
            "properties": {name: {"type": kind} if kind else {} for name, kind in kinds.items()},
            "required": [parameter.name for parameter in parameters if parameter.default is parameter.empty],
        },
    }
