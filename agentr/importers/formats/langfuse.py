"""Langfuse's traces, observations and scores: nested as the interface and the API give them, or one on each row."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentr.importers.exchanges import object_in, seconds
from agentr.importers.fields import Fields, word
from agentr.importers.logs import Format, Kind, LogFile, Span

KINDS: dict[str, Kind] = {"generation": "model", "tool": "tool", "evaluator": "grader", "guardrail": "grader"}


def _plain(row: Fields) -> Fields:
    """Spell the keys alike: the API writes `traceId`, and a batch export writes `trace_id`."""
    return {key.replace("_", "").lower(): value for key, value in row.items()}


def _recognises(row: Fields, path: Path) -> bool:
    if isinstance(row.get("data"), list) and row["data"] and isinstance(row["data"][0], dict):
        return _recognises(row["data"][0], path)
    keys = _plain(row).keys()
    if "observations" in keys and keys & {"trace", "timestamp"}:
        return True
    kinds = ({"traceid", "type", "starttime"}, {"traceid", "datatype", "value"}, {"projectid", "timestamp", "tags"})
    return any(keys >= own for own in kinds)


def _read(file: LogFile) -> Iterator[Span]:
    for row in file.rows:
        for item in row.get("data", [row]):
            yield from _spans(_plain(item))


def _spans(row: Fields) -> Iterator[Span]:
    if "starttime" in row:
        yield _observation(row, row["traceid"])
    elif "datatype" in row:
        if row.get("traceid"):
            yield Span(row["traceid"], fields=_scores([row]))
    else:
        trace = row.get("trace") or row
        yield Span(
            trace["id"], fields=object_in(trace.get("metadata")) | _scores(trace.get("scores") or row.get("scores"))
        )
        observations = row.get("observations") or trace.get("observations") or []
        yield from (_observation(_plain(each), trace["id"]) for each in observations if isinstance(each, dict))


def _scores(scores: Any) -> Fields:
    """Take the scores of the whole trace, and the newest of each name."""
    whole = [_plain(score) for score in scores or [] if isinstance(score, dict)]
    whole.sort(key=lambda score: (not score.get("observationid"), str(score.get("timestamp"))))
    return {
        score["name"]: score.get("stringvalue") if score.get("datatype") == "CATEGORICAL" else score.get("value")
        for score in whole
    }


def _observation(row: Fields, trace: str) -> Span:
    metadata = object_in(row.get("metadata"))
    attributes = object_in(metadata.get("attributes"))
    kind = KINDS.get(word(row["type"]), "other")
    span = Span(
        trace,
        kind,
        row["id"],
        row.get("parentobservationid") or "",
        seconds(row["starttime"]),
        attributes.get("gen_ai.tool.name") or row.get("name") or "",
        failed=word(row.get("level")) == "error",
        call_id=attributes.get("gen_ai.tool.call.id") or "",
        fields=metadata,
    )
    if kind != "model":
        return span
    tools = object_in(attributes.get("model_request_parameters")).get("function_tools")
    tools = tools or attributes.get("gen_ai.tool.definitions") or metadata.get("tools")
    return span._replace(request=row.get("input"), response=None if span.failed else row.get("output"), tools=tools)


FORMAT = Format("langfuse", _recognises, _read)
