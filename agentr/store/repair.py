"""Damaged files in a run. What can be made again is reported and cleared away, so that the command makes it.

- `build-trees` and `self-train` keep a damaged tree as `.NAME.damaged`, and grow it again. Other commands stop, and so
  does `build-trees` if an adapter was trained on the tree's samples.
- A damaged adapter, `eval.json` or `validation.json` is kept aside likewise, and made again by the command that made
  it. So are damaged or incomplete samples that nothing was trained on. `train`, `eval` and `export` refuse a damaged
  input.
- A damaged tree checkpoint or verdict file is made again, and a torn line in `metrics.jsonl` or `errors.jsonl` is
  removed.
"""

import logging
import shutil
from pathlib import Path

from agentr.errors import UsageError
from agentr.search.tree import Tree
from agentr.store.adapters import adapter_damage
from agentr.store.damage import is_damage
from agentr.store.results import read_eval_result, read_splice_result, read_validation
from agentr.store.run import Iteration
from agentr.store.samples import damaged_verdicts, lost_rows, read_preferences, read_samples
from agentr.store.trees import load_tree
from agentr.types import Ending, Task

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
        if tree.root.ending is not Ending.CONTEXT or iteration.adapter.exists():
            return tree
        log.warning("%s is empty, since its first prompt overflowed the context. It is grown again.", path)
        path.unlink()
        return None
    if iteration.adapter.exists():
        raise UsageError(
            f"{path} is damaged, and {iteration.adapter} was trained on its samples, which a new tree might not "
            "match. Restore the file, or delete it to grow the tree again all the same."
        )
    log.warning("%s is damaged, so its tree is grown again.", path)
    _set_aside(path)
    return None


def repair_samples(iteration: Iteration) -> None:
    """Damaged samples or verdicts lose their report, and so are spliced again, unless they were trained on."""
    if not iteration.splice_report.exists():
        return
    if iteration.adapter.exists():
        if lost := lost_rows(iteration):
            log.warning("%s Its adapter was trained before that, and is kept.", lost[1])
        return
    path = iteration.splice_report
    try:
        read_splice_result(iteration)
        if (path := iteration.samples).exists():
            sum(1 for _ in read_samples(path))
        if (path := iteration.preferences).exists():
            sum(1 for _ in read_preferences(path))
    except UsageError as error:
        _discard(path, error, "the trees are spliced again")
    else:
        if lost := lost_rows(iteration):
            log.warning("%s The trees are spliced again. The file is kept as %s.", lost[1], _set_aside(lost[0]).name)
        elif not any(damaged_verdicts(iteration)):  # the splice names those as it judges again
            return
    iteration.splice_report.unlink(missing_ok=True)


def repair_adapter(iteration: Iteration) -> None:
    """A damaged adapter is trained again. Its scores go first, since they may not be the new one's."""
    if iteration.adapter.exists() and (damage := adapter_damage(iteration.adapter)):
        for path in (iteration.evaluation, iteration.validation):
            path.unlink(missing_ok=True)
        log.warning("%s It is made again, and kept as %s.", damage, _set_aside(iteration.adapter).name)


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
    aside = path.with_name(f".{path.name}.damaged")
    if aside.is_dir():
        shutil.rmtree(aside)
    return path.replace(aside)
