"""mini-swe-agent's .traj.json: an object with `messages`, or a bare list of them. A return code marks a failure."""

import re
from collections.abc import Iterator
from pathlib import Path

from agentr.chat.failures import is_error
from agentr.importers.fields import Fields, number_of, word
from agentr.importers.logs import Format, LogFile, Logged, Part
from agentr.importers.messages import plain_text
from agentr.importers.rewards import reported

_REFUSAL = re.compile(r"Please always provide EXACTLY ONE action|The last command <command>")


def _recognises(row: Fields, path: Path) -> bool:
    if "role" in row:
        return ".traj" in path.name.lower()
    info = row.get("info")
    return str(row.get("trajectory_format")).startswith("mini-swe") or (
        isinstance(info, dict) and "mini_version" in info
    )


def _read(file: LogFile) -> Iterator[Logged]:
    for first in file.rows:
        row: Fields = {"messages": [first, *file.rows]} if "role" in first else first
        task = row.get("instance_id") or re.sub(r"(?i)(\.traj)?\.json.*", "", file.path.name)
        messages: list[Fields] = []
        for item in row["messages"]:
            if item.get("object") == "response":
                messages += item["output"]
            elif word(item.get("role")) != "exit":  # that one holds the patch, and the model never saw it
                after_reply = bool(messages) and word(messages[-1].get("role")) == "assistant"
                messages.append(item | {"is_error": _failed(item, after_reply=after_reply)})
        yield Logged([Part(messages)], task=task, reward=reported(file.path, task), scores=row.get("info") or {})


def _failed(item: Fields, *, after_reply: bool) -> bool:
    """Read a result's return code. A complaint of a bad reply counts only after one: since version 2 none is kept."""
    extra = item.get("extra") or {}
    if "returncode" in extra:
        return number_of(extra["returncode"] or 0) != 0
    text = plain_text(item.get("content"))
    return after_reply and bool(extra.get("interrupt_type") == "FormatError" or _REFUSAL.match(text) or is_error(text))


FORMAT = Format("mini-swe-agent", _recognises, _read)
