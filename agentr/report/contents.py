"""Gather what a report shows from a run, an evaluation, a diagnosis, or a folder made by `agentr compare`.

For a comparison, the other sections are about the first seed's `agent-r` run, or else the last arm's. A section without
data is left out. The audit is made afresh where audit.json is missing or older than the samples.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from agentr.errors import UsageError
from agentr.report.catalog import Catalog
from agentr.report.episodes import Diagnosed, Tally, is_evaluation
from agentr.report.explorer import TreeSummary
from agentr.report.facts import Fates
from agentr.report.figures import Arm, Audited, Comparison, RevisionLength, checked, read_figures
from agentr.report.funnel import FunnelGroup, funnel
from agentr.report.items import fault_item
from agentr.report.references import open_run, solvers_of, splice_settings
from agentr.report.shelving import Shelves
from agentr.store.adapters import adapter_damage
from agentr.store.best import Standings, standings
from agentr.store.diagnosis import Diagnosis, has_diagnosis
from agentr.store.evaluations import EVALUATION, read_evaluation
from agentr.store.logs import ErrorLine, MetricsLine, read_log, torn_lines
from agentr.store.origin import origin_of
from agentr.store.record import Record, read_record
from agentr.store.results import EvalResult, TrainResult, read_eval_result, read_splice_result, read_train_result
from agentr.store.rl import RlFolder, RlValidationLine
from agentr.store.run import Iteration, Run
from agentr.store.samples import lost_rows
from agentr.store.transcripts import TRANSCRIPTS

Auditor = Callable[[Run, Iteration], dict[str, Any] | None]
_FROM_TREES = "The search's failed episodes in which a row blames a step, weighed by how often the actor takes it."


class Played(NamedTuple):
    """One file of transcripts."""

    title: str
    facets: dict[str, str]  # that find its episodes
    tally: Tally


@dataclass
class Contents:
    name: str
    notes: list[str] = field(default_factory=list)  # what is missing or left out
    catalog: Catalog = field(default_factory=Catalog)
    comparison: Comparison | None = None
    shown_arm: str | None = None
    run: Run | None = None
    record: Record | None = None
    metrics: list[MetricsLine] = field(default_factory=list)
    validation_lines: list[RlValidationLine] = field(default_factory=list)
    failures: list[ErrorLine] = field(default_factory=list)
    evaluations: dict[int, EvalResult] = field(default_factory=dict)
    trained: dict[int, TrainResult] = field(default_factory=dict)
    lengths: dict[int, RevisionLength] = field(default_factory=dict)
    audits: list[Audited] = field(default_factory=list)
    funnels: dict[int, list[FunnelGroup]] = field(default_factory=dict)
    trees: list[TreeSummary] = field(default_factory=list)
    standings: Standings = field(default_factory=Standings)
    shown: int | None = None  # the iteration that the headline figures end on: the best, or else the newest
    played: list[Played] = field(default_factory=list)  # the first is the one that the top is about
    diagnosis: Diagnosis | None = None
    grouped: str = ""  # what the groups were made from


def gather(folder: Path, auditor: Auditor, room: int) -> Contents:
    """Read all that the page shows. `room` is how many bytes the packed trees may take."""
    contents = Contents(folder.resolve().name)
    shelves = Shelves(contents.catalog, contents.notes, room)
    contents.comparison = read_figures(Comparison, folder / "compare.json")
    if contents.comparison:
        contents.run = _arm_run(folder, contents.comparison, contents)
    elif is_evaluation(folder):
        contents.evaluations = {0: read_evaluation(folder / EVALUATION)}
    elif Run(folder).config.exists() or not has_diagnosis(folder):
        contents.run = open_run(folder)
    if contents.run:
        folder = contents.run.folder
        _add_run(contents, contents.run, shelves, auditor)
    _add_episodes(contents, folder, shelves)
    if contents.run and not (contents.funnels or contents.evaluations or contents.metrics or contents.diagnosis):
        contents.notes.append("This run holds no trees, evaluations or metrics yet.")
    return contents


def _add_run(contents: Contents, run: Run, shelves: Shelves, auditor: Auditor) -> None:
    contents.record = record = read_record(run)
    contents.metrics, contents.failures = run.read_metrics(), read_log(run.errors, ErrorLine)
    contents.validation_lines = read_log(run.metrics, RlValidationLine, "validation")
    for path in (run.metrics, run.errors):
        torn = torn_lines(path)
        if torn:  # no reason to refuse a report, but the reader is told
            contents.notes.append(f"Lines of {path.name} that are torn, and are left out: {torn:,}.")
    for line, failure in enumerate(contents.failures, 1):
        contents.catalog.add(fault_item(f"fault-{line}", failure))
    contents.standings = standings(run)
    fates, solvers = Fates(run), solvers_of(record)
    trees: dict[int, list[TreeSummary]] = {}
    waiting = sum(bool(iteration.tree_paths()) for iteration in run.iterations())
    for iteration in _best_first(run, contents.standings):
        facets, settings = {"iteration": _iteration_name(iteration, contents)}, splice_settings(record, iteration)
        own = shelves.add_iteration(iteration, facets, fates, settings=settings, solvers=solvers, sharers=waiting)
        trees[iteration.number] = own
        waiting -= bool(iteration.tree_paths())
    for iteration in run.iterations():
        contents.trees += trees[iteration.number]
        audit = None
        with shelves.noting_damage():
            audit = auditor(run, iteration)
        _add_iteration(contents, iteration, trees[iteration.number], audit)
    contents.notes += contents.standings.harm.values()
    best = contents.standings.best
    contents.shown = best if best in contents.evaluations else max(contents.evaluations, default=None)
    left_out = sum(not tree.on_page for tree in contents.trees)
    if left_out:
        contents.notes.append(
            f"The explorer leaves out {left_out:,} of {len(contents.trees):,} trees, to keep this file small; the "
            "figures count them all. Raise --max-megabytes to see more."
        )


def _best_first(run: Run, found: Standings) -> list[Iteration]:
    """Order iterations as the page lists them: the best, then the newest, and last those that fell behind."""
    return sorted(
        run.iterations(), key=lambda each: (each.number != found.best, each.number in found.harm, -each.number)
    )


def _iteration_name(iteration: Iteration, contents: Contents) -> str:
    number, found = iteration.number, contents.standings
    if number in found.harm:
        return f"{number} (fell behind)"
    return f"{number} (best)" if number == found.best else str(number)


def _add_episodes(contents: Contents, folder: Path, shelves: Shelves) -> None:
    """Add every stored episode, and group the mistakes: as a diagnosis did, or else by the best evidence there is."""
    run, record = contents.run, contents.record
    if has_diagnosis(folder):
        with shelves.noting_damage():
            shelves.diagnosed = Diagnosed.read(folder)
            contents.grouped = "The failed episodes of the diagnosis."
    if not contents.grouped:
        shelves.group_blamed_steps()
        contents.grouped = _FROM_TREES if shelves.diagnosed else ""
    imported = run and record and origin_of(run, record) == "logs"
    source = "evaluation" if (folder / EVALUATION).exists() else "diagnosis"
    files = [(folder, "episode", f"the {source}", {"source": source})]
    for each in _best_first(run, contents.standings) if run else ():
        title = f"the evaluation of iteration {each.number}"
        facets = {"source": "evaluation", "iteration": _iteration_name(each, contents)}
        if imported and not each.evaluation.exists():
            title, facets = "the imported logs", {"source": "logs"}
        files.append((each.folder, f"episode-{each.number}", title, facets))
    from_trees = bool(contents.grouped) and not has_diagnosis(folder)
    for place, prefix, title, facets in files:
        if (place / TRANSCRIPTS).exists():
            has_findings = not (from_trees or contents.played)
            tally = shelves.add_transcripts(place / TRANSCRIPTS, prefix, facets, has_findings=has_findings)
            contents.played.append(Played(title, facets, tally))
            contents.grouped = contents.grouped or f"The failed episodes of {title}."
    shelves.add_other_findings()
    contents.diagnosis = shelves.diagnosed.diagnosis if shelves.diagnosed else None


def _arm_run(folder: Path, comparison: Comparison, contents: Contents) -> Run | None:
    """Find the first seed's run of the method itself, or else of the last arm."""
    name = "agent-r"
    if name not in comparison.arms:
        name = next(reversed(comparison.arms), name)
    first = next(iter(comparison.arms.get(name, Arm()).seeds), None)
    if first and first.run:
        path = PurePath(first.run)
        if path.is_absolute() or ".." in path.parts:
            raise UsageError(f"{folder / 'compare.json'} names a run outside its folder: {first.run!r}. Correct it.")
        run = Run(folder / path)
        if run.config.exists():
            contents.shown_arm = f"{name}, seed {first.seed}"
            return run
    contents.notes.append("The arms' own runs are not in this folder, so only the comparison is shown.")
    return None


def _add_iteration(
    contents: Contents, iteration: Iteration, trees: list[TreeSummary], audit: dict[str, Any] | None
) -> None:
    number, notes = iteration.number, contents.notes
    if iteration.evaluation.exists():
        contents.evaluations[number] = evaluation = read_eval_result(iteration)
        if evaluation.failed_tasks:
            notes.append(f"Failed tasks that the evaluation of iteration {number} lacks: {evaluation.failed_tasks:,}.")
    growing = len(list(iteration.tree_checkpoints.glob("[!.]*")))
    if growing:
        notes.append(f"Trees of iteration {number} that are still growing, and are not shown: {growing:,}.")
    by_rl = number > 0 and RlFolder(iteration.run).folder.exists()  # its train.json only names a step
    if iteration.train_report.exists() and not by_rl:
        contents.trained[number] = read_train_result(iteration)
    if iteration.adapter.exists() and (damage := adapter_damage(iteration.adapter)):
        notes.append(damage)
    if audit:
        audited = checked(Audited, audit, iteration.folder / "audit.json")
        contents.audits.append(audited)
        notes += (f"The audit of iteration {number} leaves out {n:,} {what}." for what, n in audited.skipped.items())
        if audited.cuts.total:  # older runs did not store the length
            lengths = RevisionLength(from_start=audited.cuts.mean_from_start, from_fork=audited.cuts.mean_from_fork)
            contents.lengths[number] = lengths
    spliced = None
    if iteration.splice_report.exists():
        spliced = read_splice_result(iteration)
        if spliced.revision_length:
            contents.lengths[number] = RevisionLength(**spliced.revision_length)
        if lost := lost_rows(iteration):
            notes.append(lost[1])
        if trees and not iteration.has_trees(spliced.trees_digest):
            notes.append(f"The rows of iteration {number} are older than its trees. Run agentr splice again.")
    metrics = {line.stage: line for line in contents.metrics if line.iteration == number}
    failures = [failure for failure in contents.failures if failure.iteration == number]
    groups = funnel(trees, metrics, failures, spliced, contents.trained.get(number))
    if groups:
        contents.funnels[number] = groups
