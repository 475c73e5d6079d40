"""What a program's model call demands of its reply, and whether a reply meets that."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from agentr.chat.calls import read_json_at
from agentr.chat.messages import Call, Schema


class Rules(NamedTuple):
    """Turns store these by position, so a new one goes last. JSON is held as text, so that rules can be hashed."""

    stop: tuple[str, ...] = ()
    tool_choice: str = "auto"  # none, auto or required
    tool: str = ""  # the one that is required, if one is named
    parallel: bool = True  # the reply may hold several calls
    max_tokens: int | None = None
    response_format: str = ""  # as chat completions spell it
    strict: tuple[str, ...] = ()  # the tools whose arguments must fit their schema
    template: str = ""  # arguments of the chat template, such as enable_thinking
    effort: str = ""  # of reasoning
    has_thinking_budget: bool = False  # which no sampler keeps to

    @property
    def schema(self) -> dict[str, Any] | None:
        """The JSON schema that a reply's text must fit, if there is one."""
        if not self.response_format:
            return None
        schema: dict[str, Any] | None = json.loads(self.response_format).get("json_schema", {}).get("schema")
        return schema or {"type": "object"}

    @property
    def template_options(self) -> dict[str, Any]:
        """The chat template's arguments, with the effort turned into them as vLLM does it."""
        options: dict[str, Any] = json.loads(self.template or "{}")
        if not self.effort:
            return options
        return {"enable_thinking": self.effort != "none"} | options | {"reasoning_effort": self.effort}

    @property
    def constrains(self) -> bool:
        return bool(self.response_format or self.strict or self.tool_choice == "required")

    def broken_by(self, text: str, calls: Sequence[Call], tools: Sequence[Schema]) -> str:
        """Name the field of the request that a reply does not keep to, or return nothing."""
        if self.tool_choice == "required" and not (calls and all(self.tool in ("", call.name) for call in calls)):
            return "tool_choice"
        if any(call.name in self.strict and not fits_its_tool(call, tools) for call in calls):
            return "strict"
        schema = self.schema
        if schema and (text or not calls) and not is_json(text, schema):  # clients parse any text beside a call too
            return "response_format"
        return ""


def parameters_of(tools: Sequence[Schema]) -> dict[str, dict[str, Any]]:
    return {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}


def fits_its_tool(call: Call, tools: Sequence[Schema]) -> bool:
    parameters = parameters_of(tools)
    return call.name in parameters and _fits(call.arguments, parameters[call.name])


def is_json(text: str, schema: dict[str, Any] | None = None) -> bool:
    """Whether the whole text is one JSON value, which fits `schema` if one is given."""
    text = text.strip()
    try:
        value, end = read_json_at(text, 0)
    except ValueError:
        return False
    return end == len(text) and (schema is None or _fits(value, schema))


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    """A schema that cannot be applied here, as with a pattern that Python lacks, is left to the program to apply."""
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import UnknownType
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        return bool(Draft202012Validator(schema, registry=Registry()).is_valid(value))  # this registry fetches nothing
    except (Unresolvable, UnknownType, re.error, RecursionError, TypeError, AttributeError):
        return True
