"""The Agent-R loop: search, splice, train and evaluate, each time with the newest adapter."""

from typing import Any

from agentr.errors import AgentRError, UsageError
from agentr.runtime.session import Session
from agentr.stages.audit import audit_iteration
from agentr.stages.evaluate import evaluate_iteration, limit_failures
from agentr.stages.search import search_iteration
from agentr.stages.splice import require_samples, splice_iteration
from agentr.stages.train import train_iteration
from agentr.stages.warm_start import wants_warm_start, warm_start
from agentr.store.rl import RlFolder
from agentr.store.run import Iteration, Run, read_log

_SHOWN = {
    "search": ("trees", "solved_tasks"),
    "splice": ("revision", "good", "verdict", "revision_length"),
    "train": ("rows", "loss"),
}
_EVALUATED = (
    "score", "interval", "recovery", "recovery_interval", "tasks", "envs", "revision_from_failure",
    "revision_from_failure_interval", "invalid_share", "loops", "reflects_after_wrong", "reflects_after_right",
    "tokens_per_solved", "search",
)  # fmt: skip


async def self_train_run(session: Session, run: Run) -> dict[str, Any]:
    if RlFolder(run).folder.exists():
        raise UsageError(f"--out {run.folder} holds an RL run. Choose a new folder, and pass this one as --adapter.")
    result: dict[str, Any] = {"run": str(run.folder), "iterations": [], "adapter": None, "failed_tasks": 0}
    if session.settings.server and not run.iteration(session.settings.iters).evaluation.exists():
        await session.check_servers()
    try:
        for number in range(session.settings.iters + 1):
            iteration = run.iteration(number)
            if number == 0 and wants_warm_start(session):
                await warm_start(session, iteration)
            elif number > 0 and not iteration.adapter.exists():
                require_samples(await gather_samples(session, run, iteration))
                await train_iteration(session, iteration)
            row = _row(run, iteration, await evaluate_iteration(session, run, iteration))
            result["iterations"].append(row)
            result["failed_tasks"] += row["failed_tasks"]
            if iteration.adapter.exists():
                result["adapter"] = str(iteration.adapter)
    except AgentRError as error:
        if error.exit_status == 1:
            error.result = result
        raise
    if result["failed_tasks"]:
        raise AgentRError(f"The run finished without {result['failed_tasks']} failed tasks; see {run.errors}.", result)
    return result


async def gather_samples(session: Session, run: Run, iteration: Iteration) -> dict[str, Any]:
    """Search and splice, as far as that is still to do."""
    searched = await search_iteration(session, iteration)
    limit_failures(session, run, searched, searched["trees"] + searched["failed_tasks"])
    spliced = await splice_iteration(session, iteration)
    limit_failures(session, run, spliced, spliced["trees"])
    audit_iteration(run, iteration)
    return spliced


def _row(run: Run, iteration: Iteration, evaluation: dict[str, Any]) -> dict[str, Any]:
    row = {"iteration": iteration.number, "failed_tasks": evaluation["failed_tasks"]}
    row |= {key: evaluation.get(key) for key in _EVALUATED}
    for line in read_log(run.metrics):
        if line["iteration"] == iteration.number and line["stage"] in _SHOWN:
            row |= {key: line.get(key) for key in _SHOWN[line["stage"]]}
            row["failed_tasks"] += line.get("failed_tasks", 0)
    return row
