"""LangSmith's runs: one on each row, or nested under `child_runs`. Feedback and metadata hold the scores."""

from collections.abc import Iterator
from pathlib import Path

from agentr.importers.exchanges import object_in, seconds
from agentr.importers.fields import Fields, word
from agentr.importers.logs import Format, Kind, LogFile, Span

_KINDS: dict[str, Kind] = {"llm": "model", "tool": "tool"}


def _recognises(row: Fields, path: Path) -> bool:
    match row:
        case {"runs": [dict(first), *_]}:
            return _recognises(first, path)
    return "run_type" in row and "inputs" in row


def _read(file: LogFile) -> Iterator[Span]:
    for row in file.rows:
        for run in row.get("runs", [row]):
            yield from _spans(run, str(run.get("trace_id") or run.get("parent_run_id") or run["id"]))


def _spans(run: Fields, trace: str) -> Iterator[Span]:
    extra, outputs = object_in(run.get("extra")), object_in(run.get("outputs"))
    feedback = {name: stats.get("avg") for name, stats in object_in(run.get("feedback_stats")).items()}
    example = {"item_id": run.get("reference_example_id")}  # the task, in an experiment on a dataset
    span = Span(
        trace,
        _KINDS.get(word(run["run_type"]), "other"),
        str(run["id"]),
        str(run.get("parent_run_id") or ""),
        seconds(run.get("start_time")),
        run.get("name") or "",
        failed=bool(run.get("error"))
        or (isinstance(outputs.get("output"), dict) and outputs["output"].get("status") == "error"),
        call_id=extra.get("tool_call_id") or "",
        fields=example | object_in(extra.get("metadata")) | feedback,
    )
    if span.kind == "model":
        tools = object_in(extra.get("invocation_params")).get("tools")
        span = span._replace(request=run["inputs"], response=None if span.failed else outputs, tools=tools)
    yield span
    for child in run.get("child_runs") or []:
        yield from _spans(child, trace)


FORMAT = Format("langsmith", _recognises, _read)
