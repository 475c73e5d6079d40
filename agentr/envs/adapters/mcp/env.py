"""The environment: a task's prompt, the server's tools, and a reward for the reply that calls none.

A stdio server gets a few variables such as `PATH` and `HOME`, beside those that `variables` names. The default system
prompt is one sentence and the server's own instructions. A character in a tool's name that chat servers refuse becomes
`_`. The tests use servers of `mcp` 2.4.1, over both transports.
"""

import logging
import re
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentr.chat.calls import to_json
from agentr.chat.messages import Call, Conversation, Message, call_id, rewrite_json
from agentr.envs.adapters.mcp.reward import Reward
from agentr.envs.agent.tasks import Tasks
from agentr.envs.contract import Played
from agentr.envs.options import as_list, pattern, whole
from agentr.envs.rubric import Rubric
from agentr.envs.tools import Tool, ToolCall, ToolEnv
from agentr.envs.tools.env import MAX_RESULT_CHARACTERS
from agentr.errors import EnvironmentFault, UsageError
from agentr.files import sanitize
from agentr.importers.fields import fields_of, first_value

if TYPE_CHECKING:
    from agentr.envs.adapters.mcp.connection import Connection

log = logging.getLogger(__name__)
_PROMPT_KEYS = ("prompt", "question", "instruction", "input", "query", "task")
_INSTRUCTIONS = "Use the tools to do what the user asks. Then reply with your answer."
_SESSIONS = 16
_MAX_TASK_BYTES = 100_000  # Linux allows an environment variable 128 KiB


class ToolError(Exception):
    """The server ran a tool, and that failed."""


class Mcp(ToolEnv):
    """An MCP server's tools, with a file of tasks and a reward.

    Args:
        tasks: Each line of this JSON Lines file has an `id`, a `prompt` and an optional `split`.
        command: It starts a stdio server for each episode, which gets `AGENTR_TASK` and `AGENTR_SEED`.
        variables: The command also gets these environment variables, whose values are secret.
        url: In place of a command, this is a streamable HTTP address. Each episode gets a new session.
        api_key_env: This variable holds the token for `url`.
        reset: This hidden tool starts each episode, which is faster than a new server. It gets the task's fields and
            the `seed` that its schema names.
        stateless: Nothing is done between episodes.
        reward: The function `file.py:name` returns 0 to 1. It may take `task`, `answer`, `messages`, and `call`, which
            runs any of the server's tools.
        rubric: A model grades the episode by this text, in place of `reward`.
        tools: The model sees only these tools.
        instructions: This replaces the system prompt.
        errors: A result that matches this regular expression is not trained.
        max_result_characters: A longer result is cut.
    """

    blocking = False
    repeatable = False
    inline_reflections = True
    takes_rubric = True
    reflection_action = "reflect"  # many servers have a tool named wait
    max_turns = 20

    def __init__(
        self,
        tasks: str,
        command: str | list[str] | None = None,
        url: str | None = None,
        rubric: Rubric | None = None,
        reward: str | None = None,
        instructions: str | None = None,
        tools: str | list[str] | None = None,
        reset: str | None = None,
        stateless: bool = False,
        variables: str | Sequence[str] = (),
        api_key_env: str | None = None,
        max_result_characters: int = MAX_RESULT_CHARACTERS,
        errors: str | None = None,
    ) -> None:
        if find_spec("mcp") is None:
            raise ValueError('the package mcp is not installed. In the checkout, run pip install ".[mcp]".')
        from agentr.envs.adapters.mcp.connection import server_of

        if (rubric is None) == (reward is None):
            raise ValueError("set either reward, a function such as reward.py:score, or rubric, a text for the judge.")
        if not isinstance(stateless, bool) or (stateless and reset):
            raise ValueError("stateless must be true or false, and a stateless server needs no reset.")
        self._server = server_of(command, url, variables, api_key_env)
        path = Path(str(tasks)).expanduser().resolve()
        self._tasks = _read_tasks(path, path.stat().st_mtime_ns if path.is_file() else 0)
        self._rubric = rubric
        self._errors = pattern("errors", errors)
        self._reward = None if reward is None else Reward(reward)
        self._own_instructions = instructions
        self._wanted = as_list(tools or [])
        self._reset_tool, self._keeps_session = reset, bool(reset) or stateless
        self._connection: Connection | None = None
        self._untouched_for: tuple[str, int] | None = None  # the task and seed of a session that has had no call
        self._events: list[str] = []
        self.instructions = instructions or _INSTRUCTIONS
        self.max_result_characters = whole("max_result_characters", max_result_characters, 1, MAX_RESULT_CHARACTERS)
        self.default_instances = 1 if url and reset else _SESSIONS  # all sessions may share the state that it resets

    async def tasks(self, split: str) -> list[str]:  # type: ignore[override]
        if self._connection is None:  # so that a server that does not start is found before any model loads
            try:
                await self._connect(next(iter(self._tasks.rows)), 0)
            except EnvironmentFault as fault:
                raise UsageError(f"{fault}\nCheck envs.mcp.{'url' if self._server.url else 'command'}.") from None
        return self._tasks.of(split)

    def task_fields(self, task: str) -> dict[str, Any]:
        return self._tasks.rows[task]

    async def reset(self, task: str, seed: int) -> str:  # type: ignore[override]
        if task not in self._tasks.rows:
            raise EnvironmentFault(f"envs.mcp.tasks has no task {task!r}.")
        self._task = self._tasks.rows[task]
        if self._connection is None or not (self._keeps_session or self._untouched_for == (task, seed)):
            await self._connect(task, seed)
        if self._reset_tool:
            offered = {"seed": seed, **self._task}
            await self._call_for_us(
                self._reset_tool, **{key: offered[key] for key in self._reset_keys if key in offered}
            )
        prompt = _prompt(self._task)
        self._messages = [Message("system", self.instructions), Message("user", prompt)]
        self._events.clear()
        return prompt

    async def _connect(self, task: str, seed: int) -> None:
        from agentr.envs.adapters.mcp.connection import Connection

        await self.close()
        given = {}
        if self._server.command and not self._keeps_session:
            given = _task_variables(self._tasks.rows[task], seed)
        self._connection = connection = Connection(self._server, given)
        await connection.ready()
        self._untouched_for = (task, seed)
        listed = {tool.name: tool for tool in connection.tools}
        for name in (*self._wanted, *filter(None, [self._reset_tool])):
            if name not in listed:
                raise UsageError(f"The MCP server has no tool {name!r}. Its tools are {', '.join(listed) or 'none'}.")
        if self._reset_tool:
            self._reset_keys = listed[self._reset_tool].input_schema.get("properties", {})
        shown = [listed[name] for name in self._wanted or sorted(listed) if name != self._reset_tool]
        if not shown:
            raise UsageError("The MCP server offers the model no tools.")
        self.tools = [self._tool(tool.name, tool.description or "", tool.input_schema) for tool in shown]
        self.instructions = self._own_instructions or f"{_INSTRUCTIONS}\n\n{connection.instructions}".strip()
        if self._server.url and not self._keeps_session:
            _warn_of_shared_state(*(tool.name for tool in shown if not getattr(tool.annotations, "read_only_hint", 0)))

    def _tool(self, name: str, description: str, parameters: dict[str, Any]) -> Tool:
        """MCP allows names, such as `files.read`, that chat servers refuse."""
        safe = re.sub(r"^(?=[\d-])|[^\w-]", "_", name, flags=re.ASCII)[:64]
        try:
            schema = rewrite_json({"description": description, "parameters": parameters}, sanitize)
            return Tool(partial(self._call_server, name), schema={"name": safe, **schema})
        except ValueError as error:
            raise UsageError(f"The MCP tool {name}: {error} List the others in envs.mcp.tools.") from None

    async def _call_server(self, tool: str, /, **arguments: Any) -> str:
        assert self._connection is not None
        self._untouched_for = None
        result = await self._connection.call(tool, arguments)
        self._events += ["tool_results_not_text"] * result.not_text + ["tool_server_errors"] * result.server_error
        if result.failed:
            raise ToolError(result.text)
        return result.text

    async def _call_for_us(self, tool: str, /, **arguments: Any) -> str:
        """For a reset or a reward, where a tool's failure is no mistake of the model's."""
        try:
            return await self._call_server(tool, **arguments)
        except ToolError as error:
            said = sanitize(str(error))[:300]
            raise EnvironmentFault(f"The MCP tool {tool} failed in a reset or a reward: {said}") from None

    async def step_reply(self, action: str, reply: str, recorded: str) -> Played:
        pending = super().step_reply(action, reply, recorded)
        played = await pending if isinstance(pending, Awaitable) else pending
        events, self._events = self._events, []
        return played._replace(counted=(*played.counted, *events))

    def _checked(self, call: ToolCall) -> ToolCall:
        return replace(call, ok=False) if self._errors and self._errors.search(call.result) else call

    def on_call(self, call: ToolCall) -> float:
        made = Call(call.name, call.arguments, call_id(len(self._messages) // 2))
        self._messages.append(Message("assistant", "", tool_calls=(made,)))
        self._messages.append(Message("tool", call.result, tool_call_id=made.id))
        return 0.0

    async def on_answer(self, answer: str) -> float:  # type: ignore[override]
        episode = Conversation((*self._messages, Message("assistant", answer)))
        if self._reward:
            return await self._reward.of(self._task, episode, self._call_for_us)
        assert self._rubric is not None
        return await self._rubric.grade(episode, self._task)

    @property
    def stderr_tail(self) -> str:
        return self._connection.stderr_tail if self._connection else ""

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()


@lru_cache(maxsize=8)  # all instances share it
def _read_tasks(path: Path, modified: int) -> Tasks:
    tasks = Tasks(path)
    for id, task in tasks.rows.items():
        if not _prompt(task):
            raise ValueError(
                f"the task {id!r} of {path} has no prompt. Give it the user's message as text, in `prompt`."
            )
    return tasks


def _prompt(task: dict[str, Any]) -> str:
    prompt = first_value(fields_of(task, "a task"), *_PROMPT_KEYS)
    return prompt if isinstance(prompt, str) else ""


def _task_variables(task: dict[str, Any], seed: int) -> dict[str, str]:
    line = to_json(task)
    if len(line.encode()) > _MAX_TASK_BYTES:
        raise EnvironmentFault(f"AGENTR_TASK holds up to {_MAX_TASK_BYTES:,} bytes. Move the task's data to a file.")
    return {"AGENTR_TASK": line, "AGENTR_SEED": str(seed)}


@cache  # so that it is said once
def _warn_of_shared_state(*writers: str) -> None:
    if writers:
        log.warning(
            "Search calls the server's tools many times, from several sessions at once, and these are not marked "
            "read-only: %s. Unless each session has a state of its own, set envs.mcp.reset or envs.mcp.stateless.",
            ", ".join(writers),
        )
