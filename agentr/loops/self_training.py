"""The Agent-R loop: search, splice, train and evaluate, each time with the newest adapter."""

import logging
from typing import Any

from agentr.errors import AgentRError
from agentr.files import write_json
from agentr.loops.evaluating import evaluate_actor
from agentr.loops.runs import require_no_failures
from agentr.loops.searching import search_iteration
from agentr.loops.session import Session
from agentr.loops.splicing import require_samples, splice_iteration
from agentr.loops.training import train_iteration
from agentr.loops.warm_start import wants_warm_start, warm_start
from agentr.store.run import Iteration, Run, read_log
from agentr.store.versions import FORMAT, read_stored

log = logging.getLogger(__name__)
_SHOWN = {"search": ("trees", "solved_tasks"), "splice": ("revision", "good", "verdict"), "train": ("rows", "loss")}


async def self_train_run(session: Session, run: Run) -> dict[str, Any]:
    result: dict[str, Any] = {"run": str(run.folder), "iterations": [], "adapter": None, "failed_tasks": 0}
    if session.settings.server and not run.iteration(session.settings.iters).evaluation.exists():
        await session.check_servers()
    try:
        for number in range(session.settings.iters + 1):
            iteration = run.iteration(number)
            if number == 0 and wants_warm_start(session):
                await warm_start(session, iteration)
            elif number > 0 and not iteration.adapter.exists():
                await _improve(session, run, iteration)
            row = _row(run, iteration, await _evaluate(session, run, iteration))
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


async def _improve(session: Session, run: Run, iteration: Iteration) -> None:
    searched = await search_iteration(session, iteration)
    _limit_failures(session, run, searched, searched["trees"] + searched["failed_tasks"])
    spliced = await splice_iteration(session, iteration)
    _limit_failures(session, run, spliced, spliced["trees"])
    require_samples(spliced)
    await train_iteration(session, iteration)


def _limit_failures(session: Session, run: Run, report: dict[str, Any], tasks: int) -> None:
    failed = report["failed_tasks"]
    if failed == tasks or failed > session.settings.max_failed * tasks:
        require_no_failures(report, run, "Run it again to retry them, or raise max_failed to go on without them.")


async def _evaluate(session: Session, run: Run, iteration: Iteration) -> dict[str, Any]:
    if iteration.evaluation.exists() and not (stored := read_stored(iteration.evaluation))["failed_tasks"]:
        return stored
    report = await evaluate_actor(session, session.actor_before(iteration.number + 1), iteration.number)
    _limit_failures(session, run, report, report["tasks"] + report["failed_tasks"])
    run.record_metrics(iteration.number, "eval", {key: value for key, value in report.items() if key != "episodes"})
    write_json(iteration.evaluation, {"format": FORMAT, **report})
    recovery = "" if report["recovery"] is None else f", recovery {report['recovery']:.2f}"
    log.info("Iteration %d: score %.2f%s.", iteration.number, report["score"], recovery)
    return report


def _row(run: Run, iteration: Iteration, evaluation: dict[str, Any]) -> dict[str, Any]:
    row = {"iteration": iteration.number, "failed_tasks": evaluation["failed_tasks"]}
    row |= {key: evaluation[key] for key in ("score", "interval", "recovery", "recovery_interval", "tasks", "envs")}
    for line in read_log(run.metrics):
        if line["iteration"] == iteration.number and line["stage"] in _SHOWN:
            row |= {key: line[key] for key in _SHOWN[line["stage"]]}
            row["failed_tasks"] += line.get("failed_tasks", 0)
    return row
