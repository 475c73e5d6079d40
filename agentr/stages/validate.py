"""Score an actor on validation tasks, so that a run can go on from its best one."""

import logging
from collections.abc import Sequence
from pathlib import Path

from agentr.config import Eval
from agentr.runtime.conditions import conditions_of
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model
from agentr.runtime.tasks import limit_failures
from agentr.stages.evaluate import evaluate
from agentr.store.best import standings
from agentr.store.evaluations import write_evaluation
from agentr.store.played import PLAYING
from agentr.store.results import EvalResult, read_eval_result, read_validation
from agentr.store.run import Iteration
from agentr.types import Task

log = logging.getLogger(__name__)
_FOR_CHOOSING = {"split": "validation", "from_failure": False, "failures": None, "search": False}


async def validate(
    actor: Model,
    envs: Environments,
    tasks: Sequence[Task],
    settings: Eval,
    folder: Iteration,
    playing: Path | None = None,
) -> EvalResult:
    """Play only what the leaderboard ranks by, for an iteration of self-training or a step of RL."""
    choosing = settings.model_copy(update=_FOR_CHOOSING)
    result = await evaluate(actor, envs, tasks, choosing, playing=playing, folder=folder, stage="validation")
    limit_failures(result.as_json(), len(tasks), envs.runner.max_failed, folder.run)
    return result


async def validate_iteration(
    actor: Model, envs: Environments, tasks: Sequence[Task], settings: Eval, folder: Iteration
) -> EvalResult | None:
    """Validate an iteration's actor after its evaluation, and store the result. Without tasks, return None.

    Failed tasks are tried again only until the next iteration has begun, since its start rests on this result.
    """
    run, number = folder.run, folder.number
    if not tasks:
        return None
    if folder.validation.exists():
        stored = read_validation(folder)
        if not stored.failed_tasks or run.iteration(number + 1).folder.exists():
            return stored
    evaluated_on_them = settings.split == "validation"
    if evaluated_on_them:
        result = read_eval_result(folder)
    else:
        result = await validate(actor, envs, tasks, settings, folder, folder.folder / PLAYING)
        run.record_metrics(number, "validation", result.as_json("episodes"))
    write_evaluation(folder.validation, result, await conditions_of(envs, tasks))
    harm = standings(run, before=number + 1).harm
    if number in harm:
        log.warning("%s Any further iteration starts from that one.", harm[number])
    elif not evaluated_on_them:
        log.info("Iteration %d is the best so far, with a validation score of %.2f.", number, result.score)
    return result
