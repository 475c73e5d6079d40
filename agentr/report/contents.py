"""Gather what a report shows from a run folder, or from a folder made by `agentr compare`.

For a comparison, the other sections are about the first seed's `agent-r` run, or else the last arm's. A section without
data is left out. The audit is made afresh where audit.json is missing or older than the samples.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from agentr.errors import UsageError
from agentr.report.episodes import Chosen, Tally, is_evaluation
from agentr.report.explorer import TreeSummary, pack_trees
from agentr.report.figures import Arm, Audited, Comparison, RevisionLength, checked, read_figures
from agentr.report.funnel import FunnelGroup, funnel
from agentr.report.references import open_run, solvers_of, splice_settings
from agentr.store.adapters import adapter_damage
from agentr.store.best import Standings, standings
from agentr.store.evaluations import EVALUATION, read_evaluation
from agentr.store.logs import ErrorLine, MetricsLine, read_log, torn_lines
from agentr.store.record import Record, read_record
from agentr.store.results import (
    EvalResult,
    TrainResult,
    read_eval_result,
    read_splice_result,
    read_train_result,
)
from agentr.store.rl import RlFolder, RlValidationLine
from agentr.store.run import Iteration, Run
from agentr.store.samples import lost_rows
from agentr.store.transcripts import TRANSCRIPTS

Auditor = Callable[[Run, Iteration], dict[str, Any] | None]
_EPISODES_SHOWN = 50


@dataclass
class Contents:
    name: str
    notes: list[str] = field(default_factory=list)  # what is missing or left out
    comparison: Comparison | None = None
    shown_arm: str | None = None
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
    failed_episodes: Tally | None = None  # of the iteration `shown`, or of a lone evaluation
    episodes: list[Any] = field(default_factory=list)
    shown: int | None = None  # the iteration that the headline figures end on: the best, or else the newest

    @property
    def packed(self) -> list[TreeSummary]:
        return [tree for tree in self.trees if tree.packed]


def gather(folder: Path, auditor: Auditor, room: int) -> Contents:
    """Read all that the page shows. `room` is how many bytes the packed trees may take."""
    contents = Contents(folder.resolve().name)
    if is_evaluation(folder):
        contents.evaluations = {0: read_evaluation(folder / EVALUATION)}
        _add_failed_episodes(contents, folder)
        return contents
    contents.comparison = read_figures(Comparison, folder / "compare.json")
    run = _arm_run(folder, contents.comparison, contents) if contents.comparison else open_run(folder)
    if run is None:
        return contents
    contents.record = read_record(run)
    contents.metrics, contents.failures = run.read_metrics(), read_log(run.errors, ErrorLine)
    contents.validation_lines = read_log(run.metrics, RlValidationLine, "validation")
    for path in (run.metrics, run.errors):
        torn = torn_lines(path)
        if torn:  # no reason to refuse a report, but the reader is told
            contents.notes.append(f"Lines of {path.name} that are torn, and are left out: {torn:,}.")
    solvers = solvers_of(contents.record)
    waiting = sum(bool(iteration.tree_paths()) for iteration in run.iterations())
    for iteration in run.iterations():
        settings = splice_settings(contents.record, iteration)
        trees = pack_trees(iteration, settings, solvers, room // max(1, waiting), contents.notes)
        room, waiting = room - sum(len(tree.packed or "") for tree in trees), waiting - bool(trees)
        contents.trees += trees
        _add_iteration(contents, iteration, trees, auditor(run, iteration))
    contents.standings = standings(run)
    contents.notes += contents.standings.harm.values()
    best = contents.standings.best
    contents.shown = best if best in contents.evaluations else max(contents.evaluations, default=None)
    _add_failed_episodes(contents, run.folder if contents.shown is None else run.iteration(contents.shown).folder)
    if not (contents.funnels or contents.evaluations or contents.metrics):
        contents.notes.append("This run holds no trees, evaluations or metrics yet.")
    left_out = len(contents.trees) - len(contents.packed)
    if left_out:
        contents.notes.append(
            f"The explorer leaves out {left_out:,} of {len(contents.trees):,} trees, to keep this file small; the "
            "figures count them all. Raise --max-megabytes to see more."
        )
    return contents


def _add_failed_episodes(contents: Contents, folder: Path) -> None:
    if (folder / TRANSCRIPTS).exists():
        chosen = Chosen(folder if contents.shown is None else folder.parent, contents.shown, None, _EPISODES_SHOWN)
        contents.episodes, contents.failed_episodes = list(chosen), chosen.tally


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
