"""The tools of an MCP server, which runs as a child process and is spoken to over its stdin and stdout."""

import asyncio
import base64
import functools
import io
import json
import shlex
import sys
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from ...utils.background import run_together
from ...utils.checks import check_number, require_extra
from ...utils.processes import child_environment

_PING_SECONDS = 2.0


def mcp_tools(
    command: str | Sequence[str], *, env: Mapping[str, str] | None = None, start_timeout: float = 60.0
) -> list[Callable[..., Any]]:
    """The tools of an MCP server, for `Tools`. In a config, write `tools=[mcp:COMMAND]`.

    The server is started here to list its tools, and ended. Each process that calls them then starts one, for
    all its episodes, and ends it when the env closes. One that dies, or that is stuck after a call has run
    out of time, is started again for the next call.

    Args:
        command: the server's command line. No shell reads it. `python` stands for this interpreter.
        env: its environment variables. Of this process's, it gets only a few, such as `HOME` and `PATH`.
        start_timeout: seconds for the server to start and to list its tools.

    Example:
        >>> from torchrl_llm import Tools, mcp_tools
        >>> tools = Tools(mcp_tools("python -m torchrl_llm.tasks.adapters.examples.mcp_server"))
        >>> [schema["function"]["name"] for schema in tools.schemas]
        ['largest']
    """
    require_extra("mcp", "using an MCP server")
    check_number("start_timeout", start_timeout, above=0)
    if not (words := shlex.split(command) if isinstance(command, str) else list(map(str, command))):
        raise ValueError("an MCP server needs a command, as in mcp:python server.py")
    import mcp  # noqa: F401 (here, since a slow import would block the loop that all coroutines share)

    server = _Server(words, dict(env or {}))
    try:
        ((listed, error),) = run_together([functools.partial(server.request, _list_tools)], start_timeout)
    finally:
        list(run_together([functools.partial(server.close)], None))
    if error is not None or not listed:
        cause = "it has none" if error is None else f"{type(error).__name__}: {error}"
        raise ValueError(f"cannot get tools from the MCP server {shlex.join(words)!r}: {cause}")
    return [_Tool(server, tool) for tool in listed]


def _field(message: Any, name: str) -> Any:
    """A field by its name in the protocol. mcp 1 has that as the attribute, and mcp 2 as its alias."""
    attributes = {field.alias or key: key for key, field in type(message).model_fields.items()}
    return getattr(message, attributes[name])


async def _list_tools(session: Any) -> list[Any]:
    from mcp.types import PaginatedRequestParams

    tools = (page := await session.list_tools()).tools
    while cursor := _field(page, "nextCursor"):
        page = await session.list_tools(params=PaginatedRequestParams(cursor=cursor))
        tools += page.tools
    return tools


class _Tool:
    def __init__(self, server: "_Server", tool: Any) -> None:
        self._server, self.__name__ = server, tool.name
        parameters = {"type": "object", "properties": {}} | _field(tool, "inputSchema")
        self.tool_schema = {"description": tool.description or "", "parameters": parameters}

    async def __call__(self, /, **arguments: Any) -> Any:
        result = await self._server.request(lambda session: session.call_tool(self.__name__, arguments))
        parts = list(map(_shown, result.content))
        if not parts and (structured := _field(result, "structuredContent")) is not None:
            parts = [json.dumps(structured, ensure_ascii=False)]
        texts = [part for part in parts if isinstance(part, str)]
        if _field(result, "isError"):
            raise RuntimeError("\n".join(texts))
        return "\n".join(texts) if len(texts) == len(parts) else parts

    async def close(self) -> None:
        await self._server.close()


def _shown(block: Any) -> Any:
    """A part of a result, as text or as a picture."""
    if block.type == "image":
        require_extra("vision", "an image from an MCP server")
        from PIL import Image

        return Image.open(io.BytesIO(base64.b64decode(block.data)))
    if (text := getattr(getattr(block, "resource", block), "text", None)) is not None:
        return text
    return str(getattr(block, "uri", f"[{block.type} that cannot be shown]"))


class _Server:
    """Starts the process when it is needed. A copy, as an async worker gets, starts its own."""

    def __init__(self, words: list[str], env: dict[str, str]) -> None:
        self._words, self._env = words, env
        self._process: _Process | None = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return _Server, (self._words, self._env)

    async def request(self, ask: Callable[[Any], Awaitable[Any]]) -> Any:
        if self._process is not None and self._process.is_usable():
            await self._process.wait_for_check()
        if self._process is None or not self._process.is_usable():
            if self._process is not None:
                warnings.warn(
                    f"the MCP server {shlex.join(self._words)!r} died or was stuck, and is started again",
                    stacklevel=1,
                )
            self._process = _Process(self._parameters())
        return await self._process.request(ask)

    def _parameters(self) -> Any:
        from mcp import StdioServerParameters

        (program, *arguments), env = self._words, self._env
        if program == "python":
            program, env = sys.executable, {"PYTHONPATH": child_environment()["PYTHONPATH"]} | env
        return StdioServerParameters(command=program, args=arguments, env=env)

    async def close(self) -> None:
        process, self._process = self._process, None
        if process is not None and process.loop is asyncio.get_running_loop():
            await process.end()


class _Process:
    """One life of a server. A task of its own holds the session, which must end in the task that began it."""

    def __init__(self, parameters: Any) -> None:
        self.loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        self._session: asyncio.Future[Any] = self.loop.create_future()
        self._life = self.loop.create_task(self._live(parameters))
        self._check: asyncio.Task[None] | None = None
        self._cause = "the MCP server has ended"

    async def _live(self, parameters: Any) -> None:
        from mcp import ClientSession, stdio_client

        try:
            # `sys.stderr` may have been replaced by something that a child cannot write to.
            async with (
                stdio_client(parameters, sys.__stderr__) as streams,
                ClientSession(*streams) as session,
            ):
                await _until(session.initialize(), self._stop.wait())
                self._session.set_result(session)
                await self._stop.wait()
        except OSError as error:
            self._cause = f"the MCP server did not start: {error}"
        except Exception:  # The library's groups of errors say no more than that a pipe was closed.
            pass

    def is_usable(self) -> bool:
        return self.loop is asyncio.get_running_loop() and not (self._stop.is_set() or self._life.done())

    async def request(self, ask: Callable[[Any], Awaitable[Any]]) -> Any:
        import mcp
        from anyio import BrokenResourceError, ClosedResourceError
        from mcp.types import CONNECTION_CLOSED

        protocol_error = getattr(mcp, "MCPError", None) or mcp.McpError  # The second is mcp 1's name.

        async def answer() -> Any:
            return await ask(await asyncio.shield(self._session))

        try:
            return await _until(answer(), asyncio.shield(self._life))
        except asyncio.CancelledError:
            if self._session.done() and (self._check is None or self._check.done()):
                self._check = self.loop.create_task(self._end_if_stuck())
            raise
        except protocol_error as error:
            if error.error.code != CONNECTION_CLOSED or await self._answers():  # Servers use that code too.
                raise
        except (BrokenResourceError, ClosedResourceError, EOFError):
            pass
        await self.end()
        raise ConnectionError(self._cause)

    async def _answers(self) -> bool:
        try:
            await asyncio.wait_for(self._session.result().send_ping(), _PING_SECONDS)
        except Exception:
            return False
        return True

    async def _end_if_stuck(self) -> None:
        """End a server that answers no ping. A tool that blocks it would make every later call late."""
        if not await self._answers():
            await self.end()

    async def wait_for_check(self) -> None:
        if self._check is not None:
            await asyncio.shield(self._check)

    async def end(self) -> None:
        self._stop.set()
        await asyncio.shield(self._life)


async def _until(work: Awaitable[Any], end: Awaitable[Any]) -> Any:
    """The result of `work`, or an EOFError if `end` comes first."""
    tasks = [asyncio.ensure_future(one) for one in (work, end)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not tasks[0].done():
            raise EOFError
        return tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()
