"""Which tasks a command works on."""

import logging
from collections import Counter
from pathlib import Path

from agentr.config import TaskChoice
from agentr.envs.pool import EnvPool
from agentr.errors import AgentRError, UsageError
from agentr.readers.tasks import read_task_ids
from agentr.seeds import shuffled

log = logging.getLogger(__name__)
_CARVED_SHARE = 0.1


async def split_tasks(pool: EnvPool, split: str, *, validating: bool = False) -> list[str]:
    """A split's ids. While `validating`, an environment without a validation split gives up a tenth of train."""
    if split != "test" and (validating or split == "validation") and not await _has_validation(pool):
        train = await _listed(pool, "train")
        held = set(shuffled(train, "validation")[: max(1, round(len(train) * _CARVED_SHARE))])
        return [task for task in train if (task in held) == (split == "validation")]
    return await _listed(pool, split)


async def _listed(pool: EnvPool, split: str) -> list[str]:
    tasks = await pool.tasks(split)
    distinct = list(dict.fromkeys(tasks))
    if len(distinct) < len(tasks):
        log.warning("%s lists %d %s tasks twice; each is used once.", pool.name, len(tasks) - len(distinct), split)
    return distinct


async def _has_validation(pool: EnvPool) -> bool:
    """Many classes answer an unknown split with their train or test ids."""
    try:
        validation = set(await pool.tasks("validation"))
    except AgentRError:
        return False
    return bool(validation) and validation.isdisjoint([*await pool.tasks("train"), *await pool.tasks("test")])


async def choose_tasks(
    pool: EnvPool, split: str, choice: TaskChoice | None, seed: object, *, validating: bool = False, window: int = 0
) -> list[str]:
    """All of a split, a seeded draw of N (the next N for each `window`), or the ids in a file."""
    if isinstance(choice, str):
        return await _from_file(pool, Path(choice))
    tasks = await split_tasks(pool, split, validating=validating)
    if not tasks:
        raise UsageError(f"{pool.name} has no {split} tasks with these settings.")
    if choice is None:
        return tasks
    if choice < 1:
        raise UsageError(f"--tasks must be at least 1, not {choice}.")
    if choice > len(tasks) and window == 0:
        log.warning("%s has only %d %s tasks, not %d; all are used.", pool.name, len(tasks), split, choice)
    order = shuffled(tasks, seed, "tasks", pool.name, split)
    return [order[(window * choice + index) % len(order)] for index in range(min(choice, len(order)))]


async def _from_file(pool: EnvPool, path: Path) -> list[str]:
    if not path.is_file():
        raise UsageError(f"--tasks {path}: neither a number nor a file.")
    notes: Counter[str] = Counter()
    named = read_task_ids(path, notes)
    try:
        tasks = await known_tasks(pool, named)
    except UsageError as error:
        raise UsageError(f"--tasks {path}: {error}") from error
    distinct = list(dict.fromkeys(tasks))
    notes["ids that name one task"] += len(tasks) - len(distinct)
    for note, count in (+notes).items():
        log.warning("%s: %s (%d).", path, note, count)
    return distinct


async def known_tasks(pool: EnvPool, names: list[str]) -> list[str]:
    """The environment's own ids for the tasks that a user named."""
    if pool.offers("resolve_task"):
        return [await pool.resolve(name) for name in names]
    known = [*await pool.tasks("train"), *await pool.tasks("test")]
    if await _has_validation(pool):
        known += await pool.tasks("validation")
    spellings = {task.casefold(): task for task in known} | {task: task for task in known}
    tasks = []
    for name in names:
        if (task := spellings.get(name) or spellings.get(name.casefold())) is None:
            raise UsageError(f"{pool.name} has no task {name!r}. Its ids look like {', '.join(map(repr, known[:3]))}.")
        tasks.append(task)
    return tasks
