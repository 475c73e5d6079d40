"""Agent-R1's way to write tools, calls and results as plain text, for a model or a server that takes no tools."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from agentr.chat.calls import BARE, STANDARD, to_json
from agentr.chat.messages import Call, Conversation, Message, Schema

_PROTOCOL = (
    "Your tools:\n<tools>\n{}\n</tools>\nTo use one, write\n"
    '<tool_call>\n{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}\n</tool_call>'
)
_RESULT_TAG = re.compile(r"<(?=/?tool_response>)")


def escaped_result(text: str) -> str:
    """A zero-width space keeps a tool's result from closing its own tag."""
    return _RESULT_TAG.sub("<\u200b", text)


def results_as_text(results: Iterable[str]) -> str:
    return "\n".join(f"<tool_response>\n{escaped_result(text)}\n</tool_response>" for text in results)


def with_protocol(instructions: str, tools: Sequence[Schema]) -> Message:
    protocol = _PROTOCOL.format("\n".join(map(to_json, tools)))
    return Message("system", f"{instructions}\n\n{protocol}" if instructions else protocol)


def spelled_out(conversation: Conversation) -> Conversation:
    """The same conversation with no tools, no calls and no role `tool`. Flags and reasoning are kept."""
    if not conversation.uses_tools:
        return conversation
    rest, messages = conversation.messages, []
    if conversation.tools:
        instructions, rest = (rest[0].content, rest[1:]) if rest and rest[0].role == "system" else ("", rest)
        messages.append(with_protocol(instructions, conversation.tools))
    if conversation.calls_are_text:
        rest = tuple(map(_with_tagged_call, rest))
    previous = ""
    for role, group in groupby(rest, key=lambda message: message.role):
        if role == "tool":
            messages.append(Message("user", results_as_text(message.content for message in group)))
        elif role == "user" and previous == "tool":  # many templates refuse two user messages in a row
            messages.append(Message("user", "\n\n".join(message.content for message in (messages.pop(), *group))))
        else:
            messages += map(_with_calls_as_text, group)
        previous = role
    return replace(conversation, messages=tuple(messages), tools=())


def _with_calls_as_text(message: Message) -> Message:
    return message._replace(content=STANDARD.appended(message.content, message.tool_calls), tool_calls=())


def _with_tagged_call(message: Message) -> Message:
    """Format 1 holds Llama's calls as bare JSON, which is not what the protocol asks for."""
    text = message.content
    found = BARE.find(text, {}) if message.role == "assistant" and "<tool_call>" not in text else None
    if found and isinstance(found.call, Call):
        return message._replace(content=text[: found.start] + STANDARD.write(found.call) + text[found.end :])
    return message
