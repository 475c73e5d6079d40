"""Which tasks a command works on."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from agentr.config import TaskChoice
from agentr.envs.contract import Hooks
from agentr.envs.pool import EnvPool
from agentr.errors import AgentRError, UsageError
from agentr.importers.tasks import read_task_ids
from agentr.seeds import share_of, shuffled

log = logging.getLogger(__name__)
_SURROGATE = re.compile("[\\ud800-\\udfff]")
_CARVED_SHARE = 0.1
_MIN_CARVED = 4
MIN_TASKS_TO_CARVE = 16  # with fewer, validation would take too many of them from training


async def hold_out(pool: EnvPool, choice: TaskChoice | None, *, required: bool) -> None:
    """Set a run's validation tasks aside, so that no list of training tasks holds one from now on.

    They are the environment's own validation split, or else a tenth of its training tasks. Unless that tenth is
    `required`, it has enough tasks to choose by or none, and it spares the tasks in the file `choice` where it can.
    """
    pool.held_out = []
    if await _has_validation(pool):
        pool.held_out = await _listed(pool, "validation")
        return
    train = await _listed(pool, "train")
    if required:
        pool.held_out = _carved(pool, train, 1)
    elif len(train) >= MIN_TASKS_TO_CARVE:
        named = await _from_file(pool, Path(choice)) if isinstance(choice, str) else []
        pool.held_out = _carved(pool, train, _MIN_CARVED, spared=set(named))
        log.info("%s holds out %d of its %d training tasks for validation.", pool.name, len(pool.held_out), len(train))


def _carved(pool: EnvPool, train: list[str], at_least: int, spared: Collection[str] = ()) -> list[str]:
    """Draw a tenth. In a task file each id decides for itself, and the nearest ones make up too small a number."""
    if pool.carves_by_rank:
        order, count = shuffled(train, "validation"), round(len(train) * _CARVED_SHARE)
    else:
        places = {task: share_of("validation", task) for task in train}
        order = sorted(train, key=places.__getitem__)
        count = min(sum(place < _CARVED_SHARE for place in places.values()), len(train) - 1)
    held = set(sorted(order, key=spared.__contains__)[: max(at_least, count)])
    return [task for task in train if task in held]


async def split_tasks(pool: EnvPool, split: str, *, validating: bool = False) -> list[str]:
    """List a split's ids. The training split never holds the tasks that were held out.

    If none were, an environment without a validation split gives up a tenth of train while `validating`.
    """
    held = pool.held_out
    if not held and split != "test" and (validating or split == "validation") and not await _has_validation(pool):
        held = _carved(pool, await _listed(pool, "train"), 1)
    if held and split == "validation":
        return list(held)
    tasks = await _listed(pool, split)
    if split != "train":
        return tasks
    excluded = pool.evaluated.union(held)
    return [task for task in tasks if task not in excluded]


async def _listed(pool: EnvPool, split: str) -> list[str]:
    tasks = await pool.tasks(split)
    if unfit := next((task for task in tasks if _SURROGATE.search(task)), None):
        raise UsageError(
            f"{pool.name} has the task id {unfit!a}, which is not valid Unicode. If it comes from a file's name, "
            "rename that file in UTF-8."
        )
    distinct = list(dict.fromkeys(tasks))
    if len(distinct) < len(tasks):
        _warn(pool, f"{pool.name} lists {len(tasks) - len(distinct)} {split} tasks twice; each is used once.")
    return distinct


async def _has_validation(pool: EnvPool) -> bool:
    """Whether there is a true validation split. Many classes answer an unknown split with their train or test ids."""
    try:
        validation = set(await pool.tasks("validation"))
    except AgentRError:
        return False
    return bool(validation) and validation.isdisjoint([*await pool.tasks("train"), *await pool.tasks("test")])


async def choose_tasks(
    pool: EnvPool, split: str, choice: TaskChoice | None, seed: object, *, validating: bool = False, window: int = 0
) -> list[str]:
    """Choose all of a split, a seeded draw of N (the next N for each `window`), or the ids in a file."""
    if isinstance(choice, str):
        named = await _from_file(pool, Path(choice))
        if split == "train":
            return _without_held_out(pool, named, choice)
        return named
    tasks = await split_tasks(pool, split, validating=validating)
    if not tasks:
        raise UsageError(f"{pool.name} has no {split} tasks with these settings.")
    if choice is None:
        return tasks
    if choice < 1:
        raise UsageError(f"--tasks must be at least 1, not {choice}.")
    if choice > len(tasks) and window == 0:
        _warn(pool, f"{pool.name} has only {len(tasks)} {split} tasks, not {choice}; all are used.")
    order = shuffled(tasks, seed, "tasks", pool.name, split)
    return [order[(window * choice + index) % len(order)] for index in range(min(choice, len(order)))]


def _without_held_out(pool: EnvPool, named: list[str], file: str) -> list[str]:
    named = [task for task in named if task not in pool.evaluated]
    held = set(pool.held_out)
    kept = [task for task in named if task not in held]
    remedy = "To train on them, turn validation off with --set eval.validate=false."
    if not kept:
        raise UsageError(f"--tasks {file} names only validation tasks, which are never trained on. {remedy}")
    if len(kept) < len(named):
        _warn(pool, f"{file}: {len(named) - len(kept)} are validation tasks, and are left out. {remedy}")
    return kept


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
        _warn(pool, f"{path}: {note} ({count}).")
    return distinct


async def known_tasks(pool: EnvPool, names: list[str]) -> list[str]:
    """Return the environment's own ids for the tasks that a user named."""
    if pool.offers(Hooks.resolve_task):
        return [await _resolved(pool, name) for name in names]
    known = [*await pool.tasks("train"), *await pool.tasks("test")]
    if await _has_validation(pool):
        known += await pool.tasks("validation")
    spellings = {_folded(task): task for task in known} | {task: task for task in known}
    tasks = []
    for name in names:
        if (task := spellings.get(name) or spellings.get(_folded(name))) is None:
            raise UsageError(f"{pool.name} has no task {name!r}. Its ids look like {', '.join(map(repr, known[:3]))}.")
        tasks.append(task)
    return tasks


def _warn(pool: EnvPool, warning: str) -> None:
    """Warn once. A command chooses its tasks several times, to check them and to play them."""
    if warning not in pool.warned:
        pool.warned.add(warning)
        log.warning("%s", warning)


def _folded(task: str) -> str:
    """Fold letter case and accents, since an accent may be typed as one character or as two."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", task).casefold())


async def _resolved(pool: EnvPool, name: str) -> str:
    try:
        return await pool.resolve(name)
    except UsageError:
        for spelling in sorted({unicodedata.normalize(form, name) for form in ("NFC", "NFD")} - {name}):
            with suppress(UsageError):
                return await pool.resolve(spelling)
        raise
