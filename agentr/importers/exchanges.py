"""The request and the response of one model call, however a tracer or a gateway wrapped them."""

from datetime import UTC, datetime
from typing import Any

from agentr.chat.calls import json_or_text
from agentr.importers.fields import Fields, SkippedRow, decoded, first_value
from agentr.importers.logs import Part
from agentr.importers.messages import items_of

_NOT_RECORDED = "prompt that was not recorded"


def unwrapped(value: Any) -> Any:
    """Parse JSON text, which some exports encode twice. Any other text stays as it is."""
    if isinstance(value, str) and value.startswith(('"{', '"[')):
        value = json_or_text(value)
    return decoded(value)


def object_in(value: Any) -> Fields:
    """Return the object that a value is or holds as text, or else an empty one."""
    value = unwrapped(value)
    return value if isinstance(value, dict) else {}


def seconds(time: Any) -> float:
    """Read a time, only so that it can be compared with others of its log."""
    try:
        return float(time or 0)
    except (TypeError, ValueError):
        moment = datetime.fromisoformat(str(time))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def request_of(value: Any) -> Part:
    body = unwrapped(value)
    if not isinstance(body, dict) or "role" in body:
        body = {"messages": body}
    messages = first_value(body, "messages", "input", "contents", "prompt", "prompts")
    if messages is None:
        raise SkippedRow(_NOT_RECORDED)
    if isinstance(messages, list) and len(messages) == 1 and isinstance(messages[0], list | str):  # a batch of one
        messages = messages[0]
    items = items_of(messages, "the request", "user")
    system = first_value(body, "system", "instructions", "system_instruction", "systemInstruction")
    if system:
        items = items_of(system, "system", "system") + items
    listed = [item["content"] for item in items if _is_schema(item)]
    return Part([item for item in items if not _is_schema(item)], first_value(body, "tools", "functions") or listed)


def _is_schema(item: Any) -> bool:
    """Langfuse's handler for LangChain appends each tool to the prompt, as a message that answers no call."""
    match item:
        case {"role": "tool", "content": {"function": {"name": _}} | {"name": _, "description": _}}:
            return not item.get("tool_call_id")
    return False


def reply_of(value: Any) -> list[Any]:
    """List the messages or items that make up a response's first choice. There are none if the call failed."""
    body = unwrapped(value)
    match body:
        case None | "" | [] | {"choices": []}:
            return []
        case {"choices": [{"message": reply}, *_]} | {"candidates": [{"content": reply}, *_]}:
            return [reply]
        case {"generations": [[{"message": dict(reply)}, *_], *_] | [{"message": dict(reply)}, *_]}:
            return [reply]
        case {"choices": [{"text": text}, *_]} | {"generations": [[{"text": text}, *_], *_]}:
            return [{"role": "assistant", "content": text}]
        case {"role": str()} | {"type": "function_call" | "ai" | "constructor"}:
            return [body]
        case {"output": {"message": dict(reply)}} | {"message": {"role": _} as reply}:
            return [reply]
        case [{"role": _, "parts": _} as reply, *_]:  # one message for each choice
            return [reply]
        case [{"role": _} | {"type": "function_call" | "reasoning"}, *_]:
            return list(body)
        case [{"type": "text" | "thinking" | "tool_use"}, *_]:
            return [{"role": "assistant", "content": body}]
    if isinstance(value, str) and not (isinstance(body, dict) and ("usage" in body or "object" in body)):
        return [{"role": "assistant", "content": value}]  # the model may have written JSON
    match body:
        case {"output": inner} | {"messages": inner}:
            return reply_of(inner)
        case {"content": _} | {"tool_calls": _}:
            return [body | {"role": "assistant"}]
        case dict() if not body or body.get("error"):
            return []
    raise SkippedRow("response in an unknown form")
