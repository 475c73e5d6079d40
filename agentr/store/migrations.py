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
# The defaults of older releases. A run from before one of these settings existed behaved as if it had this value.
EARLIER_DEFAULTS = {
    "eval.validate": False,
    "eval.temperature": 0.0,
    "train.earlier_rows": 0,
    "train.learning_rate": 2e-4,
    "train.batch_rows": 64,
    "warm_start.batch_rows": 4,
    "rl.after_mistake": 0.0,
    "sampling.max_tokens": 256,
    "sampling.reasoning_max_tokens": 256,
    "search.adaptive": False,
    "splice.judge": "actor",
}
ACTOR_DIGEST_PREFIX = "2-"  # raise it when an evaluation's `actor` is hashed in another way
_FORMAT_1_ANSWERS = ("ok.", "<tool_response>\nok.\n</tool_response>")  # to a reflection


def read_stored(path: Path) -> Fields:
    return current(read_json(path), path)


def write_stored(path: Path, fields: Fields, *, indent: bool = False) -> None:
    write_json(path, {"format": FORMAT, **fields}, indent=indent)


def current(stored: object, place: object) -> Fields:
    """Return a file or a row in today's shape. Its `format` still says how it was stored."""
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise UsageError(f"{place} was not written by Agent-R: it has no format version.")
    if stored["format"] > FORMAT:
        raise NewerFormat(f"{place} has format {stored['format']}, and this Agent-R reads up to {FORMAT}. Upgrade it.")
    if stored.get("tool_protocol") == "verbatim":
        return stored | {"tool_protocol": "text"}
    fields: Fields = stored
    with suppress(AttributeError, LookupError, TypeError, ValueError):  # its own reader will name the damage
        if fields["format"] == 1:
            fields = _from_format_1(fields)
        if "refused" in fields and "turns" not in fields:
            return _transcript_with_turns(fields)
        if "prefixes" in fields:
            return fields | {"prefixes": {env: _prefixes_as_rows(env, own) for env, own in fields["prefixes"].items()}}
    return fields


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


def _transcript_with_turns(row: Fields) -> Fields:
    """Cut a transcript that has only messages into turns. It has no seed and no actions, so it cannot be replayed."""
    messages, turns = row["messages"], list[Fields]()
    opening = len(messages)
    for index in reversed([index for index, message in enumerate(messages) if message["role"] == "assistant"]):
        answers = [message["role"] for message in messages[index + 1 : opening]]
        calls = len(messages[index].get("tool_calls", ()))
        if answers != ["tool"] * max(1, calls) and (calls or answers != ["user"]):  # so it is a part of the opening
            break
        turns.insert(0, {"action": None, "from_tool": answers == ["tool"] and not calls})
        opening = index
    for step in row["refused"]:
        turns[step - 1]["refused"] = True
    return row | {"seed": None, "opening": opening, "turns": turns}


def _prefixes_as_rows(env: str, prefixes: Fields) -> Fields:
    """Turn each list of turns in failures.json into a transcript. It has no opening, so only evaluation replays it."""
    rows = dict(prefixes)
    for task, turns in prefixes.items():
        if turns == []:
            rows[task] = None
        elif isinstance(turns, list):
            said = [(("assistant", turn["reply"]), ("user", turn["observation"])) for turn in turns]
            messages = [{"role": role, "content": text} for pair in said for role, text in pair]
            row = {"env": env, "task": task, "start": "plain", "given": 0, "outcome": 0.0, "ending": None, "seed": None}
            rows[task] = row | {"messages": messages, "opening": 0, "turns": list(map(_given_turn, turns))}
    return rows


def _given_turn(turn: Fields) -> Fields:
    calls = [{"function": call} for call in turn.get("calls", ())]
    fields = {"action": turn["action"], "recorded": turn.get("recorded", ""), "tool_calls": calls}
    if len(calls) > 1:  # only their joined results were kept
        fields["results"] = [turn["observation"], *[""] * (len(calls) - 1)]
    return fields | {"reasoning_content": turn.get("reasoning", "")}


def migrate_record(stored: Fields) -> None:
    """Update what config.json holds, in place. An older record gets the list of its `earlier_defaults`."""
    settings = stored["settings"]
    for section, values in settings.items():
        retire_settings(section, values)
    if "earlier_defaults" not in stored:
        stored["earlier_defaults"] = []
        for values in map(settings.get, ("engine", "judge", "teacher")):
            if isinstance(values, dict) and values.get("api_key_env") == "OPENAI_API_KEY":  # the default, not a choice
                del values["api_key_env"]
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
