"""The chat completions API: its requests, its replies and their streams."""

import time
from collections.abc import Iterator

from agentr.chat.calls import to_json
from agentr.chat.messages import Message
from agentr.envs.agent.requests import (
    Event,
    Json,
    ModelRequest,
    items_of,
    prompt_of,
    read_call,
    read_rules,
    read_tools,
    refuse_unsupported,
    role_of,
    text_of,
)

_UNSUPPORTED = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "functions": ([],),
    **dict.fromkeys(("function_call", "audio", "web_search_options"), ()),
    # vLLM's and llama.cpp's ways to constrain or to continue a reply
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("grammar", "json_schema"), ()),
    "continue_final_message": (False,),
}
_NO_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}


def read(body: Json) -> ModelRequest:
    refuse_unsupported(body, _UNSUPPORTED)
    tools = read_tools(body.get("tools"))
    prompt = prompt_of(map(_message, items_of(body.get("messages"), "messages")), tools, "messages")
    limit = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    return ModelRequest(prompt, read_rules(body, tools, limit))


def _message(item: Json) -> Message:
    role, content = role_of(item, "messages"), text_of(item.get("content"), "messages")
    if role != "assistant":
        return Message(role, content, tool_call_id=str(item.get("tool_call_id") or "") if role == "tool" else "")
    given = items_of(item.get("tool_calls"), "messages")
    calls = tuple(read_call(call.get("function"), call.get("id"), "messages") for call in given)
    reasoning = text_of(item.get("reasoning_content") or item.get("reasoning"), "messages")
    return Message(role, content, reasoning=reasoning, tool_calls=calls)


def write(body: Json, reply: Message, number: int, *, cut_short: bool) -> Json:
    message: Json = {"role": "assistant", "content": reply.content or (None if reply.tool_calls else "")}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": to_json(call.arguments)}}
            for call in reply.tool_calls
        ]
    ending = "tool_calls" if reply.tool_calls else "length" if cut_short else "stop"
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": str(body.get("model") or "actor"),
        "choices": [{"index": 0, "message": message, "finish_reason": ending, "logprobs": None}],
        "usage": _NO_USAGE,
    }


def stream(body: Json, whole: Json) -> Iterator[Event]:
    """The reply is complete before any of it is sent, so one chunk holds it."""
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    choice = whole["choices"][0]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    yield "", head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield "", head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    options = body.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        yield "", head | {"choices": [], "usage": whole["usage"]}
