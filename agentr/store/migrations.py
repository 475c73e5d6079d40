"""Every migration of stored data. Files are converted as they are read, and none is rewritten for that.

In format 1, a first message of the role `tools` becomes the conversation's `tools`, and a reply that was answered with
`ok.` becomes a reflection. Tools in the system message and calls in a reply stay plain text.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentr.errors import NewerFormat, UsageError
from agentr.files import read_json, write_json
from agentr.seeds import digest
from agentr.types import FORMAT

Fields = dict[str, Any]

# Settings refuse unknown keys, so each one that is removed needs a line here: its new name in its section, or None.
RETIRED_SETTINGS: dict[str, str | None] = {}
# A run that was stored before one of these settings existed behaved as if it had this value.
EARLIER_DEFAULTS = {
    "eval.validate": False,
    "train.earlier_rows": 0,
    "rl.after_mistake": 0.0,
    "sampling.reasoning_max_tokens": 256,
}
ACTOR_DIGEST_PREFIX = "2-"  # raise it when an evaluation's `actor` is hashed in another way
_FORMAT_1_ANSWERS = ("ok.", "<tool_response>\nok.\n</tool_response>")  # to a reflection


def read_stored(path: Path) -> Fields:
    return current(read_json(path), path)


def write_stored(path: Path, fields: Fields, *, indent: bool = False) -> None:
    write_json(path, {"format": FORMAT, **fields}, indent=indent)


def current(stored: Any, place: object) -> Fields:
    """Return a file or a row in today's shape. Its `format` still says how it was stored."""
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise UsageError(f"{place} was not written by Agent-R: it has no format version.")
    if stored["format"] > FORMAT:
        raise NewerFormat(f"{place} has format {stored['format']}, and this Agent-R reads up to {FORMAT}. Upgrade it.")
    if stored.get("tool_protocol") == "verbatim":
        return stored | {"tool_protocol": "text"}
    if stored["format"] == 1:
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # its own reader will name the damage
            return _from_format_1(stored)
    return stored


def _from_format_1(stored: Fields) -> Fields:
    stored = dict(stored)
    for key in stored.keys() & {"opening", "messages", "prompt"}:
        messages = stored[key]
        if messages[0]["role"] == "tools":
            stored["tools"], messages = json.loads(messages[0]["content"]), messages[1:]
        stored[key] = [*map(_marked, messages, messages[1:]), messages[-1]]
    if "opening" in stored and stored.get("reflection_form", {}).get("from_tool"):
        stored["tool_protocol"] = "native" if "tools" in stored else "text"
    return stored


def _marked(message: Fields, answer: Fields) -> Fields:
    if message["role"] == "assistant" and answer["content"] in _FORMAT_1_ANSWERS:
        return message | {"reflection": True}
    return message


def migrate_record(stored: Fields) -> None:
    """Update what config.json holds, in place. An older record gets the list of its `earlier_defaults`."""
    settings = stored["settings"]
    for section, values in settings.items():
        retire_settings(section, values)
    if "earlier_defaults" not in stored:
        stored["earlier_defaults"] = []
        for name, earlier in EARLIER_DEFAULTS.items():
            section, key = name.split(".")
            values = settings.setdefault(section, {})
            if isinstance(values, dict) and values.setdefault(key, earlier) == earlier:
                stored["earlier_defaults"].append(name)


def retire_settings(section: str, values: Any) -> None:
    """Drop or rename the retired keys of one stored section, in place."""
    for name, successor in RETIRED_SETTINGS.items():
        its_section, key = name.split(".")
        if its_section == section and isinstance(values, dict) and key in values:
            value = values.pop(key)
            if successor:
                values[successor] = value


def trees_digest_by_size(trees: Iterable[Path]) -> str:
    """Hash trees as the splice.json of format 1 did."""
    return digest([(path.name, path.stat().st_size) for path in trees])


def tokens_in_metrics(lines: Iterable[Fields]) -> int:
    """Count the tokens of a run from before tokens.json, which has only its stages' own counts."""
    counts = (line.get(key) for line in lines for key in ("prompt_tokens", "completion_tokens"))
    return sum(count for count in counts if isinstance(count, int))
