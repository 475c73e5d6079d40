"""A gateway's log: a row for each request, with its response. `traces` joins the rows into episodes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentr.importers.exchanges import object_in, seconds
from agentr.importers.fields import BadRow, Fields, fields_of, first_key, first_value
from agentr.importers.logs import Format, LogFile, Span

_REQUESTS = ("request", "request_body", "proxy_server_request", "req", "body")
_RESPONSES = ("response", "response_body", "resp", "res")
_PROMPTS = ("messages", "input", "contents")
_SESSIONS = ("episode_id", "session_id", "conversation_id", "thread_id", "trace_id", "helicone-session-id")
_TIMES = ("starttime", "start_time", "request_created_at", "timestamp", "created_at", "time", "ts")


def _body(value: Any) -> Fields:
    """Return a request's or a response's body, which a proxy may keep beside the headers."""
    fields = object_in(value)
    return object_in(fields.get("body")) or fields


def _request(row: Fields) -> Fields | None:
    bodies = (_body(row[key]) for key in _REQUESTS if key in row)
    request = next((body for body in bodies if first_key(body, _PROMPTS)), None)
    if request is None and "messages" in row:  # as LiteLLM writes it
        tools = object_in(row.get("model_parameters")).get("tools")
        return {"messages": row["messages"], "system": row.get("system"), "tools": tools}
    return request


def _recognises(row: Fields, _: Path) -> bool:
    fields = fields_of(row, "a row")
    response = _body(first_value(fields, *_RESPONSES))
    is_body = first_key(response, ("choices", "output", "candidates", "stop_reason", "error")) or "call_type" in fields
    answered = is_body or "choices" in fields or (first_key(fields, _REQUESTS) and row.keys() & set(_RESPONSES))
    return bool(answered) and _request(fields) is not None


def _read(file: LogFile) -> Iterator[Span]:
    for value in file.rows:
        row = fields_of(value, "a row")
        request, answer = _request(row), first_value(row, *_RESPONSES)
        if request is None:
            raise BadRow("the row has no request with messages")
        fields = {
            name: value for name, value in row.items() if name not in (*_REQUESTS, *_RESPONSES, "messages", "tools")
        }
        for extra in (request.get("metadata"), row.get("metadata"), row.get("request_properties")):
            fields = fields_of(object_in(extra), "metadata") | fields
        response = _body(answer) or answer or ({"choices": row["choices"]} if "choices" in row else None)
        session, start = str(first_value(fields, *_SESSIONS) or ""), seconds(first_value(row, *_TIMES))
        yield Span(
            "", "model", "", session, start, request=request, response=response, tools=row.get("tools"), fields=fields
        )


FORMAT = Format("gateway", _recognises, _read)
