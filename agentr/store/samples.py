"""Reading what splicing stored: samples, preference pairs, verdicts and the report. Rows are streamed."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, get_args

import orjson
from pydantic import Field, NonNegativeInt, TypeAdapter

from agentr.chat.messages import Conversation, PreferencePair
from agentr.config import Train
from agentr.errors import UsageError
from agentr.files import open_text
from agentr.revise.samples import Kind, Preference, Sample
from agentr.seeds import digest
from agentr.store.damage import Damaged, first_problem, reading
from agentr.store.digests import data_digest, lines_of
from agentr.store.messages import Stored, StoredMessage, Tools, conversation_of
from agentr.store.migrations import current
from agentr.store.results import read_partial_splice_result
from agentr.store.run import Iteration
from agentr.store.verdicts import read_verdicts

MAX_ROW_CHARACTERS = 64_000_000
_SPLICE_AGAIN = "run agentr splice again"
_SAMPLE = TypeAdapter(Sample)
_PREFERENCE = TypeAdapter(Preference)

log = logging.getLogger(__name__)
T = TypeVar("T")


class _FlaggedMessage(StoredMessage):
    loss: bool  # required: a guess could train a mistake


class _Row(Stored):
    tools: Tools = Field(default_factory=list)
    steps: list[NonNegativeInt] = Field(default_factory=list)

    def conversation(self, messages: Sequence[StoredMessage]) -> Conversation:
        """Steps that no longer fit, since someone edited the messages, are passed over."""
        fit = len(self.steps) == sum(message.role == "assistant" for message in messages)
        return replace(conversation_of(messages, self.tools), steps=tuple(self.steps) if fit else ())


class _Conversation(_Row):
    messages: list[_FlaggedMessage] = Field(min_length=1)


class _Pair(_Row):
    prompt: list[StoredMessage] = Field(min_length=1)
    chosen: list[StoredMessage]
    rejected: list[StoredMessage]


def read_samples(path: Path, kind: Kind | None = None) -> Iterator[Sample]:
    """Yield every row, or only those of one `kind`, which is quicker."""
    rows = read_rows(path, lambda row: _sample(row) if kind in (None, row.get("kind")) else None, _SPLICE_AGAIN)
    return filter(None, rows)


def read_preferences(path: Path) -> Iterator[Preference]:
    return read_rows(path, _preference, _SPLICE_AGAIN)


def read_splice_report(iteration: Iteration) -> dict[str, Any]:
    return read_partial_splice_result(iteration) if iteration.splice_report.exists() else {}


def warn_if_incomplete(iteration: Iteration) -> None:
    """Say so if an iteration's samples lack tasks, or are older than its trees."""
    report, run = read_splice_report(iteration), iteration.run
    search = run.metrics_of(iteration.number, "search")
    if search and search.failed_tasks:
        log.warning("%s lacks the trees of %d failed tasks.", iteration.folder, search.failed_tasks)
    if search and search.missing_tasks > search.failed_tasks:
        log.warning(
            "%s may lack up to %d trees: its search did not finish. Run build-trees again.",
            iteration.folder,
            search.missing_tasks - search.failed_tasks,
        )
    if report.get("failed_tasks"):
        log.warning("%s lacks %d trees that failed to splice.", iteration.samples, report["failed_tasks"])
    if iteration.tree_paths() and "trees_digest" in report and not iteration.has_trees(report["trees_digest"]):
        log.warning("%s is older than its trees. Run agentr splice %s again.", iteration.samples, run.folder)
    for path in damaged_verdicts(iteration):
        log.warning("%s is damaged. The rows do not need it, and a new splice judges its tree again.", path)


def lost_rows(iteration: Iteration) -> tuple[Path, str] | None:
    """Find a file with fewer rows than were spliced, and describe it. One that is cut at a line's end still parses."""
    report = read_splice_report(iteration)
    for path, kinds in ((iteration.samples, get_args(Kind)), (iteration.preferences, ("preference",))):
        written = sum(report.get(kind, 0) for kind in kinds)
        if not (written and path.exists()):
            continue
        rows, _ = lines_of(path)
        if rows < written:
            return path, f"{path} is damaged: it holds {rows:,} rows, though {written:,} were spliced."
    return None


def require_all_rows(iteration: Iteration) -> None:
    if lost := lost_rows(iteration):
        where = " --out NEW_RUN" if iteration.adapter.exists() else ""
        raise UsageError(
            f"{lost[1]} Make them again with agentr splice {iteration.run.folder} --iteration {iteration.number}"
            f"{where}. If you removed those rows yourself, delete {iteration.splice_report}."
        )


def rows_digest(iteration: Iteration, train: Train) -> str:
    """Hash all that training on an iteration reads."""
    own = iteration.preferences if train.objective == "dpo" else iteration.samples
    return digest(lines_of(own)[1], train.general_data and data_digest(train.general_data))


def damaged_verdicts(iteration: Iteration) -> Iterator[Path]:
    for path in sorted(iteration.verdicts.glob("[!.]*.json")):
        try:
            read_verdicts(path)
        except Damaged:
            yield path


def read_verdict_texts(iteration: Iteration, tree_file: Path) -> dict[int, tuple[str, str]]:
    """Return the label and the reason for each judged node of a tree, by node id."""
    path = iteration.verdicts / tree_file.name
    if not path.exists():
        return {}
    _, verdicts = read_verdicts(path)
    return {node: (verdict.label, verdict.reason) for node, verdict in verdicts.items()}


def read_rows(path: Path, convert: Callable[[dict[str, Any]], T], remedy: str) -> Iterator[T]:
    """Yield each row of one of our JSON Lines files, migrated and converted."""
    with reading(path, f"Restore it, or {remedy}."), open_text(path) as stream:
        for number, written in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            place = f"{path}, line {number}"
            if len(written) > MAX_ROW_CHARACTERS:
                raise Damaged(f"{place}: a row may have up to {MAX_ROW_CHARACTERS:,} characters.")
            line = written.lstrip("\ufeff").strip()  # files joined by cat keep their byte-order marks
            if not line:
                continue
            try:
                row = convert(_in_range(current(orjson.loads(line), place)))
            except ValueError as error:
                raise Damaged(f"{place}: {_problem(error)}. Correct the line, or {remedy}.") from None
            yield row


def _problem(error: ValueError) -> str:
    if isinstance(error, orjson.JSONDecodeError):
        return f"not valid JSON ({error.msg})"
    return first_problem(error)


def _in_range(row: dict[str, Any]) -> dict[str, Any]:
    for name, value in row.items():
        if isinstance(value, int | float) and abs(value) >= 2**63:
            raise ValueError(f"{name} does not fit in 64 bits")
    return row


def _sample(row: dict[str, Any]) -> Sample:
    stored = _Conversation.model_validate(row)
    if stored.messages[-1].role != "assistant":
        raise ValueError("the last message must be the assistant's")
    return _SAMPLE.validate_python(row | {"conversation": stored.conversation(stored.messages)})


def _preference(row: dict[str, Any]) -> Preference:
    stored = _Pair.model_validate(row)
    for side, messages in (("chosen", stored.chosen), ("rejected", stored.rejected)):
        if [message.role for message in messages] != ["assistant"]:
            raise ValueError(f"{side} must be one assistant message")
    prompt = stored.conversation(stored.prompt)
    pair = PreferencePair(prompt, stored.chosen[0].message(), stored.rejected[0].message())
    return _PREFERENCE.validate_python(row | {"pair": pair})
