"""`task=openenv:URL`: an environment that runs as an OpenEnv server. Each episode is one session there."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.request import urlopen

from ...rewards.answers import outside_reasoning
from ...utils.checks import require_extra
from ..task import Prompts, Task
from .common import blank_prompts, check_options, find_function, take_splits

_SCHEMA_SECONDS = 30


def make_task(url: str, options: Mapping[str, Any]) -> Task:
    require_extra("openenv", f"task=openenv:{url}")
    if not re.match(r"https?://[^/]", url):
        raise ValueError(f"task=openenv:URL needs a server's http or https address, not {url!r}")
    check_options(f"openenv:{url}", options, ["action", "observation", "train_size", "eval_size"])
    url, settings = url.rstrip("/"), dict(options)
    splits = take_splits(settings)
    functions = {name: find_function(f"task_options.{name}", given) for name, given in settings.items()}
    return Task(
        sources={split: functools.partial(_prompts, url, seeds) for split, seeds in splits.items()},
        interaction=functools.partial(Session, url, **functions),
    )


def _prompts(url: str, seeds: range) -> Prompts:
    _action_schema(url)  # So that a wrong address is found before a model is loaded.
    return blank_prompts("seed", seeds)


@functools.cache
def _action_schema(url: str) -> dict[str, Any]:
    try:
        with urlopen(f"{url}/schema", timeout=_SCHEMA_SECONDS) as response:
            schema = json.load(response)["action"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConnectionError(f"no OpenEnv server answers at {url}: start one there ({error})") from None
    schema.get("properties", {}).pop("metadata", None)  # Every action has it, and it is not for a model.
    return schema


def _text_field(schema: Mapping[str, Any]) -> str | None:
    """The field that a whole response goes into, if an action needs just one, and that is a string."""
    fields = schema.get("properties", {})
    needed = schema.get("required") or list(fields)
    return needed[0] if len(needed) == 1 and fields[needed[0]].get("type") == "string" else None


def _default_action(schema: Mapping[str, Any], response: str) -> dict[str, Any]:
    """The response as an action's one text, or else the JSON object in it. Raises if it does not fit."""
    import jsonschema

    if (field := _text_field(schema)) is not None:
        action = {field: response}
    elif "{" in response:
        action, _ = json.JSONDecoder().raw_decode(response, response.index("{"))
    else:
        raise ValueError("write a JSON object")
    try:
        jsonschema.validate(action, schema)
    except jsonschema.ValidationError as error:
        raise ValueError(error.message) from None
    return action


def _default_observation(observation: Mapping[str, Any]) -> str:
    """An observation's only field if that is text, and otherwise its fields as JSON."""
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    match list(fields.values()):
        case [str() as text]:
            return text
    return json.dumps(fields, ensure_ascii=False)


class Session:
    """One episode. The prompt's columns, such as `seed`, are the arguments of the server's `reset`."""

    def __init__(
        self,
        url: str,
        action: Callable[[str], Any] | None = None,
        observation: Callable[[Mapping[str, Any]], Any] = _default_observation,
    ) -> None:
        from openenv.core import GenericEnvClient

        # `Interaction` limits the time of each call.
        self._client = GenericEnvClient(url, message_timeout_s=None)
        self._show, self._request = observation, ""
        if action is None:
            action = functools.partial(_default_action, schema := _action_schema(url))
            if _text_field(schema) is None:
                self._request = f"\n\nAct by writing a JSON object with this schema: {json.dumps(schema)}"
        self._read = action

    async def reset(self, prompt: Mapping[str, Any]) -> Any:
        columns = {name: value for name, value in prompt.items() if name != "prompt" and value is not None}
        try:
            result = await self._client.reset(**columns)
        except RuntimeError as error:
            error.args = (f"{error}. Each episode under way needs a session of its own",)
            raise
        self._socket, shown = self._client._ws, self._show(result.observation)
        if isinstance(shown, str):
            return shown + self._request
        return [*(shown if isinstance(shown, list) else [shown]), self._request]

    async def step(self, response: str) -> tuple[Any, float]:
        try:
            action = self._read(outside_reasoning(response).strip())
        except (ValueError, RecursionError) as error:
            return f"That is not a valid action: {error}", 0.0
        result = await self._client.step(action)
        # The client replaces a lost connection without a word, and the new one is another session.
        if self._client._ws is not self._socket:
            raise ConnectionError("the session was lost in the middle of the episode")
        return None if result.done else self._show(result.observation), float(result.reward or 0)

    async def close(self) -> None:
        await self._client.close()
