"""Find one stored row, and print it with its mask in the margin."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from agentr.errors import UsageError
from agentr.report.dialogue import sample_speeches, turn_speeches
from agentr.report.facts import Fates, row_sentences
from agentr.report.printing import Line, dialogue_lines, heading
from agentr.report.references import open_run
from agentr.revise.samples import Kind, Sample
from agentr.search.tree import Node, Tree
from agentr.seeds import digest
from agentr.store.origin import origin_of
from agentr.store.record import read_record
from agentr.store.run import Iteration
from agentr.store.samples import read_samples, read_splice_report
from agentr.store.trees import whole_tree


class Found(NamedTuple):
    row: Sample
    iteration: Iteration
    count_matches: Callable[[], int]  # it may read the rest of the file


def same_task(stored: str, typed: str) -> bool:
    first, second = (unicodedata.normalize("NFC", each).lower().replace("_", " ").split() for each in (stored, typed))
    return first == second


def find_row(folder: Path, id: str | None, task: str | None, number: int | None) -> Found:
    """Find the first revision that matches, in the newest iteration that has one, or else the first correction.

    An id, or its start, may name a row of any kind. Imported logs, and a run without either kind, give a good row.
    """
    run = open_run(folder)
    iterations = [each for each in run.iterations() if number in (None, each.number) and each.samples.exists()]
    iterations = [each for each in iterations if each.number or id or number == 0]  # the warm start has no revision
    where = run.folder if number is None else run.iteration(number).folder
    if not iterations:
        raise UsageError(f"{where} holds no samples. Name a run on which agentr splice has run.")
    iterations.reverse()
    if id is not None:
        id = id.strip().lower()
        found = _by_id(iterations, id, task)
        if found is None:
            raise _not_found(f"{where} holds no row {id!r}", task, iterations)
        return found
    any_row = number == 0 or origin_of(run, read_record(run)) == "logs"
    for kind in get_args(Kind)[: 3 if any_row or task is None else 2]:
        for iteration in iterations:
            if found := _first(iteration, kind, task):
                return found
    if any_row:
        raise UsageError(f"{where} holds no row of the task {task!r}. Leave out --task to see the first row.")
    raise _not_found(f"{where} holds no revision", task, iterations)


def _rows(iteration: Iteration, kind: Kind | None, task: str | None) -> Iterator[Sample]:
    return (row for row in read_samples(iteration.samples, kind) if task is None or same_task(row.task, task))


def _first(iteration: Iteration, kind: Kind, task: str | None) -> Found | None:
    """The count that was stored with the rows spares reading them."""
    imported = iteration.run.metrics_of(iteration.number, "import")
    stored = read_splice_report(iteration).get(kind)
    if stored is None and imported and imported.number("episodes"):
        stored = int(imported.number(kind) or 0)
    rows = _rows(iteration, kind, task)
    row = None if stored == 0 else next(rows, None)
    if row is None:
        return None
    if stored and task is None:
        return Found(row, iteration, lambda: stored)
    return Found(row, iteration, lambda: 1 + sum(1 for _ in rows))


def _by_id(iterations: Sequence[Iteration], id: str, task: str | None) -> Found | None:
    rows = ((row, iteration) for iteration in iterations for row in _rows(iteration, None, task))
    matches = (Found(row, iteration, lambda: 1) for row, iteration in rows if row.id.startswith(id))
    found = next(matches, None)
    if len(id) < len(digest()) and (others := sum(1 for _ in matches)):
        raise UsageError(f"{others + 1:,} rows have an id that starts with {id!r}. Give more of it.")
    return found


def _not_found(message: str, task: str | None, iterations: Sequence[Iteration]) -> UsageError:
    if task is not None:
        message += f" of the task {task!r}"
    for iteration in iterations:
        for row in _rows(iteration, "revision", None):
            return UsageError(f"{message}. One task with revisions is {row.task!r}.")
    return UsageError(f"{message}. Its splice.json says why.")


def blamed_nodes(row: Sample, tree: Tree | None) -> list[Node]:
    """Find the steps that a revision or a correction blames in its tree."""
    if tree is None or not 0 < (row.bad_node or 0) < len(tree.nodes):
        return []
    steps = row.errors or ([row.blame.step] if row.blame else [])
    return [node for node in tree.nodes[row.bad_node or 0].path() if node.depth in steps]


def found_lines(found: Found) -> Iterator[Line]:
    row, iteration, count = found
    tree = whole_tree(iteration.tree_path(row.env, row.task))
    fate = Fates(iteration.run).of(row, row.id, iteration.number)
    said = sample_speeches(row, tree.opening if tree else None)
    yield heading(f"{row.kind} {row.id}: {row.env}, {row.task}, iteration {row.iteration}")
    yield from map(heading, row_sentences(row))
    if fate.left_out:
        said = [each._replace(loss=False, note="loss") if each.loss else each for each in said]
        yield heading(f"This row was {fate}. Replies marked loss would have been.")
    else:
        yield heading(f"Lines marked TRAINED carry loss. The rest is context. This row: {fate}.")
    yield heading()
    in_row = {each.step for each in said if each.note == "blamed"}
    absent = [node for node in blamed_nodes(row, tree) if node.depth not in in_row]
    for node in absent:
        yield heading("-- the step that is blamed, which is no reply of this row --")
        yield from dialogue_lines(turn_speeches(node.turn, node.depth, "blamed"))
    if absent:
        yield heading("-- the row --")
    yield from dialogue_lines(said)
    if (matches := count()) > 1:
        kind = "good rows" if row.kind == "good" else f"{row.kind}s"
        yield Line("context", "")
        yield Line("context", f"The first of {matches:,} {kind}. Choose another with --task or --id.")
