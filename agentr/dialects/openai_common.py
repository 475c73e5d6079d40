"""What OpenAI's two APIs spell alike: keys, errors, roles, text, calls, tools and the rules of a reply."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from agentr.chat.calls import BadCall, call_of, to_json
from agentr.chat.messages import Call, Schema, tool_schema
from agentr.chat.rules import Rules
from agentr.dialects.base import Json, Refusal, objects_in

TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # to the text's key
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_REMEMBERED_CHARACTERS = 4096
_MAX_SCHEMA_CHARACTERS = 1_000_000
# These steer transformers' own call of a template, which is ours to make.
_RESERVED_ARGUMENTS = {
    *("chat_template", "conversation", "messages", "tools", "documents", "tokenize", "padding", "truncation"),
    *("add_generation_prompt", "continue_final_message", "max_length", "return_tensors", "return_dict"),
    *("return_assistant_tokens_mask", "tokenizer_kwargs"),
}


class OpenAIDialect:
    def read_key(self, headers: Mapping[str, str]) -> str:
        """Azure's client sends it as `api-key`."""
        return (headers.get("api-key") or headers.get("Authorization", "").removeprefix("Bearer ")).strip()

    def write_error(self, refusal: Refusal) -> Json:
        error = {"message": str(refusal), "type": "invalid_request_error", "param": refusal.param}
        return {"error": error | {"code": refusal.code}}

    def overflow(self, detail: str) -> Refusal:
        said = (
            "This model's maximum context length is too short: your input exceeds the context window. Please reduce "
            f"the length of the messages. {detail}"
        )
        return Refusal(said, "messages", code="context_length_exceeded")


def write_key(key: str) -> dict[str, str]:
    """Return the headers that carry an API key, if there is one."""
    return {"Authorization": f"Bearer {key}"} if key else {}


def read_role(item: Json, param: str) -> str:
    role = _ROLES.get(str(item.get("role")))
    if role is None:
        raise Refusal(f"Agent-R cannot honour the role {item.get('role')!r:.40} in `{param}`.", param)
    return role


def read_text(content: Any, param: str) -> str:
    """Read null, a string or a list of parts. Parts are joined by line breaks, as vLLM and llama.cpp join them."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in objects_in(content, param):
        text = part.get(TEXT_PARTS.get(str(part.get("type")), ""))
        if not isinstance(text, str):
            raise Refusal(f"Agent-R takes only text, not a part of type {part.get('type')!r:.40}.", param)
        texts.append(text)
    return "\n".join(texts)


def read_call(function: Any, id: Any, param: str) -> Call:
    match function:
        case {"name": str(name), "arguments": str(arguments)} if len(arguments) < _REMEMBERED_CHARACTERS:
            call = _remembered_call(name, arguments)
        case _:
            call = call_of(function)
    if isinstance(call, BadCall):
        raise Refusal(f"In a tool call of `{param}`, {call.reason}.", param)
    return Call(call.name, call.arguments, str(id or ""))


@lru_cache(maxsize=4096)  # every prompt repeats the calls before it
def _remembered_call(name: str, arguments: str) -> Call | BadCall:
    return call_of({"name": name, "arguments": arguments})


def read_tools(tools: Any) -> tuple[Schema, ...]:
    """Read `tools`. Chat completions nest a tool under `function`, and the Responses API does not."""
    schemas = []
    for tool in objects_in(tools, "tools"):
        if tool.get("type", "function") != "function":
            raise Refusal(f"Agent-R takes only function tools, not {tool['type']!r:.40}.", "tools")
        given = tool.get("function", tool)
        if not isinstance(given, dict) or not isinstance(given.get("name"), str):
            raise Refusal("Each of `tools` needs a name.", "tools")
        parameters = given.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(parameters, dict):
            raise Refusal("A tool's `parameters` must be a JSON schema.", "tools")
        schemas.append(tool_schema(given["name"], str(given.get("description") or ""), parameters))
    return tuple(schemas)


def read_rules(body: Json, tools: tuple[Schema, ...], limit: str) -> Rules:
    """Read what a request demands of its reply. `limit` is the API's name for the most tokens of one."""
    stop = body.get("stop") or []
    if isinstance(stop, str):
        stop = [stop]
    if not isinstance(stop, list) or not all(isinstance(mark, str) for mark in stop):
        raise Refusal("`stop` must be a string or a list of strings.", "stop")
    max_tokens = body.get(limit)
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise Refusal(f"`{limit}` must be a whole number above 0.", limit)
    choice, tool = _read_choice(body.get("tool_choice") or "auto", [schema["function"]["name"] for schema in tools])
    parallel = body.get("parallel_tool_calls") is not False
    functions = (each.get("function", each) for each in body.get("tools") or ())
    return Rules(
        tuple(filter(None, stop)),
        choice,
        tool,
        parallel=parallel,
        max_tokens=max_tokens,
        strict=tuple(function["name"] for function in functions if function.get("strict") is True),
        template=read_template(body.get("chat_template_kwargs")),
    )


def read_format(given: Any, param: str) -> str:
    """Read a demand for JSON, and return it as chat completions spell it. The other APIs do not nest its fields."""
    match given:
        case None | {"type": "text"}:
            return ""
        case {"type": "json_object"}:
            return to_json({"type": "json_object"})
        case {"type": "json_schema", "json_schema": {"schema": dict()} as fields}:
            pass
        case {"type": "json_schema", "schema": dict()}:
            fields = {name: value for name, value in given.items() if name != "type"}
        case _:
            raise Refusal(f"`{param}` must be of type text, json_object, or json_schema with a `schema`.", param)
    text = to_json({"type": "json_schema", "json_schema": {"name": "result", **fields}})
    if len(text) > _MAX_SCHEMA_CHARACTERS:
        raise Refusal(f"`{param}` may hold {_MAX_SCHEMA_CHARACTERS:,} characters.", param)
    return text


def read_effort(effort: Any, param: str) -> str:
    if effort is not None and not (isinstance(effort, str) and effort.isalpha()):
        raise Refusal(f"`{param}` must be a word, such as none, low or high.", param)
    return effort or ""


def read_template(options: Any) -> str:
    param = "chat_template_kwargs"
    if not options:
        return ""
    if not isinstance(options, dict):
        raise Refusal(f"`{param}` must be an object.", param)
    reserved = _RESERVED_ARGUMENTS.intersection(options)
    if reserved:
        raise Refusal(f"Agent-R cannot honour `{min(reserved)}` in `{param}`.", param)
    return to_json(options)


def _read_choice(choice: Any, names: list[str]) -> tuple[str, str]:
    """Return none, auto or required, and the tool that is named, if any."""
    match choice:
        case "none" | "auto":
            return choice, ""
        case "required" if names:
            return choice, ""
        case {"type": "function", "function": {"name": name}} | {"type": "function", "name": name} if name in names:
            return "required", name
        case "required" | {"type": "function"}:
            raise Refusal("`tool_choice` requires a tool that `tools` does not list.", "tool_choice")
    raise Refusal("Agent-R takes a `tool_choice` of none, auto, required or one function.", "tool_choice")
