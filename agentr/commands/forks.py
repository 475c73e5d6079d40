"""`splice RUN --out NEW` and `train RUN --out NEW` work on a copy of one iteration, which follows its source.

The copy is brought up to date, or refused if an adapter was trained on what has changed.
"""

import filecmp
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from agentr.commands.adapters import iteration_before
from agentr.config import Settings
from agentr.errors import UsageError
from agentr.files import copy_whole, json_line, staged
from agentr.seeds import digest
from agentr.store.adapters import whole_adapter
from agentr.store.record import Record, read_record, write_record
from agentr.store.resume import STARTING_ADAPTER, checked_record, refuse_changes, same_file, update_record
from agentr.store.rl import discard
from agentr.store.run import Iteration, Run
from agentr.store.samples import read_samples
from agentr.store.splits import read_splits, write_splits
from agentr.store.trees import load_tree

# The copied trees were made under these, so the copy may not claim others.
_OF_THE_TREES = {"env", "envs", "tasks", "search", "warm_start", "inputs"}


def target_of(source: Run, out: str | None) -> Run:
    """Return the run that `--out` names, or the very `source` if that is the same folder."""
    if not out or Run(out).folder.resolve() == source.folder.resolve():
        return source
    return Run(out)


def same_actor(source: Run, settings: Settings) -> bool:
    """Whether the settings name the source's model and adapter. Only then do its earlier adapters fit."""
    stored = read_record(source).settings
    return same_file(stored.model, settings.model) and same_file(stored.adapter, settings.adapter)


@contextmanager
def opened_for_stage(iteration: Iteration, target: Run, wanted: Record, *, trains: bool) -> Iterator[Iteration]:
    """Lock the iteration to splice or train in, which is this one or its copy in `target`, and record its settings."""
    if target is not iteration.run:
        with _forked(iteration, target, wanted, samples=trains) as copy:
            yield copy
        return
    with target.locked():
        trained = iteration.adapter.exists()
        if trains and not trained:
            update_record(target, wanted, "train")
        elif trains or not trained:
            update_record(target, wanted, None)
        yield iteration


@contextmanager
def _forked(iteration: Iteration, target: Run, wanted: Record, *, samples: bool) -> Iterator[Iteration]:
    """Lock the iteration's copy in `target`, and update it. Whatever is refused is refused before any write.

    It has the trees, the adapter that the iteration started from and, with `samples`, the rows.
    """
    source, copy = iteration.run, target.iteration(iteration.number)
    record = _record_of_copy(iteration, wanted)
    inputs = iteration.tree_paths()
    reports = []  # these come along with the inputs that they describe
    if samples:
        inputs += [iteration.samples, iteration.preferences]
        reports.append(iteration.splice_report)
    earlier = iteration_before(iteration)
    inherits = same_actor(source, wanted.settings) and earlier.adapter.exists()
    if inherits:
        inputs.append(whole_adapter(earlier.adapter))
        reports.append(earlier.train_report)

    def copy_of(path: Path) -> Path:
        return target.folder / path.relative_to(source.folder)

    def outdated() -> list[Path]:
        return [path for path in inputs if path.exists() and not _same(path, copy_of(path))]

    for path in set(outdated()) & set(iteration.tree_paths()):
        load_tree(path)
    record.inputs["source run"] = _origin(iteration, copy)
    with target.locked():
        stale = outdated()
        if copy.adapter.exists():
            if stale:
                raise UsageError(
                    f"{copy.adapter} was trained from {stale[0]}, which has changed since. Choose another --out."
                )
            if samples:
                checked_record(target, record)
        else:
            _renew_record(copy, record, copy_of(earlier.adapter) if inherits else None)
            if any(copy_of(path).exists() for path in stale):  # the source was made anew
                _clear(copy, kept={path.name for path in iteration.tree_paths()})
            verdicts = [path for path in iteration.verdicts.glob("[!.]*.json") if not copy_of(path).exists()]
            for path in (*stale, *verdicts, *filter(Path.exists, reports)):
                if copy_of(path).is_dir():
                    discard(copy_of(path))
                copy_whole(path, copy_of(path))
            _copy_earlier_rows(iteration, copy)
            _copy_splits(source, target)
        yield copy


def _record_of_copy(iteration: Iteration, wanted: Record) -> Record:
    source, stored = iteration.run, read_record(iteration.run)
    stored.inputs.pop(STARTING_ADAPTER, None)
    record = replace(stored, settings=wanted.settings, inputs=stored.inputs | wanted.inputs)
    record.credits, record.sources = stored.credits | wanted.credits, stored.sources | wanted.sources
    if iteration.tree_paths() and not stored.imported:
        refuse_changes(source, stored, record, _OF_THE_TREES, remedy="Leave that setting as it was.")
    if stored.settings.model not in (None, wanted.settings.model):
        record.searched_by = stored.searched_by or stored.settings.model
    return record


def _origin(iteration: Iteration, copy: Iteration) -> str:
    """Name the source, and refuse a folder that holds anything but a copy of it."""
    origin, target = digest(str(iteration.run.folder.resolve()), iteration.number), copy.run
    if not (target.config.exists() or target.iterations()):
        return origin
    recorded = read_record(target).inputs.get("source run", "") if target.config.exists() else ""
    moved = recorded and copy.tree_paths() and copy.trees_digest() == iteration.trees_digest()
    if recorded != origin and not moved:
        raise UsageError(f"--out {target.folder} already holds another run. Choose a new folder.")
    return recorded


def _renew_record(copy: Iteration, record: Record, inherited: Path | None) -> None:
    """Store the copy's record. One with no results of its own may change its actor, as after a mistyped --model."""
    target = copy.run
    others = [each for each in target.iterations() if each != copy]
    if any(each.evaluation.exists() or each.tree_paths() for each in others):
        update_record(target, record, "train")
        return
    if target.config.exists():
        stored = read_record(target)
        stored.inputs.pop(STARTING_ADAPTER, None)
        refuse_changes(target, stored, replace(record, inputs=stored.inputs | record.inputs), {"seed", *_OF_THE_TREES})
    for each in others:
        if each.adapter != inherited:
            discard(each.adapter)
    write_record(target, record)


def _same(path: Path, copy: Path) -> bool:
    if path.is_dir():
        return all(_same(each, copy / each.name) for each in path.iterdir())
    filecmp.clear_cache()
    return copy.is_file() and filecmp.cmp(path, copy, shallow=False)


def _clear(copy: Iteration, kept: set[str]) -> None:
    """Remove all that came from the source as it was."""
    copy.splice_report.unlink(missing_ok=True)
    shutil.rmtree(copy.verdicts, ignore_errors=True)
    for path in copy.tree_paths():
        if path.name not in kept:
            path.unlink()


def _copy_splits(source: Run, target: Run) -> None:
    tasks = read_splits(source)
    if tasks:
        for own in (own for own in tasks.envs.values() if own.file):
            own.file = os.path.relpath(source.folder.resolve() / own.file, target.folder.resolve())
        write_splits(target, tasks)


def _copy_earlier_rows(iteration: Iteration, copy: Iteration) -> None:
    """Copy the good rows of the earlier iterations, which the copy lacks and its training draws on."""
    files = iteration.earlier_samples()
    if files:
        with staged(copy.earlier_rows) as path, path.open("wb") as stream:
            rows = (row for file in files for row in read_samples(file) if row.kind == "good")
            stream.writelines(json_line(row.as_row()) for row in rows)
