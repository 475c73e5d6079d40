"""One session with an MCP server, over stdio or streamable HTTP."""

import asyncio
import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from agentr.chat.calls import json_or_text, to_json
from agentr.envs.adapters.options import checked_url
from agentr.envs.options import as_list
from agentr.errors import EnvironmentFault
from agentr.masking import masked, remember_variable
from agentr.processes import supervised

_MAX_TOOL_PAGES = 1000
_LAST_CHARACTERS = 1000
_READ_BYTES = 100_000  # masked before they are cut, or a secret could lose its start and go unmasked
_NO_ANSWER = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT)


@dataclass(frozen=True)
class McpServer:
    """Where a server is. Its secrets come from environment variables, so that no run stores them."""

    command: Sequence[str] = ()
    url: str = ""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    key: str = field(default="", repr=False)


def server_of(command: Any, url: Any, variables: Any, api_key_env: Any) -> McpServer:
    """Read the environment's settings. Raises `ValueError` for bad ones."""
    if (command is None) == (url is None):
        raise ValueError('set either command, such as "python server.py", or url, such as http://127.0.0.1:8000/mcp.')
    if url is not None:
        if variables:
            raise ValueError("variables are for a command. For a url, name the key's variable in api_key_env.")
        address = checked_url(url, ("http", "https")).geturl()
        # A server that is mounted at a path with a last slash would redirect every request without it.
        if url.strip().endswith("/"):
            address += "/"
        return McpServer(url=address, key=_value_of(api_key_env) if api_key_env else "")
    if api_key_env:
        raise ValueError("api_key_env is for a url. For a command, list the names that it may read in variables.")
    words = shlex.split(command) if isinstance(command, str) else command
    if not isinstance(words, list) or not words:
        raise ValueError('command must be a command line or a list, such as "python server.py".')
    program = shutil.which(os.path.expanduser(str(words[0])))  # noqa: PTH111  (a Path would drop ./)
    if program is None:
        raise ValueError(f"command: there is no program {words[0]!r}. It is run without a shell.")
    return McpServer((program, *map(str, words[1:])), variables={name: _value_of(name) for name in as_list(variables)})


def _value_of(name: Any) -> str:
    """Read a variable, which is a secret from then on. No message repeats its name, in case that is the key itself."""
    if not isinstance(name, str) or not os.environ.get(name):
        raise ValueError("variables and api_key_env take the names of environment variables, and one is not set.")
    remember_variable(os.environ[name])
    return os.environ[name]


class ToolResult(NamedTuple):
    text: str
    failed: bool = False
    not_text: int = 0  # parts, such as images, that a note stands in for
    server_error: bool = False  # it failed with an error of the protocol, and may have been a good call


class Connection:
    """The client must be entered and left by one task, so a task of its own holds it. `close()` ends the server."""

    def __init__(self, server: McpServer, variables: Mapping[str, str]) -> None:
        """A command also gets `variables`."""
        self.tools: list[types.Tool] = []
        self.instructions = ""
        self._server = server
        self._variables = {**server.variables, **variables}
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115  (it lasts until close)
        self._client: Client | None = None
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        self._failure: BaseException | None = None
        self._refused_requests = 0
        self._holder = asyncio.create_task(self._hold())

    async def ready(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise self._fault("could not be reached", self._failure)
        return self._client

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """An error that the server answers is a result. A lost server or connection is a fault, never the model's."""
        client, refused = await self.ready(), self._refused_requests
        try:
            result = await client.call_tool(name, arguments)
        except Exception as error:
            if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS:
                return ToolResult(error.message, failed=True)
            # Many servers answer so whenever a tool raises. The client words a refused HTTP request alike.
            if isinstance(error, MCPError) and error.code not in _NO_ANSWER and refused == self._refused_requests:
                return ToolResult(error.message, failed=True, server_error=True)
            raise self._fault(f"failed in a call of {name}", error) from error
        return _result(result)

    async def close(self) -> None:
        self._closing.set()
        if not self._settled.is_set():
            self._holder.cancel()
        await asyncio.wait([self._holder])
        self._log.close()

    async def _hold(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                client = await stack.enter_async_context(Client(await self._transport(stack)))
                self.tools, self.instructions = await _all_tools(client), client.instructions or ""
                self._client = client
                self._settled.set()
                await self._closing.wait()
        except Exception as error:
            self._failure = error
        finally:
            self._client = None
            self._settled.set()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        server = self._server
        if server.command:
            program, *arguments = supervised(server.command)
            return stdio_client(StdioServerParameters(command=program, args=arguments, env=self._variables), self._log)
        headers = {"Authorization": f"Bearer {server.key}"} if server.key else {}
        # The pool limits the time of every call, so the client sets no limit of its own.
        http = httpx2.AsyncClient(headers=headers, timeout=None, event_hooks={"response": [self._note_status]})
        return streamable_http_client(server.url, http_client=await stack.enter_async_context(http))

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST" and response.is_error and response.status_code != 500:
            self._refused_requests += 1

    @property
    def stderr_tail(self) -> str:
        if self._log.closed:
            return ""
        with open(os.dup(self._log.fileno()), "rb") as log:  # noqa: PTH123  (it has no path)
            log.seek(max(0, log.seek(0, os.SEEK_END) - _READ_BYTES))
            said = masked(log.read().decode(errors="replace").strip())[-_LAST_CHARACTERS:]
        return f"Its standard error ends: {said}" if said else ""

    def _fault(self, what: str, error: BaseException | None) -> EnvironmentFault:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        reason = masked(f"{type(error).__name__}: {error}")[:300].removesuffix(".")
        return EnvironmentFault(f"The MCP server {what} ({reason}). {self.stderr_tail}".strip())


async def _all_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(_MAX_TOOL_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        cursor = page.next_cursor
        if not cursor:
            return tools
    raise ValueError(f"its list of tools has over {_MAX_TOOL_PAGES:,} pages")


def _result(result: types.CallToolResult) -> ToolResult:
    texts = [_text_of(part) for part in result.content]
    shown = [
        f"[{part.type} left out]" if text is None else text for part, text in zip(result.content, texts, strict=True)
    ]
    if result.structured_content is not None and not _repeats(result.structured_content, texts):
        shown.append(to_json(result.structured_content))
    return ToolResult("\n".join(shown), bool(result.is_error), texts.count(None))


def _repeats(structured: Any, parts: list[str | None]) -> bool:
    """Whether the text holds the structured content already. A value that is no object is wrapped as `result`."""
    texts = [text for text in parts if text is not None]
    values = list(map(json_or_text, texts))
    if structured in values:
        return True
    return bool(texts) and any(structured == {"result": each} for each in (texts, values, *texts, *values))


def _text_of(part: types.ContentBlock) -> str | None:
    if isinstance(part, types.TextContent):
        return part.text
    if isinstance(part, types.ResourceLink):
        return f"{part.name}: {part.uri}"
    if isinstance(part, types.EmbeddedResource) and isinstance(part.resource, types.TextResourceContents):
        return part.resource.text
    return None
