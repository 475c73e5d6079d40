"""SWE-agent's .traj. The messages are in `history`. It has no flag for a failed step, only fixed opening words."""

import re
from collections.abc import Iterator
from pathlib import Path

from agentr.chat.failures import is_error
from agentr.importers.exchanges import object_in
from agentr.importers.fields import Fields, word
from agentr.importers.logs import Format, LogFile, Logged, Part
from agentr.importers.messages import plain_text
from agentr.importers.rewards import reported

_LABEL = re.compile(r"\s*OBSERVATION:\s*")
_REFUSAL = re.compile(
    r"Your (?:proposed edit has introduced|edit was not applied|bash command contained syntax errors"
    r"|output (?:was not formatted correctly|could not be parsed)|action could not be parsed)"
    r"|(?:Interactive operation|Operation) '.*' is not supported|The command .* was cancelled"
    r"|No replacement was performed|No file open|Invalid `\w+`|Parameter `\w+` is required|File already exists at"
    r"|The path .* (?:does not exist|is not an absolute path)|(?:File|Directory) \S+ not found"
    r"|(?:/bin/)?bash: .*: command not found"
)


def _recognises(row: Fields, _: Path) -> bool:
    match row:
        case {"history": [{"role": _}, *_] | []}:
            return "trajectory" in row or "environment" in row
    return False


def _read(file: LogFile) -> Iterator[Logged]:
    for row in file.rows:
        problem = object_in(object_in(row.get("replay_config")).get("problem_statement"))
        task = row.get("instance_id") or problem.get("id") or re.sub(r"(?i)\.traj.*", "", file.path.name)
        history = row["history"]
        own = [_respelled(item) for item in history if item.get("agent") == history[0].get("agent")]
        episode = Logged([Part(own)], task=task, reward=reported(file.path, task), scores=row.get("info") or {})
        episode.notes["left out: message of another agent"] += len(history) - len(own)
        yield episode


def _respelled(item: Fields) -> Fields:
    message = {key: item.get(key) for key in ("role", "content", "tool_calls", "reasoning_content")}
    text = plain_text(item.get("content"))
    if word(item["role"]) == "assistant":  # the program writes the last reply itself when it gives up
        return message | {"weight": not (item.get("is_demo") or text.startswith("Exit due to"))}
    if label := _LABEL.match(text):
        text = text[label.end() :]
    ids = item.get("tool_call_ids") or [None]
    return message | {"tool_call_id": ids[0], "is_error": bool(_REFUSAL.match(text.lstrip())) or is_error(text)}


FORMAT = Format("swe-agent", _recognises, _read)
