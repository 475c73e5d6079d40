"""Reading what splicing stored: samples, preference pairs, verdicts and the report. Rows are streamed."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import TypeAdapter, ValidationError

from agentr.chat.tooling import check_schemas
from agentr.critique.samples import Preference, Sample
from agentr.errors import UsageError
from agentr.files import open_text
from agentr.store.run import Iteration, Run
from agentr.types import TOOLS, Message
from agentr.versions import current, read_stored

MAX_ROW_CHARACTERS = 64_000_000
_ROLES = ("system", "user", "assistant", "tool", TOOLS)
_SAMPLE = TypeAdapter(Sample)
_PREFERENCE = TypeAdapter(Preference)

log = logging.getLogger(__name__)
T = TypeVar("T")


def read_samples(path: Path) -> Iterator[Sample]:
    return _read(path, _sample)


def read_preferences(path: Path) -> Iterator[Preference]:
    return _read(path, _preference)


def read_splice_report(iteration: Iteration) -> dict[str, Any]:
    return read_stored(iteration.splice_report) if iteration.splice_report.exists() else {}


def warn_if_incomplete(iteration: Iteration) -> None:
    """Say so if an iteration's samples lack tasks, or are older than its trees."""
    report, run = read_splice_report(iteration), Run(iteration.folder.parent)
    search = run.metrics_of(iteration.number, "search")
    if search.get("failed_tasks"):
        log.warning("%s lacks the trees of %d failed tasks.", iteration.folder, search["failed_tasks"])
    if (unsearched := search.get("missing_tasks", 0) - search.get("failed_tasks", 0)) > 0:
        log.warning(
            "%s may lack up to %d trees: its search did not finish. Run build-trees again.",
            iteration.folder,
            unsearched,
        )
    if report.get("failed_tasks"):
        log.warning("%s lacks %d trees that failed to splice.", iteration.samples, report["failed_tasks"])
    if iteration.tree_paths() and report.get("trees_digest") not in (None, iteration.trees_digest()):
        log.warning("%s is older than its trees. Run agentr splice %s again.", iteration.samples, run.folder)


def read_verdict_texts(iteration: Iteration, tree_file: Path) -> dict[int, tuple[str, str]]:
    """The label and the reason for each judged node of a tree, by node id."""
    path = iteration.verdicts / tree_file.name
    try:
        verdicts = read_stored(path)["verdicts"] if path.exists() else {}
        return {int(node): (str(found["label"]), str(found["reason"])) for node, found in verdicts.items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Delete it and splice again.") from error


def _read(path: Path, convert: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    with open_text(path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            place = f"{path}, line {number}"
            if len(line) > MAX_ROW_CHARACTERS:
                raise UsageError(f"{place}: a row may have up to {MAX_ROW_CHARACTERS:,} characters.")
            if not (line := line.lstrip("\ufeff").strip()):  # files joined by cat keep their byte-order marks
                continue
            try:
                row = convert(_in_range(current(orjson.loads(line), place)))
            except (KeyError, ValueError) as error:
                raise UsageError(f"{place}: {_problem(error)}. Mend the line, or run agentr splice again.") from None
            yield row


def _problem(error: Exception) -> str:
    if isinstance(error, orjson.JSONDecodeError):
        return f"not valid JSON ({error.msg})"
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"bad {first['loc'][0]} ({first['msg']})"
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def _in_range(row: dict[str, Any]) -> dict[str, Any]:
    for name, value in row.items():
        if isinstance(value, int | float) and abs(value) >= 2**63:
            raise ValueError(f"{name} does not fit in 64 bits")
    return row


def _messages(row: dict[str, Any], name: str, *, flagged: bool = False) -> tuple[Message, ...]:
    values = row[name]
    if not (isinstance(values, list) and values and all(isinstance(value, dict) for value in values)):
        raise ValueError(f"{name} must be a list of messages")
    messages = []
    for number, value in enumerate(values, 1):
        role, content, loss = str(value["role"]).strip().lower(), value["content"], flagged and value["loss"]
        if role not in _ROLES or not isinstance(content, str):
            raise ValueError(f"message {number} of {name} needs text, and one of the roles {', '.join(_ROLES)}")
        if not isinstance(loss, bool) or (loss and role != "assistant"):
            raise ValueError(f"the loss of message {number} must be true or false, and true only for the assistant")
        if role == TOOLS:
            if number > 1:
                raise ValueError(f"only the first message of {name} may list tools")
            check_schemas(content)
        messages.append(Message(role, content, loss))
    return tuple(messages)


def _sample(row: dict[str, Any]) -> Sample:
    messages = _messages(row, "messages", flagged=True)
    if messages[-1].role != "assistant":
        raise ValueError("the last message must be the assistant's")
    return _SAMPLE.validate_python(row | {"messages": messages})


def _preference(row: dict[str, Any]) -> Preference:
    replies = {}
    for side in ("chosen", "rejected"):
        reply, *more = _messages(row, side)
        if more or reply.role != "assistant":
            raise ValueError(f"{side} must be one assistant message")
        replies[side] = reply.content
    return _PREFERENCE.validate_python(row | replies | {"prompt": _messages(row, "prompt")})
