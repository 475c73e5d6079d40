"""Logged episodes as trajectories: find the files, recognise each one's format, and give each episode its outcome."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from agentr.errors import UsageError
from agentr.files import sanitize
from agentr.importers import shapes
from agentr.importers.conversations import label_of, prepared, whole_conversation
from agentr.importers.counts import ReadCounts
from agentr.importers.exchanges import object_in
from agentr.importers.fields import BadRow, SkippedRow, shown, shown_keys
from agentr.importers.formats import FORMATS, NAMES, SPREAD
from agentr.importers.formats.inspect_ai import archive_rows, is_archive
from agentr.importers.log_files import log_files, may_be_text
from agentr.importers.logs import Format, LogFile, Logged, Span
from agentr.importers.ordering import with_results_matched
from agentr.importers.rewards import Rewards
from agentr.importers.rows import SourceRow, read_rows
from agentr.importers.stretches import Stretch, stretches_of_parts, stretches_of_spans, whole_stretch
from agentr.importers.traces import Traces
from agentr.importers.trajectories import trajectory_of
from agentr.trajectory import Trajectory
from agentr.types import Task

_FIELDS, _FIELD_CHARACTERS = 32, 80
_NO_FIELDS = {"reward", "reason", "answer", "target", "submission", "task", "task_id", *shapes.REPLIES}
_PRIVATE = re.compile(r"key|token|secret|passw|auth|cookie|credential|url|endpoint|dsn", re.IGNORECASE)
NO_LOG = "skipped: file that is in no known format of logs"


@dataclass
class LogReader:
    """Reads one source. A task's `env` and `id` are empty where the log does not name them."""

    counts: ReadCounts = field(default_factory=ReadCounts)
    errors: re.Pattern[str] | None = None
    rewards: Rewards = field(default_factory=Rewards)
    format: str | None = None  # by default, each file's is recognised
    found: dict[str, None] = field(default_factory=dict)  # the formats that were read
    _place: str = ""  # of the row that is being read

    def episodes(self, source: str) -> Iterator[Trajectory]:
        files, unknown = list(log_files(source, self.counts.files)), ""
        with closing(Traces()) as traces:
            for name, path in files:
                rows = _rows(path, name, alone=len(files) == 1)
                first = next(rows, None)
                if first is None:
                    self.counts.files["skipped: file with no rows"] += 1
                elif format := self._format_of(first.value, path, alone=len(files) == 1):
                    self.found[format.name] = None
                    yield from self._read(format, LogFile(path, self._values(chain([first], rows))), traces)
                else:
                    self.counts.files[NO_LOG] += 1
                    unknown = unknown or _unknown(first)
            for self._place, episode in traces.episodes():
                with self._naming_the_place("trace"):
                    yield from self._kept(episode)
        if unknown and not self.found:
            raise UsageError(unknown)

    def _format_of(self, row: Any, path: Path, *, alone: bool) -> Format | None:
        """Recognise a file. `--format` decides for a single file, and picks out those of a folder."""
        if isinstance(row, list):
            row = {"messages": row}
        if not isinstance(row, dict):
            return None
        for format in FORMATS:
            if self.format in (None, format.name) and ((alone and self.format) or format.recognises(row, path)):
                return format
        return None

    def _values(self, rows: Iterator[SourceRow]) -> Iterator[Any]:
        for self._place, value in rows:
            yield value

    def _read(self, format: Format, file: LogFile, traces: Traces) -> Iterator[Trajectory]:
        with self._naming_the_place(format.name):
            for item in format.read(file):
                if isinstance(item, Span):
                    traces.add(item, self._place)
                else:
                    yield from self._kept(item)

    @contextmanager
    def _naming_the_place(self, format: str) -> Iterator[None]:
        """Turn a field that is missing, or of another type than the format has there, into a message."""
        try:
            yield
        except BadRow as problem:
            raise UsageError(f"{self._place}: {problem}.") from None
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
            problem_text = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise UsageError(
                f"{self._place}: not a whole {format} log ({problem_text}). Correct or remove it, or see --format."
            ) from error

    def _kept(self, episode: Logged) -> Iterator[Trajectory]:
        """Yield the episode, or count why not. What was changed in it is counted only if it is kept."""
        try:
            if episode.skipped:
                raise SkippedRow(episode.skipped)
            task = Task(label_of(episode.env), label_of(episode.task).strip())
            outcome = self.rewards.outcome(episode, task.id)
            trajectory = trajectory_of(task, _stretches(episode, outcome), outcome, self.errors)
        except SkippedRow as reason:
            self.counts.rows[str(reason)] += 1
        else:
            self.counts.changed.update(+episode.notes)
            yield _described(trajectory, episode)


def _described(trajectory: Trajectory, episode: Logged) -> Trajectory:
    """Add what the log says about an episode. None of it enters a message."""
    turns, reason = trajectory.turns, episode.scores.get("reason")
    if isinstance(reason, str):
        turns = (*turns[:-1], replace(turns[-1], reason=sanitize(reason)))
    return replace(trajectory, turns=turns, fields=_fields(episode))


def _fields(episode: Logged) -> dict[str, str]:
    """Keep the short values that describe an episode, by which a diagnosis may group it."""
    values = episode.scores | object_in(episode.scores.get("metadata")) | episode.metadata
    texts = {name: value for name, value in values.items() if isinstance(value, str | int) and name not in _NO_FIELDS}
    short = ((name, str(value)) for name, value in texts.items() if 0 < len(str(value)) <= _FIELD_CHARACTERS)
    return {sanitize(name): sanitize(text) for name, text in islice(short, _FIELDS) if not _PRIVATE.search(name)}


def _stretches(episode: Logged, outcome: float | None) -> list[Stretch]:
    notes: Counter[str] = episode.notes
    if episode.spans:
        return stretches_of_spans(episode.spans, notes)
    if episode.row is None:
        return stretches_of_parts(episode.parts, notes)
    if outcome == 0 and not any(episode.row.get(key) for key in (*shapes.LISTS, *shapes.REPLIES, "answers")):
        raise SkippedRow("failed episode without messages")
    whole = whole_conversation(prepared(episode.row, notes), notes)
    return [whole_stretch(replace(whole, messages=tuple(with_results_matched(whole.messages, notes))))]


def _rows(path: Path, name: str, *, alone: bool) -> Iterator[SourceRow]:
    rows = archive_rows(path, name) if is_archive(path) else read_rows(path, name, SPREAD)
    if alone or not may_be_text(path):
        return rows
    try:
        return chain([next(rows)], rows)
    except (UsageError, StopIteration):  # it is plain text
        return iter([SourceRow(name, "")])


def _unknown(row: SourceRow) -> str:
    held = f"has {shown_keys(row.value)}" if isinstance(row.value, dict) else f"is {shown(row.value)}"
    return (
        f"{row.place}: not a log in a known format; its first row {held}. The known ones are {', '.join(NAMES)}. "
        'A conversation looks like {"messages": [...], "reward": 1}. docs/data.md describes each.'
    )
