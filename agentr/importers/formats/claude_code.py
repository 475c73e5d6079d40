"""Claude Code's sessions. `parentUuid` links the lines into a tree, and the episode is the path to the last one.

A reply has a line for each block, and parallel calls branch off the path, so blocks and results are found by their ids.
The task is the session's id.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from agentr.importers.fields import Fields, word
from agentr.importers.logs import Format, LogFile, Logged, Part

_KEPT = ("uuid", "parentUuid", "logicalParentUuid", "sessionId", "message", "isSidechain")
_OPENING_LINES = {"file-history-snapshot": "messageId", "summary": "leafUuid"}


def _recognises(row: Fields, _: Path) -> bool:
    kind = row.get("type")
    return (
        isinstance(kind, str)
        and ("parentUuid" in row or "sessionId" in row or _OPENING_LINES.get(kind) in row)
        and "traceId" not in row
    )


def _read(file: LogFile) -> Iterator[Logged]:
    lines: dict[str, Fields] = {
        row["uuid"]: {key: row.get(key) for key in _KEPT} | {"type": word(row.get("type"))}
        for row in file.rows
        if "uuid" in row
    }
    sessions: dict[str, list[Fields]] = defaultdict(list)
    for line in lines.values():
        if line["type"] in ("user", "assistant") and line["message"].get("model") != "<synthetic>":
            sessions[line["sessionId"]].append(line)
    episodes = []
    while sessions:
        session, spoken = sessions.popitem()
        main = [line for line in spoken if not line["isSidechain"]] or spoken  # a sub-agent may have its own file
        paths = _paths(main[-1], lines)
        for resumed in {line["sessionId"] for path in paths for line in path}:
            spoken = sessions.pop(resumed, []) + spoken
        episodes.append(_episode(session, paths, spoken))
    yield from reversed(episodes)


def _paths(last: Fields, lines: dict[str, Fields]) -> list[list[Fields]]:
    """Follow the parents back from the last line. Each compaction of the context opens another path."""
    paths: list[list[Fields]] = [[]]
    order = list(lines)
    seen: set[str] = set()
    line: Fields | None = last
    while line and line["uuid"] not in seen:
        seen.add(line["uuid"])
        paths[-1].append(line)
        parent = line["parentUuid"]
        if not parent:
            paths.append([])
            parent = line["logicalParentUuid"]
        elif parent not in lines:  # a line that was never written, such as a hook's
            parent = order[max(0, order.index(line["uuid"]) - 1)]
        line = lines.get(parent)
    return [path[::-1] for path in reversed(paths)]


def _blocks(line: Fields) -> list[Fields]:
    content = line["message"]["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _reply_id(line: Fields) -> str:
    return str(line["message"].get("id") or line["uuid"])


def _episode(session: str, paths: list[list[Fields]], spoken: list[Fields]) -> Logged:
    replies: dict[str, list[Fields]] = defaultdict(list)
    results: dict[str, Fields] = {}
    for line in spoken:
        if line["type"] == "assistant":
            replies[_reply_id(line)] += _blocks(line)
        else:
            results |= {block["tool_use_id"]: block for block in _blocks(line) if block["type"] == "tool_result"}
    parts = []
    for path in paths:
        messages: list[Fields] = []
        for line in path:
            if line["type"] == "assistant" and (blocks := replies.pop(_reply_id(line), None)):
                messages.append({"role": "assistant", "content": blocks})
                answers = (results.get(block["id"]) for block in blocks if block["type"] == "tool_use")
                messages += ({"role": "user", "content": [answer]} for answer in answers if answer)
            elif line["type"] == "user":
                said = (block for block in _blocks(line) if block["type"] != "tool_result")
                messages += ({"role": "user", "content": [block]} for block in said)
        parts.append(Part(messages))
    episode = Logged(parts, task=session)
    episode.notes["left out: reply of a sub-agent, or one that was undone"] += len(replies)
    return episode


FORMAT = Format("claude-code", _recognises, _read)
