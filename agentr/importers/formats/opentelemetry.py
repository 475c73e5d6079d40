"""OpenTelemetry's spans: OTLP's JSON, the console exporter's output, or a table of spans such as Phoenix exports.

A model call may follow the GenAI conventions, those of OpenInference, or the attributes of Langfuse's SDK.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentr.chat.calls import json_or_text
from agentr.importers.exchanges import object_in, seconds, unwrapped
from agentr.importers.fields import Fields, first_value
from agentr.importers.formats import langfuse
from agentr.importers.logs import Format, Kind, LogFile, Span

_KINDS: dict[str, Kind] = {
    **langfuse.KINDS,
    **dict.fromkeys(("llm", "chat", "text_completion", "generate_content"), "model"),
    "execute_tool": "tool",
}
_ERROR = (2, "2", "STATUS_CODE_ERROR", "ERROR")
_CONVENTIONS = ("llm.", "gen_ai.", "input.", "output.", "langfuse.", "server.")
_METADATA = ("langfuse.observation.metadata.", "langfuse.trace.metadata.", "metadata.")


def _recognises(row: Fields, _: Path) -> bool:
    if "resourceSpans" in row or "resource_spans" in row or "context.trace_id" in row:
        return True
    return "attributes" in row and (
        "trace_id" in object_in(row.get("context")) or bool(row.keys() & {"spanId", "span_id"})
    )


def _read(file: LogFile) -> Iterator[Span]:
    for row in file.rows:
        resources = row.get("resourceSpans", row.get("resource_spans"))
        if resources is None and "resourceLogs" not in row and "resourceMetrics" not in row:
            yield _span(_dotted(row))
        for resource in resources or []:
            for scope in first_value(resource, "scopeSpans", "scope_spans") or []:
                yield from (_span(_dotted(span)) for span in scope.get("spans") or [])


def _any_value(value: Fields) -> Any:
    """Unwrap one of OTLP's typed values."""
    for kind, inner in value.items():
        if kind.startswith("array"):
            return [_any_value(item) for item in inner.get("values", [])]
        if kind.startswith("kvlist"):
            return {item["key"]: _any_value(item.get("value", {})) for item in inner.get("values", [])}
        return int(inner) if kind.startswith("int") else inner
    return None


def _dotted(span: Fields) -> Fields:
    """Bring a span's fields and attributes under dotted names, as OpenTelemetry itself has them."""
    if isinstance(span.get("attributes"), list):
        span = span | {"attributes": _any_value({"kvlist": {"values": span["attributes"]}})}
    flat: Fields = {}
    waiting = list(span.items())
    while waiting:
        name, value = waiting.pop()
        is_message = name.startswith(("attributes.llm.input_messages", "attributes.llm.output_messages"))
        is_whole = name.endswith(("arguments", "json_schema", "messages", ".value", "metadata", "parameters"))
        if isinstance(value, list) and (is_message or name == "attributes.llm.tools"):
            waiting += ((f"{name}.{index}", item) for index, item in enumerate(value))
        elif isinstance(value, dict) and not is_whole:
            waiting += ((f"{name}.{key}", item) for key, item in value.items())
        elif value is not None:
            flat[name] = value
    return flat


def _under(fields: Fields, prefix: str) -> Fields:
    return {name.removeprefix(prefix): value for name, value in fields.items() if name.startswith(prefix)}


def _span(flat: Fields) -> Span:
    attributes = _under(flat, "attributes.")
    said = first_value(attributes, "openinference.span.kind", "langfuse.observation.type", "gen_ai.operation.name")
    kind = _KINDS.get(str(said or flat.get("span_kind") or attributes.get("llm.request.type")).lower(), "other")
    trace = first_value(flat, "traceId", "trace_id", "context.trace_id")
    if trace is None:
        raise KeyError("trace id")
    span = Span(
        str(trace),
        kind,
        str(first_value(flat, "spanId", "span_id", "context.span_id") or ""),
        str(first_value(flat, "parentSpanId", "parent_span_id", "parent_id") or ""),
        seconds(first_value(flat, "startTimeUnixNano", "start_time_unix_nano", "start_time")),
        str(first_value(attributes, "gen_ai.tool.name", "tool.name") or flat.get("name", "")),
        failed=first_value(flat, "status.code", "status.status_code", "status_code") in _ERROR
        or "error.type" in attributes,
        call_id=str(first_value(attributes, "gen_ai.tool.call.id", "tool.id") or ""),
        fields=_fields(attributes),
    )
    if kind != "model":
        return span
    request, response, tools = _exchange(attributes)
    return span._replace(request=request, response=None if span.failed else response, tools=tools)


def _fields(attributes: Fields) -> Fields:
    fields = {name: value for name, value in attributes.items() if not name.startswith(_CONVENTIONS)}
    fields.setdefault("task_id", attributes.get("task.id"))
    for prefix in _METADATA:
        own = _under(attributes, prefix)
        fields |= {name: json_or_text(value) if isinstance(value, str) else value for name, value in own.items()}
    if "gen_ai.evaluation.name" in attributes:
        fields[attributes["gen_ai.evaluation.name"]] = attributes.get("gen_ai.evaluation.score.value")
    return fields | object_in(attributes.get("metadata"))


def _exchange(attributes: Fields) -> tuple[Any, Any, Any]:
    """Return a model call's request, its response and its tools."""
    tools: Any = attributes.get("gen_ai.tool.definitions")
    tools = tools or object_in(attributes.get("model_request_parameters")).get("function_tools")
    tools = tools or [tool["tool.json_schema"] for tool in _listed(attributes, "llm.tools")]
    tools = tools or _listed(attributes, "llm.request.functions")
    if "gen_ai.input.messages" in attributes:
        system = unwrapped(attributes.get("gen_ai.system_instructions"))
        request: Any = {"system": system, "messages": unwrapped(attributes["gen_ai.input.messages"])}
        return request, attributes.get("gen_ai.output.messages"), tools
    asked = _messages(attributes, "llm.input_messages") or _messages(attributes, "gen_ai.prompt")
    replies = _messages(attributes, "llm.output_messages") or _messages(attributes, "gen_ai.completion")[:1]
    request = asked or first_value(attributes, "langfuse.observation.input", "input.value")
    return request, replies or first_value(attributes, "langfuse.observation.output", "output.value"), tools


def _listed(attributes: Fields, prefix: str) -> list[Fields]:
    """Gather the list that is spelled `PREFIX.0.NAME`. One with a gap is not used: an SDK keeps only 128 attributes."""
    items: dict[int, Fields] = {}
    for name, value in _under(attributes, f"{prefix}.").items():
        index, _, key = name.partition(".")
        if index.isdecimal():
            items.setdefault(int(index), {})[key] = value
    return [items[index] for index in range(len(items))] if max(items, default=0) < len(items) else []


def _messages(attributes: Fields, prefix: str) -> list[Fields]:
    messages = []
    for item in _listed(attributes, prefix):
        fields = {name.removeprefix("message."): value for name, value in item.items()}
        if "role" not in fields:
            return []
        parts = [
            {name.rpartition(".")[2]: value for name, value in part.items()} for part in _listed(fields, "contents")
        ]
        calls = [
            {name.rpartition(".")[2]: value for name, value in call.items()} for call in _listed(fields, "tool_calls")
        ]
        role = "tool" if fields.get("tool_call_id") and not calls else fields["role"]
        content = fields.get("content") or [part for part in parts if part.get("type") != "tool_use"] or ""
        messages.append(
            {"role": role, "content": content, "tool_calls": calls, "tool_call_id": fields.get("tool_call_id")}
        )
    return messages


FORMAT = Format("opentelemetry", _recognises, _read)
