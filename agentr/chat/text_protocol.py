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
    """Keep a tool's result from closing its own tag, with a zero-width space."""
    return _RESULT_TAG.sub("<\u200b", text)


def results_as_text(results: Iterable[str]) -> str:
    return "\n".join(f"<tool_response>\n{escaped_result(text)}\n</tool_response>" for text in results)


def with_protocol(instructions: str, tools: Sequence[Schema]) -> Message:
    protocol = _PROTOCOL.format("\n".join(map(to_json, tools)))
    return Message("system", "\n\n".join(filter(None, (instructions, protocol))))


def spelled_out(conversation: Conversation) -> Conversation:
    """Write tools, calls and results as text, so that no role `tool` is left. Flags and reasoning are kept."""
    if not conversation.uses_tools:
        return conversation
    given = list(conversation.messages)
    if conversation.tools:
        instructions = given.pop(0).content if given and given[0].role == "system" else ""
        given.insert(0, with_protocol(instructions, conversation.tools))
    if conversation.calls_are_text:
        given = list(map(_with_tagged_call, given))
    messages: list[Message] = []
    previous = ""
    for role, group in groupby(given, key=lambda message: message.role):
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
    """Tag a call that is bare JSON, as Llama writes them: that is not what the protocol asks for."""
    text = message.content
    if message.role != "assistant" or "<tool_call>" in text:
        return message
    found = BARE.find(text, {})
    if found and isinstance(found.call, Call):
        return message._replace(content=text[: found.start] + STANDARD.write(found.call) + text[found.end :])
    return message
