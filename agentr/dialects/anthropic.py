"""Anthropic's Messages API: its requests, its content blocks, its replies and their streams."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import orjson

from agentr.chat.calls import to_json
from agentr.chat.messages import Message, Schema
from agentr.chat.rules import Rules
from agentr.dialects.base import Json, ModelReply, ModelRequest, Refusal, objects_in, prompt_of, refuse_unsupported
from agentr.dialects.openai_common import read_call, read_format, read_role, read_rules, read_text, read_tools

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"container": (), "compaction": (), "mcp_servers": ([],)}
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error", 502: "api_error"}
# Each block other than text, with a key that it must have.
_BLOCKS = {"tool_use": "input", "tool_result": "tool_use_id", "thinking": "thinking", "redacted_thinking": "type"}
_SIGNATURE = "agentr"  # clients drop a thinking block that has none


class AnthropicMessages:
    route: ClassVar[str] = "/messages"

    def __init__(self) -> None:
        self._threads: dict[str, Json] = {}  # by a reply's id: the system prompt, the tools and the messages through it

    def read_key(self, headers: Mapping[str, str]) -> str:
        return (headers.get("x-api-key") or headers.get("Authorization", "").removeprefix("Bearer ")).strip()

    def read_request(self, body: Json) -> ModelRequest:
        refuse_unsupported(body, _UNSUPPORTED)
        body = self._in_its_thread(body)
        system = read_text(body.get("system"), "system")
        messages = [Message("system", system)] if system else []
        for item in objects_in(body.get("messages"), "messages"):
            messages += read_message(item)
        if messages and messages[-1].role == "assistant":
            raise Refusal("Agent-R cannot continue a prefilled reply. End `messages` with the user's turn.", "messages")
        tools = read_tool_list(body.get("tools"))
        return ModelRequest(prompt_of(messages, tools, "messages"), _read_rules(body, tools))

    def write_reply(self, body: Json, reply: ModelReply, number: int) -> Json:
        message, ending = reply.message, "end_turn"
        if message.tool_calls:
            ending = "tool_use"
        elif reply.cut_short:
            ending = "max_tokens"
        elif reply.stopped_by:
            ending = "stop_sequence"
        if not _thinking(body):  # a program that did not ask for it takes the first block for the text
            message = message._replace(reasoning="")
        content = list(_write_blocks(message))
        if body.get("thread"):
            whole = self._in_its_thread(body)
            kept = {name: whole.get(name) for name in ("system", "tools")}
            said = {"role": "assistant", "content": content}
            self._threads[f"msg_{number}"] = kept | {"messages": [*whole["messages"], said]}
        usage = {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens}
        return {
            "id": f"msg_{number}",
            "type": "message",
            "role": "assistant",
            "model": str(body.get("model") or "actor"),
            "content": content,
            "stop_reason": ending,
            "stop_sequence": reply.stopped_by if ending == "stop_sequence" else None,
            "usage": usage | {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0},
        }

    def write_stream(self, body: Json, whole: Json) -> Iterator[bytes]:
        for name, fields in _events(whole):
            yield b"event: %s\ndata: %s\n\n" % (name.encode(), orjson.dumps({"type": name} | fields))

    def write_error(self, refusal: Refusal) -> Json:
        kind = _ERRORS.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}

    def overflow(self, detail: str) -> Refusal:
        return Refusal(f"prompt is too long for the context window: {detail}", "messages")

    def _in_its_thread(self, body: Json) -> Json:
        """Put back what a request that continues a thread leaves out, as the client's tool runner does."""
        thread = _object(body, "thread")
        if thread.get("type") != "continue":
            return body
        earlier = self._threads.get(str(thread.get("previous_message_id")))
        if earlier is None:
            raise Refusal("`thread` names no reply of the actor in this episode.", "thread")
        return body | earlier | {"messages": [*earlier["messages"], *objects_in(body.get("messages"), "messages")]}


def write_headers(key: str) -> dict[str, str]:
    """Return the headers of a request, with the API key if there is one."""
    version = {"anthropic-version": "2023-06-01"}
    return version | {"x-api-key": key} if key else version


def read_message(item: Json) -> list[Message]:
    """Read one message, which keeps its own call ids. Each tool result is a message of its own. Raises `Refusal`."""
    role, content = read_role(item, "messages"), item.get("content")
    if content is None or isinstance(content, str):
        return [Message(role, content or "")]
    blocks = objects_in(content, "messages")
    text = read_text([block for block in blocks if str(block.get("type")) not in _BLOCKS], "messages")
    parts = [read_block(block) for block in blocks if str(block.get("type")) in _BLOCKS]
    if role == "assistant":
        reasoning = "\n\n".join(part.reasoning for part in parts if part.reasoning)
        calls = tuple(call for part in parts for call in part.tool_calls)
        return [Message(role, text, reasoning=reasoning, tool_calls=calls)]
    results = [part for part in parts if part.role == "tool"]
    if results and not text:
        return results
    return [*results, Message(role, text)]


def is_block(part: Json) -> bool:
    """Whether a part is one of Anthropic's blocks other than text. Other formats use these types with other keys."""
    return _BLOCKS.get(str(part.get("type"))) in part


def read_block(block: Json) -> Message:
    """Read such a block as a message of its own: a call, a result or reasoning. Raises `Refusal`."""
    if block["type"] == "tool_use":
        call = read_call({"name": block.get("name"), "arguments": block.get("input")}, block.get("id"), "messages")
        return Message("assistant", "", tool_calls=(call,))
    if block["type"] == "tool_result":
        content, id = read_text(block.get("content"), "messages"), str(block.get("tool_use_id") or "")
        return Message("tool", content, tool_call_id=id, failed=block.get("is_error") is True)
    return Message("assistant", "", reasoning=read_text(block.get("thinking"), "messages"))


def read_tool_list(tools: Any) -> tuple[Schema, ...]:
    """Read `tools`. One that Anthropic itself defines, such as web search, has no schema and is refused."""
    functions = []
    for tool in objects_in(tools, "tools"):
        if tool.get("type") not in (None, "custom"):
            raise Refusal(f"Agent-R takes only tools with an `input_schema`, not {tool['type']!r:.40}.", "tools")
        functions.append(tool | {"type": "function", "parameters": tool.get("input_schema")})
    return read_tools(functions)


def _read_rules(body: Json, tools: tuple[Schema, ...]) -> Rules:
    """Respell the request's demands as OpenAI's, and read those."""
    choice = _object(body, "tool_choice")
    kind = str(choice.get("type") or "auto")
    respelled = {
        "stop": body.get("stop_sequences"),
        "max_tokens": body.get("max_tokens"),
        "tools": body.get("tools"),
        "tool_choice": _CHOICES.get(kind) or {"type": "function", "name": choice.get("name")},
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
    }
    output = _object(body, "output_config").get("format") or body.get("output_format")
    rules = read_rules(respelled, tools, "max_tokens")._replace(response_format=read_format(output, "output_config"))
    thinking = _thinking(body)
    if thinking is None:
        return rules
    has_budget = thinking and bool(body["thinking"].get("budget_tokens"))
    return rules._replace(template=to_json({"enable_thinking": thinking}), has_thinking_budget=has_budget)


def _thinking(body: Json) -> bool | None:
    """Return whether the request switches thinking on or off, or None if it leaves that to the model."""
    kind = _object(body, "thinking").get("type")
    return None if kind is None else kind != "disabled"


def _object(body: Json, name: str) -> Json:
    value = body.get(name) or {}
    if not isinstance(value, dict):
        raise Refusal(f"`{name}` must be an object.", name)
    return value


def _write_blocks(reply: Message) -> Iterator[Json]:
    if reply.reasoning:
        yield {"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE}
    if reply.content or not reply.tool_calls:
        yield {"type": "text", "text": reply.content}
    for call in reply.tool_calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _events(whole: Json) -> Iterator[tuple[str, Json]]:
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
    begun: Json = whole | dict.fromkeys(ending) | {"content": [], "usage": whole["usage"] | {"output_tokens": 0}}
    yield "message_start", {"message": begun}
    for index, block in enumerate(whole["content"]):
        kind = block["type"]
        empty: Json = {kind: ""}
        if kind == "tool_use":
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": to_json(block["input"])}
        else:
            delta = {"type": f"{kind}_delta", kind: block[kind]}
        yield "content_block_start", {"index": index, "content_block": block | empty}
        yield "content_block_delta", {"index": index, "delta": delta}
        if kind == "thinking":
            yield "content_block_delta", {"index": index, "delta": {"type": "signature_delta", "signature": _SIGNATURE}}
        yield "content_block_stop", {"index": index}
    yield "message_delta", {"delta": ending, "usage": whole["usage"]}
    yield "message_stop", {}
