"""Tools in a conversation: as a chat template takes them, or spelled out in Agent-R1's protocol.

A conversation for a template with tools opens with a message of the role `tools`, which holds their schemas as JSON,
and its results have the role `tool`. Any other conversation is plain text.
"""

import json
from collections.abc import Sequence
from typing import Any

from agentr.chat.calls import STANDARD, Call, JsonSyntax, json_or_text, to_json
from agentr.types import TOOLS, Message, tool_result

_BARE = JsonSyntax("", "")
_PROTOCOL = (
    "Your tools:\n<tools>\n{}\n</tools>\nTo use one, write\n"
    '<tool_call>\n{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}\n</tool_call>'
)


def tools_message(schemas: Sequence[Any]) -> Message:
    return Message(TOOLS, to_json(list(schemas)))


def split_tools(messages: Sequence[Message]) -> tuple[str | None, Sequence[Message]]:
    """The schemas as JSON, if there are any, and the other messages."""
    return (messages[0].content, messages[1:]) if messages and messages[0].role == TOOLS else (None, messages)


def check_schemas(text: str) -> list[Any]:
    """The schemas in a `tools` message that came from a file. Raises `ValueError`."""
    schemas = json_or_text(text.strip())
    if not (isinstance(schemas, list) and schemas and all(isinstance(schema, dict) for schema in schemas)):
        raise ValueError("tools must be a JSON list of tool schemas")
    return schemas


def with_protocol(instructions: str, schemas: Sequence[Any]) -> Message:
    protocol = _PROTOCOL.format("\n".join(map(to_json, schemas)))
    return Message("system", f"{instructions}\n\n{protocol}" if instructions else protocol)


def spelled_out(messages: Sequence[Message]) -> Sequence[Message]:
    """The same conversation for a reader that knows nothing of tools."""
    tools, rest = split_tools(messages)
    if tools is None:
        return messages
    instructions, rest = (rest[0].content, rest[1:]) if rest and rest[0].role == "system" else ("", rest)
    return [with_protocol(instructions, json.loads(tools)), *map(_plain, rest)]


def _plain(message: Message) -> Message:
    role, text, _ = message
    if role == "tool":
        return tool_result(text, native=False)
    found = _BARE.find(text, {}) if role == "assistant" and "<tool_call>" not in text else None
    if found and isinstance(found.call, Call):
        return message._replace(content=text[: found.start] + STANDARD.write(found.call) + text[found.end :])
    return message
