"""Checks, the warm start, and an evaluation on either side of the training."""

from collections import Counter
from typing import Any

from agentr.commands.method import Config, Overrides, Result
from agentr.commands.runs import run_for, searching_run
from agentr.config import Settings, load_settings
from agentr.errors import AgentRError, UsageError
from agentr.files import write_json
from agentr.online_rl.credit.algorithms import method_of
from agentr.online_rl.history import History
from agentr.runtime.session import Session
from agentr.samplers.backends import check_backend
from agentr.stages.evaluate import evaluate_iteration
from agentr.stages.warm_start import wants_warm_start, warm_start
from agentr.store.rl import RlFolder, copy_adapter, discard
from agentr.store.run import Run
from agentr.versions import FORMAT, read_stored


def _check(settings: Settings) -> None:
    if settings.backend == "openai":
        raise UsageError(
            "--backend openai gives neither token ids nor a way to load adapters, so it cannot do RL. "
            "Use transformers, vllm or vllm-server."
        )
    check_backend(settings, adapters=True)
    if settings.sampling.temperature == 0 or settings.sampling.top_p < 1:
        raise UsageError(
            "RL must sample from the very policy that it trains: set sampling.temperature above 0, and "
            "sampling.top_p to 1."
        )
    method_of(settings.rl)


async def rl(config: Config, overrides: Overrides) -> Result:
    settings = load_settings(config, overrides)
    _check(settings)
    if settings.out is None:
        settings = settings.model_copy(update={"out": f"{run_for(settings).folder}-{settings.rl.algorithm}"})
    run = run_for(settings)
    if not RlFolder(run).folder.exists() and any(iteration.number for iteration in run.iterations()):
        raise UsageError(
            f"--out {run.folder} holds an Agent-R run. Choose a new folder, and pass this one as --adapter."
        )
    async with searching_run(settings, evaluates=True) as (session, run):
        result = await _train(session, run)
    if result["failed_tasks"]:
        raise AgentRError(f"The run finished without {result['failed_tasks']} failed tasks; see {run.errors}.", result)
    return result


async def _train(session: Session, run: Run) -> Result:
    settings, folder = session.settings, RlFolder(run)
    first, last = run.iteration(0), run.iteration(1)
    if folder.newest() > settings.rl.steps:
        raise UsageError(f"{run.folder} is past step {settings.rl.steps}. Pass --steps {folder.newest()} or more.")
    folder.folder.mkdir(exist_ok=True)
    unfinished = folder.newest() < settings.rl.steps and not History(run, folder.newest()).stopped(settings.rl)
    if unfinished and settings.server:
        await session.check_servers()
    if wants_warm_start(session):
        await warm_start(session, first)
    before = await evaluate_iteration(session, run, first)
    if unfinished:
        from agentr.online_rl.learner import learn

        discard(last.folder)  # it holds the end of a shorter run
        await learn(session, run)
    done = folder.newest()
    history = History(run, done)
    best, stopped = history.best_step, history.stopped(settings.rl)
    kept = best if stopped and best else done
    if last.train_report.exists() and read_stored(last.train_report)["step"] != kept:
        discard(last.folder)
    write_json(last.train_report, {"format": FORMAT, "algorithm": settings.rl.algorithm, "step": kept}, indent=True)
    copy_adapter(folder.step(done) if kept == done else folder.best(kept), last.adapter)
    after = await evaluate_iteration(session, run, last)
    return {
        "run": str(run.folder),
        "algorithm": settings.rl.algorithm,
        "steps": done,
        "before": _without_episodes(before),
        "after": _without_episodes(after),
        "adapter": str(last.adapter),
        "best": best and {"step": best, "score": history.validations[best], "adapter": str(folder.best(best))},
        "stopped": stopped,
        "warnings": [f"Step {step['iteration']}: {text}" for step in history.steps for text in step["warnings"]],
        "dropped": dict(sum((Counter(step["dropped"]) for step in history.steps), Counter())),
        "failed_tasks": sum(each["failed_tasks"] for each in (before, after, *history.steps)),
    }


def _without_episodes(report: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in report.items() if key not in ("episodes", "format")}
