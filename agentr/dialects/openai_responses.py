"""OpenAI's Responses API: its requests, its items, its replies and their streams."""

import time
from collections.abc import Iterator
from typing import Any, ClassVar

import orjson

from agentr.chat.calls import to_json
from agentr.chat.messages import Message
from agentr.dialects.base import Json, ModelReply, ModelRequest, Refusal, objects_in, prompt_of, refuse_unsupported
from agentr.dialects.openai_common import (
    OpenAIDialect,
    read_call,
    read_effort,
    read_format,
    read_role,
    read_rules,
    read_text,
    read_tools,
)

_UNSUPPORTED = {"background": (False,), "top_logprobs": (0,), "conversation": (), "prompt": ()}
Event = tuple[str, Json]  # of a stream: its name and its data


class OpenAIResponses(OpenAIDialect):
    route: ClassVar[str] = "/responses"

    def __init__(self) -> None:
        self._earlier: dict[str, list[Json]] = {}  # each response's input and output, for `previous_response_id`

    def read_request(self, body: Json) -> ModelRequest:
        refuse_unsupported(body, _UNSUPPORTED)
        instructions = read_text(body.get("instructions"), "instructions")
        messages = [Message("system", instructions)] if instructions else []
        for message in map(read_item, self._input(body)):
            if messages and _is_one_reply(messages[-1], message):
                message = _joined(messages.pop(), message)
            messages.append(message)
        tools = read_tools(body.get("tools"))
        rules = read_rules(body, tools, "max_output_tokens")._replace(
            response_format=read_format(_nested(body, "text", "format"), "text.format"),
            effort=read_effort(_nested(body, "reasoning", "effort"), "reasoning.effort"),
        )
        return ModelRequest(prompt_of(messages, tools, "input"), rules)

    def write_reply(self, body: Json, reply: ModelReply, number: int) -> Json:
        status, details = "completed", None
        if reply.cut_short:
            status, details = "incomplete", {"reason": "max_output_tokens"}
        output = list(_write_items(reply.message, number, status))
        self._earlier[f"resp_{number}"] = [*self._input(body), *output]
        return {
            "id": f"resp_{number}",
            "object": "response",
            "created_at": int(time.time()),
            "model": str(body.get("model") or "actor"),
            "status": status,
            "error": None,
            "incomplete_details": details,
            "output": output,
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": body.get("tools") or [],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def write_stream(self, body: Json, whole: Json) -> Iterator[bytes]:
        for number, (name, fields) in enumerate(_events(whole)):
            data = {"type": f"response.{name}", "sequence_number": number, **fields}
            yield b"event: response.%s\ndata: %s\n\n" % (name.encode(), orjson.dumps(data))

    def _input(self, body: Json) -> list[Json]:
        """Return a request's items, after those of the response that it continues."""
        given, previous = body.get("input"), body.get("previous_response_id")
        if isinstance(given, str):
            given = [{"role": "user", "content": given}]
        if previous is not None and str(previous) not in self._earlier:
            param = "previous_response_id"
            raise Refusal(f"`{param}` names no response of the actor in this episode.", param)
        return [*self._earlier.get(str(previous), ()), *objects_in(given, "input")]


def _nested(body: Json, outer: str, inner: str) -> Any:
    given = body.get(outer)
    return given.get(inner) if isinstance(given, dict) else None


def is_item(item: Json) -> bool:
    """Tell an item that only this API writes, a call, a result or reasoning, among a file's messages."""
    match item:
        case {"type": "function_call", "call_id": _, "arguments": _} | {"type": "reasoning", "summary": list()}:
            return True
        case {"type": "function_call_output", "call_id": _, "output": _}:
            return True
    return False


def read_item(item: Json) -> Message:
    """Read one item. A reply's reasoning, its text and each of its calls are items of their own. Raises `Refusal`."""
    match item.get("type") or "message":
        case "message":
            return Message(read_role(item, "input"), read_text(item.get("content"), "input"))
        case "function_call":
            return Message("assistant", "", tool_calls=(read_call(item, item.get("call_id"), "input"),))
        case "function_call_output":
            return Message("tool", read_text(item.get("output"), "input"), tool_call_id=str(item.get("call_id") or ""))
        case "reasoning":
            parts = objects_in(item.get("content") or item.get("summary"), "input")
            return Message("assistant", "", reasoning="\n\n".join(str(part.get("text") or "") for part in parts))
        case other:
            raise Refusal(f"Agent-R cannot honour an item of type {other!r:.40} in `input`.", "input")


def _is_one_reply(first: Message, second: Message) -> bool:
    return first.role == second.role == "assistant" and not (first.content and second.content)


def _joined(first: Message, second: Message) -> Message:
    reasoning, calls = first.reasoning + second.reasoning, first.tool_calls + second.tool_calls
    return Message("assistant", first.content + second.content, reasoning=reasoning, tool_calls=calls)


def _write_items(reply: Message, number: int, status: str) -> Iterator[Json]:
    if reply.reasoning:
        thought = {"type": "reasoning_text", "text": reply.reasoning}
        yield {"type": "reasoning", "id": f"rs_{number}", "summary": [], "content": [thought]}
    if reply.content or not reply.tool_calls:
        text = {"type": "output_text", "text": reply.content, "annotations": [], "logprobs": []}
        yield {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": status, "content": [text]}
    for call in reply.tool_calls:
        named = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, "name": call.name}
        yield named | {"arguments": to_json(call.arguments), "status": "completed"}


def _events(whole: Json) -> Iterator[Event]:
    begun: Json = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(whole["output"]):
        place = {"item_id": item["id"], "output_index": index}
        started = item | {"status": "in_progress"}
        if item["type"] == "function_call":
            yield "output_item.added", {"output_index": index, "item": started | {"arguments": ""}}
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
        else:
            yield "output_item.added", {"output_index": index, "item": started | {"content": []}}
            yield from _text_events(place | {"content_index": 0}, item["content"][0])
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}


def _text_events(place: Json, part: Json) -> Iterator[Event]:
    yield "content_part.added", place | {"part": part | {"text": ""}}
    yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
    yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
    yield "content_part.done", place | {"part": part}
