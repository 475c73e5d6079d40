"""Damaged files in a run. What can be made again is reported and cleared away, so that the command makes it."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from agentr.errors import UsageError
from agentr.loops.session import Task
from agentr.search.tree import Tree
from agentr.store.run import Iteration
from agentr.store.samples import read_preferences, read_samples
from agentr.store.trees import load_tree
from agentr.store.versions import is_damage, read_stored

log = logging.getLogger(__name__)


def whole_tree(path: Path) -> Tree | None:
    """None if the file is absent or damaged."""
    try:
        return load_tree(path) if path.exists() else None
    except UsageError as error:
        if not is_damage(error):
            raise
        return None


def stored_tree(iteration: Iteration, task: Task) -> Tree | None:
    """A task's tree, or None if it is to be grown. A damaged one is set aside under a hidden name."""
    path = iteration.tree_path(*task)
    if not path.exists():
        return None
    if (tree := whole_tree(path)) and (tree.env, tree.task) == task:
        return tree
    if iteration.adapter.exists():
        raise UsageError(
            f"{path} is damaged, and {iteration.adapter} was trained on its samples, which a new tree might not "
            "match. Restore the file, or delete it to grow the tree again all the same."
        )
    log.warning("%s is damaged, so its tree is grown again.", path)
    path.replace(path.with_name(f".{path.name}.damaged"))
    return None


def mend_samples(iteration: Iteration) -> None:
    """Without their report, samples are spliced again. Those that an adapter was trained on stay as they are."""
    if iteration.adapter.exists() or not iteration.splice_report.exists():
        return
    checks: dict[Path, Callable[[], object]] = {
        iteration.splice_report: partial(_read_report, iteration.splice_report, "settings"),
        iteration.samples: lambda: sum(1 for _ in read_samples(iteration.samples)),
        iteration.preferences: lambda: sum(1 for _ in read_preferences(iteration.preferences)),
    }
    for path, check in checks.items():
        if path.exists() and _is_damaged(check):
            log.warning("%s is damaged, so the trees are spliced again.", path)
            iteration.splice_report.unlink()
            return
    report = read_stored(iteration.splice_report)
    written = sum(report.get(kind, 0) for kind in ("revision", "good", "verdict"))
    if iteration.samples.exists() and (found := _rows_in(iteration.samples)) != written:
        log.warning(
            "%s holds %d rows, though %d were spliced. Unless you edited it, delete it and splice again.",
            *(iteration.samples, found, written),
        )


def mend_evaluation(iteration: Iteration) -> None:
    if iteration.evaluation.exists() and _is_damaged(partial(_read_report, iteration.evaluation, "score")):
        log.warning("%s is damaged, so the evaluation is made again.", iteration.evaluation)
        iteration.evaluation.unlink()


def _read_report(path: Path, key: str) -> None:
    if not {key, "failed_tasks"} <= read_stored(path).keys():
        raise UsageError(f"{path} is no report.")


def _rows_in(path: Path) -> int:
    with path.open("rb") as stream:
        return sum(bool(line.strip()) for line in stream)


def _is_damaged(read: Callable[[], object]) -> bool:
    try:
        read()
    except UsageError as error:
        if not is_damage(error):
            raise
        return True
    return False
