"""The tasks on which a run chooses its best adapter. They are set aside before anything is searched or trained.

Validation tasks are never searched or demonstrated. They are left out of a `--tasks` file, and so are rows of
`warm_start.data` that name one. With `eval.split = "validation"`, the evaluation itself is used.
"""

import logging

from agentr.config import Settings
from agentr.envs.splits import MIN_TASKS_TO_CARVE, hold_out
from agentr.runtime.environments import Pools, eval_tasks
from agentr.seeds import shuffled
from agentr.types import Task

log = logging.getLogger(__name__)
_FEW_TASKS = 10


async def hold_out_validation(pools: Pools, settings: Settings, *, required: bool = False) -> None:
    """With `required`, the command validates whatever `eval.validate` says, on however few tasks."""
    required = required or settings.eval.split == "validation"
    if required or settings.eval.validate:
        for name, pool in pools.items():
            choice = settings.tasks.get(name) if isinstance(settings.tasks, dict) else settings.tasks
            await hold_out(pool, choice, required=required)


async def validation_tasks(pools: Pools, settings: Settings) -> list[Task]:
    """They are the same for every seed. With none, the run does not validate."""
    if not settings.eval.validate:
        return []
    if settings.eval.split == "validation":
        return await eval_tasks(pools, settings)
    tasks = [
        Task(name, id)
        for name, pool in pools.items()
        for id in shuffled(pool.held_out, "validation", name)[: settings.eval.validation_tasks]
    ]
    if not settings.iters:
        return tasks
    if lacking := [name for name, pool in pools.items() if not pool.held_out]:
        log.warning(
            "%s has too few tasks to validate on, so %s. Give it a validation split, or %d training tasks or more.",
            " and ".join(lacking),
            "harm there goes unnoticed" if tasks else "each iteration starts from the newest adapter, even a worse one",
            MIN_TASKS_TO_CARVE,
        )
    elif len(tasks) < _FEW_TASKS:
        log.info("With only %d validation tasks, chance has a part in which iteration is the best.", len(tasks))
    return tasks
