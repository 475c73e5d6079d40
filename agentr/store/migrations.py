"""The version that every stored file and row carries, and the migration from older ones.

Runs of format 1 are converted as they are read, and no stored file is rewritten for that:

- A first message of the role `tools` becomes the conversation's `tools`, and the run resumes with native calls.
- Tools in the system message and calls in a reply stay plain text. The run resumes with `sampling.tools = "verbatim"`,
  which stores replies as they were sampled.
- A reply that was answered with `ok.` becomes a reflection.
- Settings that did not exist yet, such as `eval.validate`, are turned off, so that the run goes on as it began.

They export the rows that release 0.1.0 exported, so their calls stay the text that was sampled.
"""

import json
from pathlib import Path
from typing import Any

from agentr.errors import NewerFormat, UsageError
from agentr.files import read_json, write_json
from agentr.types import FORMAT

_FORMAT_1_ANSWERS = ("ok.", "<tool_response>\nok.\n</tool_response>")  # to a reflection


def current(stored: Any, place: object) -> dict[str, Any]:
    """A stored record in today's shape; its `format` still says how it was stored. `place` names it in errors."""
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise UsageError(f"{place} was not written by Agent-R: it has no format version.")
    if stored["format"] > FORMAT:
        raise NewerFormat(f"{place} has format {stored['format']}, and this Agent-R reads up to {FORMAT}. Upgrade it.")
    if stored.get("tool_protocol") == "verbatim":
        stored = stored | {"tool_protocol": "text"}
    if stored["format"] == 1:
        try:
            return _from_format_1(stored)
        except (AttributeError, KeyError, IndexError, TypeError, ValueError):
            return stored  # it is damaged, and its own reader will say how
    return stored


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 listed tools in a first message of the role `tools`, and did not mark reflections."""
    stored = dict(stored)
    for key in stored.keys() & {"opening", "messages", "prompt"}:
        messages = stored[key]
        if messages[0]["role"] == "tools":
            stored["tools"], messages = json.loads(messages[0]["content"]), messages[1:]
        stored[key] = [*map(_marked, messages, messages[1:]), messages[-1]]
    if "opening" in stored and stored.get("reflection_form", {}).get("from_tool"):
        stored["tool_protocol"] = "native" if "tools" in stored else "text"
    return stored


def _marked(message: dict[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
    reflects = message["role"] == "assistant" and answer["content"] in _FORMAT_1_ANSWERS
    return message | {"reflection": True} if reflects else message


def read_stored(path: Path) -> dict[str, Any]:
    return current(read_json(path), path)


def write_stored(path: Path, fields: dict[str, Any], *, indent: bool = False) -> None:
    write_json(path, {"format": FORMAT, **fields}, indent=indent)
