"""One stored row as lines for a terminal, with its mask in the margin."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from agentr.chat.replies import with_reasoning
from agentr.chat.text_protocol import spelled_out
from agentr.errors import UsageError
from agentr.report.references import open_run
from agentr.revise.samples import Sample
from agentr.store.origin import origin_of
from agentr.store.record import read_record
from agentr.store.samples import read_samples

_INVISIBLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}  # controls, direction marks and line breaks
_MARGIN = 21


class Line(NamedTuple):
    style: Literal["heading", "trained", "context"]
    text: str


def escaped(text: str) -> str:
    """Text that cannot move the cursor, recolour the terminal or reorder its line."""
    if text.isprintable():
        return text
    return "".join(ascii(each)[1:-1] if unicodedata.category(each) in _INVISIBLE else each for each in text)


def same_task(stored: str, typed: str) -> bool:
    first, second = (unicodedata.normalize("NFC", each).lower().replace("_", " ").split() for each in (stored, typed))
    return first == second


def find_row(folder: Path, id: str | None, task: str | None, number: int | None) -> tuple[Sample, int]:
    """The first revision that matches, in the newest iteration that has one, and how many match there.

    An id, or its start, may name a row of any kind. Imported logs often have no revision, and then give a good row.
    """
    run, id = open_run(folder), None if id is None else id.strip().lower()
    iterations = [each for each in run.iterations() if number in (None, each.number) and each.samples.exists()]
    iterations = [each for each in iterations if each.number or id]  # the warm start's rows hold no revision
    where = run.folder if number is None else run.iteration(number).folder
    if not iterations:
        raise UsageError(f"{where} holds no samples. Name a run on which agentr splice has run.")
    first, matches, example = None, 0, None
    for iteration in reversed(iterations):
        for row in read_samples(iteration.samples):
            example = example or (row.task if row.kind == "revision" else None)
            wanted = row.kind == "revision" if id is None else row.id.startswith(id)
            if wanted and (task is None or same_task(row.task, task)):
                first, matches = first or row, matches + 1
        if first and id is None:
            break
    if first is None and id is None and origin_of(run, read_record(run)) == "logs":
        for row in read_samples(iterations[-1].samples):
            if task is None or same_task(row.task, task):
                first, matches = first or row, matches + 1
        if first is None:
            raise UsageError(f"{where} holds no row of the task {task!r}. Leave out --task to see the first row.")
    if first is None:
        what = ("revision" if id is None else f"row {id!r}") + ("" if task is None else f" of the task {task!r}")
        hint = f"One task with revisions is {example!r}." if example else "Its splice.json says why."
        raise UsageError(f"{where} holds no {what}. {hint}")
    if id is not None and matches > 1:
        raise UsageError(f"{matches:,} rows have an id that starts with {id!r}. Give more of it.")
    return first, matches


def transcript(row: Sample) -> Iterator[Line]:
    """Every line of a message has a margin, so no text can pass for a heading or for a trained turn."""
    yield Line("heading", escaped(f"{row.kind} {row.id}: {row.env}, {row.task}, iteration {row.iteration}"))
    if row.kind == "revision":
        how = "found" if row.cut_found else "a fallback"
        outcomes = f"Outcomes: bad path {row.bad_reward}, good path {row.good_reward}."
        yield Line("heading", escaped(f"Judge: {row.judge}; its cut was {how}. Replay: {row.replay}. {outcomes}"))
    yield Line("heading", "Lines marked TRAINED carry loss. The rest is context.")
    step = 0
    yield Line("heading", "")
    for message in spelled_out(row.conversation).messages:
        if message.role == "assistant":
            step += 1
            if part := _part(row, step):
                yield Line("heading", f"-- {part} --")
        speaker = f"step {step}" if message.role == "assistant" else message.role
        for text in with_reasoning(message.reasoning, message.content).split("\n"):
            margin = f"{'TRAINED' if message.loss else '':8}{speaker:>{_MARGIN - 11}} | "
            yield Line("trained" if message.loss else "context", margin + escaped(text))
            speaker = ""


def _part(row: Sample, step: int) -> str | None:
    """The part of a revision that begins at this step."""
    if row.fork is None or row.cut is None:
        return None
    starts = {1: "shared steps", row.fork + 1: "bad branch", row.cut: "the step that is blamed"}
    recovery = f"the {row.guide} plays on" if row.guide else "good branch"
    return (starts | {row.cut + 1: "cut, then the reflection", row.cut + 2: recovery}).get(step)
