"""Audit an iteration's judge from what is stored. No model is loaded."""

import logging
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentr.errors import UsageError
from agentr.files import write_json
from agentr.report.references import open_run, solvers_of, splice_settings
from agentr.revise.audit import Audit, StoredCut
from agentr.search.tree import Tree
from agentr.seeds import digest
from agentr.store.damage import reading
from agentr.store.migrations import read_stored
from agentr.store.record import read_record
from agentr.store.run import Iteration, Run
from agentr.store.samples import read_samples, read_splice_report, read_verdict_texts, warn_if_incomplete
from agentr.store.trees import load_tree, whole_tree
from agentr.types import FORMAT

log = logging.getLogger(__name__)


def audit_path(iteration: Iteration) -> Path:
    return iteration.folder / "audit.json"


def can_audit(iteration: Iteration) -> bool:
    return bool(iteration.tree_paths()) and (iteration.samples.exists() or iteration.verdicts.exists())


def audit_run(folder: str | Path, number: int | None = None) -> dict[str, Any]:
    """Audit one iteration, or every one that was spliced."""
    run = open_run(folder)
    chosen = [each for each in run.iterations() if number in (None, each.number) and can_audit(each)]
    if not chosen:
        where = run.folder if number is None else run.iteration(number).folder
        raise UsageError(f"{where} holds no spliced trees to audit. Run agentr build-trees and agentr splice first.")
    for iteration in chosen:
        warn_if_incomplete(iteration)
    audits = [audit_iteration(run, iteration) | {"path": str(audit_path(iteration))} for iteration in chosen]
    return {"run": run.as_typed(), "iterations": audits}


def audit_iteration(run: Run, iteration: Iteration) -> dict[str, Any]:
    """Write the iteration's audit.json, and return what it holds."""
    audit = _audit(run, iteration)
    write_json(audit_path(iteration), audit, indent=True)
    for reason, count in audit["skipped"].items():
        log.warning("The audit of %s leaves out %d %s.", iteration.folder, count, reason)
    return audit


def current_audit(run: Run, iteration: Iteration) -> dict[str, Any] | None:
    """Return the stored audit or, if that is missing or stale, a new one of the whole trees. Nothing is written."""
    path = audit_path(iteration)
    with reading(path, "Delete it, or run agentr audit again."):
        stored = read_stored(path) if path.exists() else None
    if not can_audit(iteration) or (stored and stored.get("origin") == _origin(iteration)):
        return stored
    return _audit(run, iteration, whole_tree)


def _origin(iteration: Iteration) -> str:
    files = [iteration.samples, *sorted(iteration.verdicts.glob("[!.]*.json"))]
    sizes = [(path.name, path.stat().st_size) for path in files if path.exists()]
    return digest(iteration.trees_digest(), sizes, read_splice_report(iteration))


def _audit(run: Run, iteration: Iteration, load: Callable[[Path], Tree | None] = load_tree) -> dict[str, Any]:
    record = read_record(run)
    settings, solvers = splice_settings(record, iteration), solvers_of(record)
    audit = Audit(settings)
    cuts: dict[tuple[str, str], list[StoredCut]] = defaultdict(list)
    for sample in read_samples(iteration.samples) if iteration.samples.exists() else ():
        if cut := StoredCut.of(sample):
            cuts[sample.env, sample.task].append(cut)
        elif sample.kind == "revision":
            audit.skipped["revisions that name no cut"] += 1
    for path in iteration.tree_paths():
        tree = load(path)
        if tree is None:
            continue
        verdicts = {node: label for node, (label, _) in read_verdict_texts(iteration, path).items()}
        audit.add(tree, verdicts, cuts.pop((tree.env, tree.task), ()), solvers.get(tree.env))
    audit.skipped["revisions whose tree is missing"] += sum(map(len, cuts.values()))
    judge = {"judge": settings.judge, "judge_model": settings.judge_model}
    return {"format": FORMAT, "iteration": iteration.number, **judge, **audit.figures(), "origin": _origin(iteration)}
