"""A program's model call in the terms that both APIs share, and what neither can honour."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from agentr.chat.calls import call_of
from agentr.chat.messages import Call, Conversation, Message, Schema, call_id
from agentr.envs.contract import MAX_OBSERVATION_CHARACTERS

Json = dict[str, Any]
Event = tuple[str, Json]  # of a stream: its name, if it has one, and its data
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REMEMBERED_CHARACTERS = 4096
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class Refusal(Exception):
    """A request that gets an HTTP error. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class Rules(NamedTuple):
    """What a call demands of its reply."""

    stop: tuple[str, ...] = ()
    tool_choice: str = "auto"  # none, auto or required
    tool: str = ""  # the one that is required, if one is named
    parallel: bool = True  # the reply may hold several calls
    max_tokens: int | None = None


class ModelRequest(NamedTuple):
    prompt: Conversation
    rules: Rules


def refuse_unsupported(body: Json, harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """`harmless` lists, for each field that cannot be honoured, the values that ask for nothing."""
    for name, values in harmless.items():
        if body.get(name) is not None and body[name] not in values:
            raise Refusal(f"Agent-R cannot honour `{name}`. Leave it out of the request.", name)


def items_of(value: Any, param: str) -> list[Json]:
    if value is not None and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise Refusal(f"`{param}` must be a list of objects.", param)
    return value or []


def role_of(item: Json, param: str) -> str:
    if (role := _ROLES.get(str(item.get("role")))) is None:
        raise Refusal(f"Agent-R cannot honour the role {item.get('role')!r:.40} in `{param}`.", param)
    return role


def text_of(content: Any, param: str) -> str:
    """Parts are joined by line breaks, as vLLM and llama.cpp join them."""
    if content is None or isinstance(content, str):
        text = content or ""
    else:
        parts = items_of(content, param)
        for part in parts:
            if not isinstance(part.get(_TEXT_PARTS.get(str(part.get("type")), "")), str):
                raise Refusal(f"Agent-R takes only text, not a part of type {part.get('type')!r:.40}.", param)
        text = "\n".join(part[_TEXT_PARTS[part["type"]]] for part in parts)
    if len(text) > MAX_OBSERVATION_CHARACTERS:
        raise Refusal(f"A message may hold {MAX_OBSERVATION_CHARACTERS:,} characters.", param)
    return text


def read_call(function: Any, id: Any, param: str) -> Call:
    name, arguments = (function.get("name"), function.get("arguments")) if isinstance(function, dict) else (None, None)
    short = isinstance(name, str) and isinstance(arguments, str) and len(arguments) < _REMEMBERED_CHARACTERS
    call = _call_in_text(name, arguments) if short else call_of(function)
    if isinstance(call, str):
        raise Refusal(f"In a tool call of `{param}`, {call}.", param)
    return Call(call.name, call.arguments, str(id or ""))


@lru_cache(maxsize=4096)  # every prompt repeats the calls before it
def _call_in_text(name: str, arguments: str) -> Call | str:
    return call_of({"name": name, "arguments": arguments})


def read_tools(tools: Any) -> tuple[Schema, ...]:
    """Chat completions nest a tool under `function`, and the Responses API does not."""
    schemas = []
    for tool in items_of(tools, "tools"):
        if tool.get("type", "function") != "function":
            raise Refusal(f"Agent-R takes only function tools, not {tool['type']!r:.40}.", "tools")
        given = tool.get("function", tool)
        if not isinstance(given, dict) or not isinstance(given.get("name"), str):
            raise Refusal("Each of `tools` needs a name.", "tools")
        parameters = given.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(parameters, dict):
            raise Refusal("A tool's `parameters` must be a JSON schema.", "tools")
        function = {"name": given["name"], "description": str(given.get("description") or ""), "parameters": parameters}
        schemas.append({"type": "function", "function": function})
    return tuple(schemas)


def read_rules(body: Json, tools: tuple[Schema, ...], limit: str) -> Rules:
    """`limit` is the API's name for the most tokens of a reply."""
    stop = body.get("stop") or []
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, list) or not all(isinstance(mark, str) for mark in stop):
        raise Refusal("`stop` must be a string or a list of strings.", "stop")
    choice, tool = body.get("tool_choice") or "auto", ""
    if isinstance(choice, dict) and choice.get("type") == "function":
        named = choice.get("function", choice)
        choice, tool = "required", str(named.get("name") if isinstance(named, dict) else named)
    if choice not in ("none", "auto", "required"):
        raise Refusal("Agent-R takes a `tool_choice` of none, auto, required or one function.", "tool_choice")
    names = [schema["function"]["name"] for schema in tools]
    if choice == "required" and not (tool in names if tool else names):
        raise Refusal("`tool_choice` requires a tool that `tools` does not list.", "tool_choice")
    max_tokens = body.get(limit)
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise Refusal(f"`{limit}` must be a whole number above 0.", limit)
    return Rules(tuple(filter(None, stop)), choice, tool, body.get("parallel_tool_calls") is not False, max_tokens)


def prompt_of(messages: Iterable[Message], tools: tuple[Schema, ...], param: str) -> Conversation:
    """With its calls numbered in order, as in every conversation of ours."""
    numbered: list[Message] = []
    unanswered: list[tuple[str, str]] = []  # the program's id and ours; programs reuse ids, so the latest come first
    count = 0
    for message in messages:
        if message.tool_calls:
            calls = [
                Call(call.name, call.arguments, call_id(n)) for n, call in enumerate(message.tool_calls, count + 1)
            ]
            unanswered[:0] = ((given.id, call.id) for given, call in zip(message.tool_calls, calls, strict=True))
            message, count = message._replace(tool_calls=tuple(calls)), count + len(calls)
        elif message.role == "tool":
            ids = next((ids for ids in unanswered if ids[0] == message.tool_call_id), None)
            if ids is None:
                raise Refusal(f"The tool result {message.tool_call_id!r:.60} answers no call in `{param}`.", param)
            unanswered.remove(ids)
            message = message._replace(tool_call_id=ids[1])
        numbered.append(message)
    if not numbered:
        raise Refusal(f"`{param}` is empty.", param)
    return Conversation(tuple(numbered), tools)
