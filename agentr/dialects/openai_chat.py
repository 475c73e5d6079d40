"""OpenAI's chat completions: served by the endpoint, called by the `openai` sampler, imported and exported."""

import time
from collections.abc import Iterator
from typing import Any, ClassVar

import orjson

from agentr.chat.calls import as_text, to_json, unread_call
from agentr.chat.messages import Call, Message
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
from agentr.errors import RequestFault
from agentr.files import sanitize

_UNSUPPORTED = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "functions": ([],),
    **dict.fromkeys(("function_call", "audio", "web_search_options"), ()),
    # vLLM's and llama.cpp's ways to constrain or to continue a reply
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("grammar", "json_schema"), ()),
    "continue_final_message": (False,),
}


class OpenAIChat(OpenAIDialect):
    route: ClassVar[str] = "/chat/completions"

    def read_request(self, body: Json) -> ModelRequest:
        refuse_unsupported(body, _UNSUPPORTED)
        tools = read_tools(body.get("tools"))
        messages = map(read_message, objects_in(body.get("messages"), "messages"))
        limit = "max_completion_tokens"
        if body.get(limit) is None:
            limit = "max_tokens"
        rules = read_rules(body, tools, limit)._replace(
            response_format=read_format(body.get("response_format"), "response_format"),
            effort=read_effort(body.get("reasoning_effort"), "reasoning_effort"),
        )
        return ModelRequest(prompt_of(messages, tools, "messages"), rules)

    def write_reply(self, body: Json, reply: ModelReply, number: int) -> Json:
        message, ending = write_message(reply.message), "stop"
        if reply.message.tool_calls:
            message["content"] = reply.message.content or None
            ending = "tool_calls"
        elif reply.cut_short:
            ending = "length"
        usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
        return {
            "id": f"chatcmpl-{number}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": str(body.get("model") or "actor"),
            "choices": [{"index": 0, "message": message, "finish_reason": ending, "logprobs": None}],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }

    def write_stream(self, body: Json, whole: Json) -> Iterator[bytes]:
        """Send the reply in one chunk, since it is complete before any of it is sent."""
        head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        choice = whole["choices"][0]
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        ]
        options = body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            chunks.append({"choices": [], "usage": whole["usage"]})
        for chunk in chunks:
            yield b"data: %s\n\n" % orjson.dumps(head | chunk)
        yield b"data: [DONE]\n\n"


def read_message(item: Json) -> Message:
    """Read one message, which keeps its own call ids. Raises `Refusal`."""
    role, content = read_role(item, "messages"), read_text(item.get("content"), "messages")
    if role == "tool":
        return Message(role, content, tool_call_id=str(item.get("tool_call_id") or ""))
    if role != "assistant":
        return Message(role, content)
    return Message(role, content, reasoning=read_text(_reasoning(item), "messages"), tool_calls=read_calls(item))


def read_calls(item: Json) -> tuple[Call, ...]:
    calls = objects_in(item.get("tool_calls"), "messages")
    return tuple(read_call(call.get("function"), call.get("id"), "messages") for call in calls)


def write_message(message: Message) -> Json:
    """Write a message as the API takes it, with each call's arguments as JSON text."""
    fields = message.as_chat()
    for call in fields.get("tool_calls", ()):
        call["function"]["arguments"] = to_json(call["function"]["arguments"])
    return fields


def write_request(request: ModelRequest) -> Json:
    """Write the prompt, its tools and its rules, but for the stop strings. The caller adds the model and sampling."""
    prompt, rules = request
    demands = {
        "max_tokens": rules.max_tokens,
        "response_format": orjson.loads(rules.response_format or "null"),
        "chat_template_kwargs": orjson.loads(rules.template or "null"),
        "reasoning_effort": rules.effort,
    }
    body: Json = {"messages": list(map(write_message, prompt.messages))}
    body |= {name: value for name, value in demands.items() if value}
    if not prompt.tools:
        return body
    body["tools"] = [_write_tool(tool, rules.strict) for tool in prompt.tools]
    if not rules.parallel:
        body["parallel_tool_calls"] = False
    if rules.tool:
        body["tool_choice"] = {"type": "function", "function": {"name": rules.tool}}
    elif rules.tool_choice != "auto":
        body["tool_choice"] = rules.tool_choice
    return body


def _write_tool(tool: Json, strict: tuple[str, ...]) -> Json:
    if tool["function"]["name"] not in strict:
        return tool
    return tool | {"function": tool["function"] | {"strict": True}}


def read_reply(body: Any) -> ModelReply:
    """Read a server's reply. One of the wrong shape raises `ValueError`, or whatever indexing it raises."""
    choice = body["choices"][0]
    item, ending = choice["message"], choice.get("finish_reason")
    if ending in ("abort", "error"):
        raise ValueError("the server gave up in mid-reply")
    if ending == "content_filter":
        raise RequestFault("The server's content filter withheld a reply.")
    has_content = "content" in item and (item["content"] is not None or ending is not None)
    if not (has_content or _reasoning(item) or item.get("tool_calls")):
        raise ValueError("the reply has no content")
    content, reasoning = item.get("content"), _reply_text(_reasoning(item))
    if not reasoning and isinstance(content, list):  # Mistral's API gives it as parts of the content
        reasoning = "".join(_reply_text(part.get("thinking")) for part in content if part.get("type") == "thinking")
    try:
        calls, unread = read_calls(item), ""
    except Refusal:  # all stay text, since a server would refuse them in later requests
        calls, unread = (), "\n".join(_call_as_text(call["function"]) for call in item["tool_calls"])
    usage = body.get("usage") or {}
    return ModelReply(
        Message("assistant", _reply_text(content), reasoning=reasoning, tool_calls=calls),
        cut_short=ending == "length",
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        completion_tokens=int(usage.get("completion_tokens") or 0),
        reasoning_tokens=int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0),
        unread_calls=unread,
    )


def _reasoning(item: Json) -> Any:
    return item.get("reasoning_content") or item.get("reasoning")


def _reply_text(content: Any) -> str:
    """Join a reply's text parts, which are pieces of one text, and pass over any others."""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    return sanitize(read_text(content, "content"))


def _call_as_text(function: Json) -> str:
    return unread_call(function.get("name"), sanitize(as_text(function.get("arguments") or {})))
