"""The Responses API: its requests, its replies and their streams."""

import time
from collections.abc import Iterator, Mapping

from agentr.chat.calls import to_json
from agentr.chat.messages import Message
from agentr.envs.agent.requests import (
    Event,
    Json,
    ModelRequest,
    Refusal,
    items_of,
    prompt_of,
    read_call,
    read_rules,
    read_tools,
    refuse_unsupported,
    role_of,
    text_of,
)

_UNSUPPORTED = {"background": (False,), "top_logprobs": (0,), "conversation": (), "prompt": ()}
_NO_USAGE = {
    "input_tokens": 0,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens": 0,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 0,
}


def input_items(body: Json, earlier: Mapping[str, list[Json]]) -> list[Json]:
    """`earlier` holds the input and output of the episode's responses, which a request may refer to by id."""
    given, previous = body.get("input"), body.get("previous_response_id")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else items_of(given, "input")
    if previous is not None and str(previous) not in earlier:
        raise Refusal("`previous_response_id` names no response of the actor in this episode.", "previous_response_id")
    return [*earlier.get(str(previous), ()), *items]


def read(body: Json, items: list[Json]) -> ModelRequest:
    refuse_unsupported(body, _UNSUPPORTED)
    text = body.get("text")
    if isinstance(text, dict) and text.get("format") not in (None, {"type": "text"}):
        raise Refusal("Agent-R cannot honour `text.format`. Ask for the result through a tool.", "text.format")
    instructions = text_of(body.get("instructions"), "instructions")
    messages = [Message("system", instructions)] if instructions else []
    for message in map(_message, items):
        last = messages[-1] if messages else None
        # A reply's reasoning, its text and each of its calls are items of their own.
        if last and last.role == message.role == "assistant" and not (last.content and message.content):
            calls = last.tool_calls + message.tool_calls
            merged = (last.content + message.content, False, last.reasoning + message.reasoning, calls)
            messages[-1] = Message("assistant", *merged)
        else:
            messages.append(message)
    tools = read_tools(body.get("tools"))
    return ModelRequest(prompt_of(messages, tools, "input"), read_rules(body, tools, "max_output_tokens"))


def _message(item: Json) -> Message:
    match item.get("type") or "message":
        case "message":
            return Message(role_of(item, "input"), text_of(item.get("content"), "input"))
        case "function_call":
            return Message("assistant", "", tool_calls=(read_call(item, item.get("call_id"), "input"),))
        case "function_call_output":
            return Message("tool", text_of(item.get("output"), "input"), tool_call_id=str(item.get("call_id") or ""))
        case "reasoning":
            parts = items_of(item.get("content") or item.get("summary"), "input")
            return Message("assistant", "", reasoning="\n".join(str(part.get("text") or "") for part in parts))
        case other:
            raise Refusal(f"Agent-R cannot honour an item of type {other!r:.40} in `input`.", "input")


def write(body: Json, reply: Message, number: int, *, cut_short: bool) -> Json:
    status = "incomplete" if cut_short else "completed"
    output: list[Json] = []
    if reply.reasoning:
        thought = {"type": "reasoning_text", "text": reply.reasoning}
        output.append({"type": "reasoning", "id": f"rs_{number}", "summary": [], "content": [thought]})
    if reply.content or not reply.tool_calls:
        text = {"type": "output_text", "text": reply.content, "annotations": [], "logprobs": []}
        output.append(
            {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": status, "content": [text]}
        )
    for call in reply.tool_calls:
        named = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, "name": call.name}
        output.append(named | {"arguments": to_json(call.arguments), "status": "completed"})
    return {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": int(time.time()),
        "model": str(body.get("model") or "actor"),
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
        "output": output,
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": _NO_USAGE,
    }


def stream(body: Json, whole: Json) -> Iterator[Event]:
    for number, (name, fields) in enumerate(_events(whole)):
        yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number, **fields}


def _events(whole: Json) -> Iterator[Event]:
    begun: Json = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(whole["output"]):
        place = {"item_id": item["id"], "output_index": index}
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
        else:
            yield from _text_events(place | {"content_index": 0}, item["content"][0])
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}


def _text_events(place: Json, part: Json) -> Iterator[Event]:
    yield "content_part.added", place | {"part": part | {"text": ""}}
    yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
    yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
    yield "content_part.done", place | {"part": part}
