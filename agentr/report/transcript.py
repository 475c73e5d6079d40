"""Find one stored row, and print it with its mask in the margin."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentr.errors import UsageError
from agentr.report.printing import Line, heading, margin_lines, speeches
from agentr.report.references import open_run
from agentr.revise.samples import Sample
from agentr.store.origin import origin_of
from agentr.store.record import read_record
from agentr.store.run import Iteration
from agentr.store.samples import read_samples


def same_task(stored: str, typed: str) -> bool:
    first, second = (unicodedata.normalize("NFC", each).lower().replace("_", " ").split() for each in (stored, typed))
    return first == second


def find_row(folder: Path, id: str | None, task: str | None, number: int | None) -> tuple[Sample, int]:
    """Find the first revision that matches, in the newest iteration that has one, and count the matches there.

    An id, or its start, may name a row of any kind. Imported logs often have no revision, and then give a good row.
    """
    run = open_run(folder)
    iterations = [each for each in run.iterations() if number in (None, each.number) and each.samples.exists()]
    iterations = [each for each in iterations if each.number or id]  # the warm start's rows hold no revision
    where = run.folder if number is None else run.iteration(number).folder
    if not iterations:
        raise UsageError(f"{where} holds no samples. Name a run on which agentr splice has run.")
    iterations.reverse()
    if id is not None:
        id = id.strip().lower()
        first, matches = _first_and_count(row for row in _rows(iterations, task) if row.id.startswith(id))
        if matches > 1:
            raise UsageError(f"{matches:,} rows have an id that starts with {id!r}. Give more of it.")
        if first is None:
            raise _not_found(f"{where} holds no row {id!r}", task, iterations)
        return first, matches
    for iteration in iterations:
        first, matches = _first_and_count(row for row in _rows([iteration], task) if row.kind == "revision")
        if first:
            return first, matches
    if origin_of(run, read_record(run)) != "logs":
        raise _not_found(f"{where} holds no revision", task, iterations)
    first, matches = _first_and_count(_rows(iterations[:1], task))
    if first is None:
        raise UsageError(f"{where} holds no row of the task {task!r}. Leave out --task to see the first row.")
    return first, matches


def _rows(iterations: Sequence[Iteration], task: str | None) -> Iterator[Sample]:
    for iteration in iterations:
        yield from (row for row in read_samples(iteration.samples) if task is None or same_task(row.task, task))


def _first_and_count(rows: Iterator[Sample]) -> tuple[Sample | None, int]:
    first = next(rows, None)
    return first, (first is not None) + sum(1 for _ in rows)


def _not_found(message: str, task: str | None, iterations: Sequence[Iteration]) -> UsageError:
    if task is not None:
        message += f" of the task {task!r}"
    for row in _rows(iterations, None):
        if row.kind == "revision":
            return UsageError(f"{message}. One task with revisions is {row.task!r}.")
    return UsageError(f"{message}. Its splice.json says why.")


def sample_lines(row: Sample) -> Iterator[Line]:
    yield heading(f"{row.kind} {row.id}: {row.env}, {row.task}, iteration {row.iteration}")
    if row.kind == "revision":
        how = "found" if row.cut_found else "a fallback"
        outcomes = f"Outcomes: bad path {row.bad_reward}, good path {row.good_reward}."
        yield heading(f"Judge: {row.judge}; its cut was {how}. Replay: {row.replay}. {outcomes}")
    yield heading("Lines marked TRAINED carry loss. The rest is context.")
    yield heading()
    parts = _parts(row)
    for speech in speeches(row.conversation):
        if speech.step and speech.step in parts:
            yield heading(f"-- {parts[speech.step]} --")
        yield from margin_lines(speech)


def _parts(row: Sample) -> dict[int, str]:
    """Name the parts of a revision, by the step at which each begins."""
    if row.fork is None or row.cut is None:
        return {}
    starts = {1: "shared steps", row.fork + 1: "bad branch", row.cut: "the step that is blamed"}
    recovery = f"the {row.guide} plays on" if row.guide else "good branch"
    return starts | {row.cut + 1: "cut, then the reflection", row.cut + 2: recovery}
