"""verifiers' results.jsonl, whose task is `example_id`, and its traces.jsonl, which holds graphs of messages."""

from collections.abc import Iterator
from pathlib import Path

from agentr.importers.exchanges import object_in
from agentr.importers.fields import Fields, fields_of, first_value
from agentr.importers.formats.conversations import logged_row
from agentr.importers.logs import Format, LogFile, Logged, Span


def _recognises(row: Fields, _: Path) -> bool:
    if "prompt" in row and "completion" in row:
        return "example_id" in row or row.get("task") == "default" or row.keys() >= {"id", "task", "answer", "reward"}
    return row.keys() >= {"task", "traces"} or row.keys() >= {"task", "nodes", "rewards"}


def _read(file: LogFile) -> Iterator[Logged]:
    for row in file.rows:
        if "completion" in row:
            yield _rollout(fields_of(row, "a row"))
        else:
            yield from (_trace(trace, object_in(row.get("env")).get("id")) for trace in row.get("traces", [row]))


def _rollout(row: Fields) -> Logged:
    """Read a line of results.jsonl. Its `task` names the environment, if anything."""
    row.setdefault("oai_tools", object_in(row.get("info")).get("oai_tools"))
    episode = logged_row(row)
    episode.task = first_value(row, "example_id", "id")
    episode.env = "" if row.get("task") == "default" else row.get("task")
    episode.scores = row | object_in(row.get("metrics"))
    return episode


def _trace(trace: Fields, env: str | None) -> Logged:
    nodes, spans = trace["nodes"], []
    for number, node in enumerate(nodes):
        if node.get("sampled"):
            path = [node]
            while (parent := path[-1].get("parent")) is not None and len(path) <= len(nodes):
                path.append(nodes[parent])
            prompt = [each["message"] for each in reversed(path[1:])]
            tools = path[-1].get("tools") or trace.get("tools")
            spans.append(Span("", "model", start=number, request=prompt, response=node["message"], tools=tools))
    rewards = {name: each for name, each in (trace.get("rewards") or {}).items() if each}
    total = sum(each["score"] * each.get("weight", 1) for each in rewards.values()) if rewards else None
    scores = (trace.get("metrics") or {}) | {name: each["score"] for name, each in rewards.items()}
    task = first_value(object_in(trace["task"].get("data")) | trace["task"], "key", "name", "idx", "hash")
    trainable = object_in(trace.get("agent")).get("trainable", True)
    skipped = "" if trainable else "trace of an agent that is marked as not trainable"
    return Logged(spans=spans, task=task, env=env, reward=total, scores=scores, skipped=skipped)


FORMAT = Format("verifiers", _recognises, _read)
