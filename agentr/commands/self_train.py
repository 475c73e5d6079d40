"""`agentr self-train`: search, splice, train and evaluate, each time from the best adapter so far."""

from agentr.commands.adapters import iteration_before
from agentr.commands.runs import Config, Json, Overrides, quickstart_by_default, run_for, searching_run
from agentr.config import load_settings
from agentr.errors import AgentRError, UsageError
from agentr.loop import Scored, self_train
from agentr.runtime.roles import check_judge
from agentr.samplers.backends import check_backend
from agentr.store.best import standings
from agentr.store.plan import read_plan
from agentr.store.rl import RlFolder
from agentr.store.run import Run

_SHOWN = {
    "search": ("trees", "solved_tasks"),
    "splice": (
        *("revision", "correction", "good", "verdict", "revision_length"),
        *("guided_revision", "guided_good", "hindsight", "grafts"),
    ),
    "train": ("rows", "loss", "earlier_rows"),
}
_EVALUATED = (
    "score", "interval", "recovery", "recovery_interval", "tasks", "envs", "revision_from_failure",
    "revision_from_failure_interval", "invalid_share", "loops", "reflects_after_wrong", "reflects_after_right",
    "tokens_per_solved", "search",
)  # fmt: skip
_VALIDATED = {"score", "interval", "recovery", "recovery_interval", "tasks", "envs", "failed_tasks"}


async def run_self_train(config: Config, overrides: Overrides) -> Json:
    config, name = quickstart_by_default(config, overrides)
    settings = load_settings(config, overrides)
    check_backend(settings.actor, adapters=True)
    check_judge(settings.splice_spec)
    run = run_for(settings, name)
    if RlFolder(run).folder.exists():
        raise UsageError(f"--out {run.folder} holds an RL run. Choose a new folder, and pass this one as --adapter.")
    async with searching_run(settings, evaluates=True, name=name) as (settings, run, actor, envs):
        if settings.server and not run.iteration(settings.iters).evaluation.exists():
            await actor.policy.check_servers()
        if settings.iters:
            await envs.warn_of_weak_validation()
        rows: list[Json] = []
        try:
            async for scored in self_train(actor, envs, settings, run):
                rows.append(_row(scored))
        except AgentRError as error:
            if error.exit_status == 1:
                error.result = _result(run, rows)
            raise
    result = _result(run, rows)
    if result["failed_tasks"]:
        raise AgentRError(f"The run finished without {result['failed_tasks']} failed tasks; see {run.errors}.", result)
    return result


def _row(scored: Scored) -> Json:
    """Gather one iteration's line of the result."""
    iteration, evaluation, validation = scored
    figures = evaluation.as_json("episodes")
    row: Json = {"iteration": iteration.number, "failed_tasks": evaluation.failed_tasks}
    row |= {key: figures[key] for key in _EVALUATED}
    for line in iteration.run.read_metrics():
        if line.iteration == iteration.number and line.stage in _SHOWN:
            row |= {key: getattr(line, key) for key in _SHOWN[line.stage]}
        if line.iteration == iteration.number and line.stage in (*_SHOWN, "validation"):
            row["failed_tasks"] += line.failed_tasks
    row |= {"started_from": None, "validation": None}
    if iteration.number:
        row["started_from"] = iteration_before(iteration).number
    if validation:
        row["validation"] = {key: value for key, value in validation.as_json("episodes").items() if key in _VALIDATED}
    return row


def _result(run: Run, rows: list[Json]) -> Json:
    adapters = {row["iteration"]: run.iteration(row["iteration"]).adapter for row in rows}
    trained = {number: run.as_typed(adapter) for number, adapter in adapters.items() if adapter.exists()}
    last = trained.get(max(trained, default=None))
    found, plan = standings(run, before=len(rows)), read_plan(run)
    return {
        "run": run.as_typed(),
        "iterations": [row | {"harm": found.harm.get(row["iteration"])} for row in rows],
        "adapter": last if found.best is None else trained.get(found.best),
        "last_adapter": last,
        "best": found.best,
        "best_adapter": trained.get(found.best),
        "plan": plan and plan.model_dump(),
        "failed_tasks": sum(row["failed_tasks"] for row in rows),
    }
