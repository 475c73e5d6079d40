"""Damaged files in a run. What can be made again is reported and cleared away, so that the command makes it."""

import logging
from pathlib import Path

from agentr.errors import UsageError
from agentr.search.tree import Tree
from agentr.store.results import read_eval_result, read_splice_result, read_validation
from agentr.store.run import Iteration
from agentr.store.samples import read_preferences, read_samples
from agentr.store.trees import load_tree
from agentr.types import Task
from agentr.versions import is_damage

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
    _set_aside(path)
    return None


def repair_samples(iteration: Iteration) -> None:
    """Damaged samples lose their report, and so are spliced again, unless an adapter was trained on them."""
    if iteration.adapter.exists() or not iteration.splice_report.exists():
        return
    rows, path = 0, iteration.splice_report
    try:
        report = read_splice_result(iteration)
        if (path := iteration.samples).exists():
            rows = sum(1 for _ in read_samples(path))
        if (path := iteration.preferences).exists():
            sum(1 for _ in read_preferences(path))
    except UsageError as error:
        _discard(path, error, "the trees are spliced again")
        iteration.splice_report.unlink(missing_ok=True)
        return
    written = report.revision + report.good + report.verdict
    if iteration.samples.exists() and rows != written:
        log.warning(
            "%s holds %d rows, though %d were spliced. Unless you edited it, delete it and splice again.",
            *(iteration.samples, rows, written),
        )


def repair_evaluation(iteration: Iteration) -> None:
    for path, read in ((iteration.evaluation, read_eval_result), (iteration.validation, read_validation)):
        try:
            if path.exists():
                read(iteration)
        except UsageError as error:
            _discard(path, error, "the evaluation is made again")


def _discard(path: Path, error: UsageError, remedy: str) -> None:
    if not is_damage(error):
        raise error
    log.warning("%s is damaged, so %s. The file is kept as %s.", path, remedy, _set_aside(path).name)


def _set_aside(path: Path) -> Path:
    """It may hold a user's edits."""
    return path.replace(path.with_name(f".{path.name}.damaged"))
