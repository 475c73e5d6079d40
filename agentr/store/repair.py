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
from collections.abc import Callable
from pathlib import Path

from agentr.errors import UsageError
from agentr.search.tree import Tree
from agentr.store.adapters import adapter_damage
from agentr.store.damage import Damaged
from agentr.store.evaluations import read_evaluation
from agentr.store.results import read_splice_result
from agentr.store.run import Iteration
from agentr.store.samples import damaged_verdicts, lost_rows, read_preferences, read_samples
from agentr.store.trees import whole_tree
from agentr.types import Ending, Task

log = logging.getLogger(__name__)


def stored_tree(iteration: Iteration, task: Task) -> Tree | None:
    """Return a task's tree, or None if it is to be grown. A damaged one is set aside under a hidden name."""
    path = iteration.tree_path(*task)
    if not path.exists():
        return None
    tree = whole_tree(path)
    if tree and (tree.env, tree.task) == task:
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
    """Remove the report of damaged samples or verdicts, so that they are spliced again, unless they were trained on."""
    if not iteration.splice_report.exists():
        return
    if iteration.adapter.exists():
        if lost := lost_rows(iteration):
            log.warning("%s Its adapter was trained before that, and is kept.", lost[1])
        return
    if _set_aside_bad_rows(iteration) or any(damaged_verdicts(iteration)):  # the splice names those as it judges again
        iteration.splice_report.unlink(missing_ok=True)


def _set_aside_bad_rows(iteration: Iteration) -> bool:
    """Set aside the first damaged file that splicing wrote, and return whether there was one."""
    readers: dict[Path, Callable[[Path], object]] = {
        iteration.splice_report: lambda _: read_splice_result(iteration),
        iteration.samples: lambda path: sum(1 for _ in read_samples(path)),
        iteration.preferences: lambda path: sum(1 for _ in read_preferences(path)),
    }
    if any(_set_aside_if_damaged(path, read, "the trees are spliced again") for path, read in readers.items()):
        return True
    lost = lost_rows(iteration)
    if lost:
        log.warning("%s The trees are spliced again. The file is kept as %s.", lost[1], _set_aside(lost[0]).name)
    return bool(lost)


def repair_adapter(iteration: Iteration) -> None:
    """Set a damaged adapter aside, to be trained again. Its scores go first, since they may not be the new one's."""
    damage = iteration.adapter.exists() and adapter_damage(iteration.adapter)
    if damage:
        for path in (iteration.evaluation, iteration.validation):
            path.unlink(missing_ok=True)
        log.warning("%s It is made again, and kept as %s.", damage, _set_aside(iteration.adapter).name)


def repair_evaluation(iteration: Iteration) -> None:
    for path in (iteration.evaluation, iteration.validation):
        _set_aside_if_damaged(path, read_evaluation, "the evaluation is made again")


def _set_aside_if_damaged(path: Path, read: Callable[[Path], object], remedy: str) -> bool:
    try:
        if path.exists():
            read(path)
    except Damaged:
        log.warning("%s is damaged, so %s. The file is kept as %s.", path, remedy, _set_aside(path).name)
        return True
    return False


def _set_aside(path: Path) -> Path:
    """Hide a file rather than delete it, since it may hold a user's edits."""
    aside = path.with_name(f".{path.name}.damaged")
    if aside.is_dir():
        shutil.rmtree(aside)
    return path.replace(aside)
