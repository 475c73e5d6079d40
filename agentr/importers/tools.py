"""Tool schemas and structured calls, in any provider's spelling."""

from dataclasses import replace
from typing import Any

from agentr.chat.messages import Call, Schema
from agentr.dialects.base import Refusal
from agentr.dialects.openai_common import read_call
from agentr.importers.fields import Fields, SkippedRow, decoded, fields_of, first_value, json_value

UNREADABLE_CALL = "call that cannot be read"
_UNREADABLE_TOOL = "tool that is not a function with a name"
_COLUMNS = ("tools", "functions", "tool_defs", "tool_definitions", "tool_schemas", "available_tools", "oai_tools")
_PARAMETERS = ("parameters", "input_schema", "inputschema", "parameters_json_schema")
_ARGUMENTS = ("arguments", "parameters", "args", "input")


def tools_of(fields: Fields) -> tuple[Schema, ...]:
    """Read the tools of a row, or of a system message, in OpenAI's form."""
    column = first_value({key: decoded(fields.get(key)) for key in _COLUMNS}, *_COLUMNS)
    if column is None or (isinstance(column, str) and column.strip().lower() in ("", "null", "none")):
        return ()
    tools: list[Schema] = []
    for item in _objects(column, _UNREADABLE_TOOL):
        declared = first_value(item, "functiondeclarations", "function_declarations")  # Gemini groups them
        tools += map(_schema, _objects(declared or item, _UNREADABLE_TOOL))
    return tuple(json_value(tools))


def _schema(tool: Fields) -> Schema:
    if isinstance(tool.get("function"), dict):
        function = fields_of(tool["function"], "a tool")
    elif tool.get("type", "function") in ("function", "custom"):
        function = {key: value for key, value in tool.items() if key not in ("type", "cache_control")}
    else:  # the provider ran it, so the file has no schema for it
        raise SkippedRow(_UNREADABLE_TOOL)
    if not isinstance(function.get("name"), str):
        raise SkippedRow(_UNREADABLE_TOOL)
    function = {"parameters" if key in _PARAMETERS else key: value for key, value in function.items()}
    if "parameters" in function:
        function["parameters"] = decoded(function["parameters"])
    return {"type": "function", "function": function}


def calls_of(value: Any) -> tuple[Call, ...]:
    """Read one call or a list of them, as objects or as text. Each keeps the id that the file gave it."""
    return tuple(map(_call, _objects(value, UNREADABLE_CALL)))


def _call(outer: Fields) -> Call:
    inner = decoded(outer.get("function"))
    fields = fields_of(inner, "a call") if isinstance(inner, dict) else outer
    arguments = decoded(first_value(fields, *_ARGUMENTS))
    if arguments is None and any(value and isinstance(value, dict) for value in fields.values()):
        raise SkippedRow(UNREADABLE_CALL)  # its arguments are under a name that is unknown here
    try:
        call = read_call({"name": fields.get("name"), "arguments": arguments}, first_value(outer, "call_id", "id"), "")
    except Refusal:
        raise SkippedRow(UNREADABLE_CALL) from None
    return trainable(call)


def trainable(call: Call) -> Call:
    """Return a call that a chat template can write out, or skip its row."""
    if not call.name:
        raise SkippedRow(UNREADABLE_CALL)
    return replace(call, arguments=json_value(call.arguments))


def _objects(value: Any, reason: str) -> list[Fields]:
    value = decoded(value)
    if not isinstance(value, list):
        value = [value]
    items = list(map(decoded, value))
    if not all(isinstance(item, dict) for item in items):
        raise SkippedRow(reason)
    return [fields_of(item, "an item") for item in items]
