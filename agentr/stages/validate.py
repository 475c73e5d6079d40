"""Score an iteration's actor on validation tasks, so that the next iteration can start from the best one."""

import logging
from collections.abc import Sequence

from agentr.config import Settings
from agentr.runtime.adapters import adapter_after
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Policy
from agentr.runtime.tasks import limit_failures
from agentr.stages.evaluate import evaluate
from agentr.store.best import standings
from agentr.store.results import EvalResult, read_eval_result, read_validation, write_result
from agentr.store.run import Iteration
from agentr.types import Task

log = logging.getLogger(__name__)
_FOR_CHOOSING = {"split": "validation", "from_failure": False, "failures": None, "search": False}


async def validate_iteration(
    policy: Policy, pools: Environments, tasks: Sequence[Task], settings: Settings, iteration: Iteration
) -> EvalResult:
    """The stored validation, made if it is missing. It follows the iteration's evaluation.

    Failed tasks are tried again only until the next iteration has begun, since its start rests on this result.
    """
    run, number = iteration.run, iteration.number
    if iteration.validation.exists():
        stored = read_validation(iteration)
        if not stored.failed_tasks or run.iteration(number + 1).folder.exists():
            return stored
    if settings.eval.split == "validation":
        result, played_here = read_eval_result(iteration), False
    else:
        choosing = settings.model_copy(update={"eval": settings.eval.model_copy(update=_FOR_CHOOSING)})
        adapter, played_here = adapter_after(iteration, settings), True
        result = await evaluate(policy, pools, tasks, choosing, adapter, run=run, iteration=number, stage="validation")
        limit_failures(result.as_json(), len(tasks), settings.max_failed, run)
    if played_here:
        run.record_metrics(number, "validation", result.as_json("episodes"))
    write_result(iteration.validation, result, indent=False)
    found = standings(run, before=number + 1)
    if number in found.harm:
        log.warning("%s Any further iteration starts from that one.", found.harm[number])
    elif played_here:
        log.info("Iteration %d is the best so far, with a validation score of %.2f.", number, result.score)
    return result
