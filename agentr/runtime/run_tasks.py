"""A stored run keeps its splits when its task file changes, and refuses work that rests on a task since corrected."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from agentr.envs.agent.tasks import TEST_SHARE, Tasks, read_tasks
from agentr.envs.pool import EnvPool
from agentr.errors import AgentRError, UsageError
from agentr.runtime.contents import file_contents, knows_contents, task_contents, task_file
from agentr.runtime.environments import Environments, Pools
from agentr.seeds import digest
from agentr.store.damage import Damaged
from agentr.store.evaluations import read_evaluation
from agentr.store.record import read_record
from agentr.store.resume import TRAINING_TASKS, has_results
from agentr.store.rl import RlFolder
from agentr.store.run import Run
from agentr.store.samples import read_samples
from agentr.store.splits import EnvTasks, RunTasks, read_splits, write_splits
from agentr.types import Task

log = logging.getLogger(__name__)
_SPLITS = ("train", "validation", "test")
_MOST_IDS_HASHED = 3_000_000  # in the search for the file that an older run began with
Splits = dict[str, list[str]]


async def keep_splits(pools: Pools, run: Run, *, with_new_tasks: bool) -> None:
    """Give each task that the run knows the split that it had there. Others join only `with_new_tasks`."""
    stored = read_splits(run)
    older = stored is None and TRAINING_TASKS in read_record(run).inputs
    for name, pool in pools.items():
        file = task_file(pool)
        if file is None:
            continue
        pool.carves_by_rank = stored.carves_by_rank if stored else older
        tasks = read_tasks(file)
        known = stored.envs.get(name, EnvTasks()) if stored else EnvTasks()
        if older and not tasks.named:
            known = EnvTasks(splits=_splits_by_rank(run, name, list(tasks.rows)))
        kept = _still_there(known, tasks)
        placed = {id for ids in kept.values() for id in ids}
        if not placed:
            continue
        if with_new_tasks:
            kept = {split: ids + [id for id in tasks.of(split) if id not in placed] for split, ids in kept.items()}
        elif len(placed) < len(tasks.rows):
            added = len(tasks.rows) - len(placed)
            log.warning(
                "%s keeps its tasks, without the %d new ones of %s. A new run has them.", run.folder, added, file
            )
        pool.kept_splits = kept


def _still_there(known: EnvTasks, tasks: Tasks) -> Splits:
    """Leave out the ids that are gone, and those that now name another task with a split of its own."""
    contents = file_contents(tasks)

    def is_known(id: str) -> bool:
        return id in contents and (id not in tasks.named or known.contents.get(id) == contents[id])

    return {split: list(filter(is_known, known.splits.get(split, []))) for split in _SPLITS}


def _splits_by_rank(run: Run, env: str, ids: list[str]) -> Splits:
    """Work out the splits of an older release's run, whose test tasks were the fifth with the lowest digests.

    If tasks were appended since, its record tells how many there were. Failing that, what it stored overrules the rank.
    """
    ranks = {id: digest(id) for id in ids}
    record = read_record(run)

    def splits_of(some: list[str]) -> Splits:
        count = max(1, round(len(some) * TEST_SHARE)) if len(some) > 1 else 0
        test = set(sorted(some, key=ranks.__getitem__)[:count])
        return {"train": [id for id in some if id not in test], "test": [id for id in some if id in test]}

    if record.settings.tasks is None:
        for length in range(len(ids), 0, -1)[: max(1, _MOST_IDS_HASHED // len(ids))]:
            splits = splits_of(ids[:length])
            if digest(sorted((env, id) for id in splits["train"])) == record.inputs[TRAINING_TASKS]:
                return splits
    tested = {task.id for task in _scored_tasks(run, "test") if task.env == env}
    trained = {task.id for task in trained_tasks(run, [Task(env, id) for id in ids])}
    test = tested | (set(splits_of(ids)["test"]) - trained)
    return {"train": [id for id in ids if id not in test], "test": [id for id in ids if id in test]}


def trained_tasks(run: Run, tasks: list[Task]) -> set[Task]:
    """Find those of `tasks` that have a tree or a row in the run."""
    found: set[Task] = set()
    for iteration in run.iterations():
        trees = {path.name for path in (*iteration.tree_paths(), *iteration.tree_checkpoints.glob("*/*.json"))}
        if trees:
            found.update(task for task in tasks if iteration.tree_path(*task).name in trees)
        for path in (iteration.earlier_rows, iteration.samples):  # rows may outlive their tree
            if path.exists():
                with suppress(Damaged):  # the stage that needs the rows names the damage
                    found.update(Task(row.env, row.task) for row in read_samples(path))
    return found.intersection(tasks)


async def without_trained(envs: Environments, run: Run, tasks: list[Task]) -> list[Task]:
    """Leave out the tasks that the run trained on. An id that now names another task is not one of them."""
    stored, own = read_splits(run), read_record(run).settings.envs
    trained = trained_tasks(run, tasks)
    for name, pool in envs.items():
        ids = [task.id for task in trained if task.env == name]
        then = stored.envs.get(name, EnvTasks()).contents if stored else {}
        now = await task_contents(pool, ids)
        if then and now:
            trained -= {Task(name, id) for id in ids if then.get(id) != now.get(id)}
        elif own.get(name) != envs.spec.envs.get(name):
            trained -= {Task(name, id) for id in ids}
    if len(trained) == len(tasks):
        envs.note_trained_tasks(tasks[0].env)
        return tasks
    if trained:
        log.warning("%s trained on %d of these tasks, so they are left out.", run.folder, len(trained))
    return [task for task in tasks if task not in trained]


def _scored_tasks(run: Run, split: str | None = None) -> set[Task]:
    found: set[Task] = set()
    for iteration in run.iterations():
        for path in filter(Path.exists, (iteration.evaluation, iteration.validation)):
            with suppress(Damaged):
                result = read_evaluation(path)
                if split in (None, result.split):
                    found.update(Task(each.env, each.task) for each in result.episodes)
    return found


async def record_tasks(pools: Pools, run: Run) -> None:
    envs = {name: await _env_tasks(pool, run) for name, pool in pools.items() if knows_contents(pool)}
    by_rank = any(pool.carves_by_rank for pool in pools.values() if task_file(pool))
    if envs:
        write_splits(run, RunTasks(envs=envs, carves_by_rank=by_rank))


async def _env_tasks(pool: EnvPool, run: Run) -> EnvTasks:
    splits = await _listed_splits(pool)
    contents = await task_contents(pool, dict.fromkeys(id for ids in splits.values() for id in ids))
    file = task_file(pool)
    if file is None:
        return EnvTasks(contents=contents)
    return EnvTasks(contents=contents, file=os.path.relpath(file, run.folder.resolve()), splits=splits)


async def _listed_splits(pool: EnvPool) -> Splits:
    splits = {}
    for split in _SPLITS:
        with suppress(AgentRError):  # it need not have every split
            splits[split] = await pool.tasks(split)
    return splits


async def refuse_corrected_tasks(pools: Pools, run: Run) -> None:
    """Refuse a run that stores work on a task whose content has changed. A task file is read even without its pool."""
    stored = read_splits(run)
    if stored is None or not has_results(run):
        return
    changed = []
    for name, known in stored.envs.items():
        file = Path(os.path.normpath(run.folder.resolve() / known.file))
        now: dict[str, str] = {}
        if name in pools:
            now = (await _env_tasks(pools[name], run)).contents
        elif known.file and file.is_file():
            now = file_contents(read_tasks(file))
        changed += [Task(name, id) for id, content in known.contents.items() if now.get(id, content) != content]
    if changed and not RlFolder(run).steps():  # RL does not store which tasks it drew
        changed = sorted(trained_tasks(run, changed) | _scored_tasks(run).intersection(changed))
    if changed:
        others = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
        raise UsageError(
            f"Cannot resume: {changed[0].env} task {changed[0].id!r}{others} changed since {run.folder} was made, so "
            "its stored episodes were scored by the old content. Restore it, or start a new run with another --out."
        )
