"""`agentr self-train`: search, splice, train and evaluate, each time from the best adapter so far."""

import logging

from agentr.cluster.ray_search import executor_for
from agentr.commands.runs import (
    Config,
    Json,
    Overrides,
    run_for,
    searching_run,
)
from agentr.config import QUICKSTART, Settings, load_settings
from agentr.errors import AgentRError, UsageError
from agentr.runtime.adapters import iteration_before
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Policy
from agentr.runtime.tasks import limit_failures
from agentr.samplers.backends import check_backend
from agentr.stages.audit import audit_iteration
from agentr.stages.evaluate import evaluate_iteration
from agentr.stages.search import search
from agentr.stages.splice import judge_settings, require_samples, splice
from agentr.stages.train import train
from agentr.stages.validate import validate_iteration
from agentr.stages.warm_start import wants_warm_start, warm_start
from agentr.store.best import standings
from agentr.store.results import EvalResult, SpliceResult
from agentr.store.rl import RlFolder
from agentr.store.run import Iteration, Run

log = logging.getLogger(__name__)
_SHOWN = {
    "search": ("trees", "solved_tasks"),
    "splice": ("revision", "good", "guided_revision", "guided_good", "verdict", "revision_length"),
    "train": ("rows", "loss", "earlier_rows"),
}
_EVALUATED = (
    "score", "interval", "recovery", "recovery_interval", "tasks", "envs", "revision_from_failure",
    "revision_from_failure_interval", "invalid_share", "loops", "reflects_after_wrong", "reflects_after_right",
    "tokens_per_solved", "search",
)  # fmt: skip
_VALIDATED = {"score", "interval", "recovery", "recovery_interval", "tasks", "envs", "failed_tasks"}


async def run_self_train(config: Config, overrides: Overrides) -> Json:
    if config is None and not {"env", "model"} & overrides.keys():
        config = QUICKSTART
        log.info("No --config, --env or --model: running the quickstart (a 135M model on TextCraft's easy level).")
    settings = load_settings(config, overrides)
    if config == QUICKSTART:
        settings = settings.model_copy(update={"out": run_for(settings, QUICKSTART).as_typed()})
    check_backend(settings.actor, adapters=True)
    judge_settings(settings)
    run = run_for(settings)
    if RlFolder(run).folder.exists():
        raise UsageError(f"--out {run.folder} holds an RL run. Choose a new folder, and pass this one as --adapter.")
    async with searching_run(settings, evaluates=True) as (settings, run, policy, pools):
        if settings.server and not run.iteration(settings.iters).evaluation.exists():
            await policy.check_servers()
        validation = await pools.validation_tasks()
        if settings.iters:
            pools.warn_of_weak_validation(validation)
        rows: list[Json] = []
        try:
            for number in range(settings.iters + 1):
                iteration = run.iteration(number)
                evaluation = await _iterate(policy, pools, settings, iteration)
                if validation:
                    await validate_iteration(policy, pools, validation, settings, iteration)
                rows.append(_row(iteration, evaluation))
        except AgentRError as error:
            if error.exit_status == 1:
                error.result = _result(run, rows)
            raise
    result = _result(run, rows)
    if result["failed_tasks"]:
        raise AgentRError(f"The run finished without {result['failed_tasks']} failed tasks; see {run.errors}.", result)
    return result


async def _iterate(policy: Policy, pools: Environments, settings: Settings, iteration: Iteration) -> EvalResult:
    """One iteration of the method. Iteration 0 has only the warm start, if there is one."""
    if iteration.number == 0:
        if wants_warm_start(pools, settings.warm_start):
            await warm_start(policy, pools, settings, iteration)
    elif not iteration.adapter.exists():
        await collect_trees(policy, pools, settings, iteration)
        require_samples(await collect_samples(policy, pools, settings, iteration))
        await train(policy, settings, iteration)
    return await evaluate_iteration(policy, pools, settings, iteration)


async def collect_trees(policy: Policy, pools: Environments, settings: Settings, iteration: Iteration) -> None:
    """Search the iteration's tasks, and stop the run if too many failed."""
    tasks = await pools.train_tasks(iteration.number)
    searched = await search(policy, pools, tasks, settings, iteration, executor_for(settings))
    limit_failures(searched.as_json(), len(tasks), settings.max_failed, iteration.run)


async def collect_samples(
    policy: Policy, pools: Environments, settings: Settings, iteration: Iteration
) -> SpliceResult:
    """Splice the iteration's trees and audit the judge, and stop the run if too many failed."""
    spliced = await splice(policy, pools, settings, iteration)
    limit_failures(spliced.as_json(), spliced.trees, settings.max_failed, iteration.run)
    audit_iteration(iteration.run, iteration)
    return spliced


def _row(iteration: Iteration, evaluation: EvalResult) -> Json:
    figures = evaluation.as_json("episodes")
    row: Json = {"iteration": iteration.number, "failed_tasks": evaluation.failed_tasks}
    row |= {key: figures[key] for key in _EVALUATED}
    for line in iteration.run.read_metrics():
        if line.iteration == iteration.number and line.stage in _SHOWN:
            row |= {key: getattr(line, key) for key in _SHOWN[line.stage]}
        if line.iteration == iteration.number and line.stage in (*_SHOWN, "validation"):
            row["failed_tasks"] += line.failed_tasks
    return row | {"started_from": iteration_before(iteration).number if iteration.number else None}


def _result(run: Run, rows: list[Json]) -> Json:
    adapters = [run.iteration(row["iteration"]).adapter for row in rows]
    trained = [run.as_typed(adapter) for adapter in adapters if adapter.exists()]
    found = standings(run, before=len(rows))
    for row in rows:
        validation = found.validations.get(row["iteration"])
        figures = validation and {key: value for key, value in validation.as_json().items() if key in _VALIDATED}
        row |= {"validation": figures, "harm": found.harm.get(row["iteration"])}
    best = None if found.best is None else run.iteration(found.best).adapter
    return {
        "run": run.as_typed(),
        "iterations": rows,
        "adapter": trained[-1] if trained else None,
        "best": found.best,
        "best_adapter": run.as_typed(best) if best and best.exists() else None,
        "failed_tasks": sum(row["failed_tasks"] for row in rows),
    }
