"""`agentr rl`: checks, the warm start, and an evaluation on either side of the training."""

import logging
from collections import Counter

from agentr.commands.runs import Config, Json, Overrides, run_for, searching_run
from agentr.config import Settings, load_settings
from agentr.errors import AgentRError, UsageError
from agentr.online_rl.credit.algorithms import method_of
from agentr.online_rl.history import History
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model
from agentr.samplers.backends import check_backend
from agentr.stages.evaluate import evaluate_iteration
from agentr.stages.warm_start import warm_start
from agentr.store.record import read_record, with_setting
from agentr.store.results import RlTrainResult, read_rl_train_result, write_result
from agentr.store.rl import RlFolder, copy_adapter, discard
from agentr.store.run import Run

log = logging.getLogger(__name__)
_PER_COMMAND = {"steps", "max_logprob_gap", "stop_on_collapse", "probe_every"}


def _check(settings: Settings) -> None:
    if settings.backend == "openai":
        raise UsageError(
            "--backend openai gives neither token ids nor a way to load adapters, so it cannot do RL. "
            "Use transformers, vllm or vllm-server."
        )
    check_backend(settings.actor, adapters=True)
    if settings.sampling.temperature == 0 or settings.sampling.top_p < 1:
        raise UsageError(
            "RL must sample from the very policy that it trains: set sampling.temperature above 0, and "
            "sampling.top_p to 1."
        )
    if settings.engine.int8:
        raise UsageError("RL must sample from the very weights that it trains: set engine.int8 to false.")
    method_of(settings.rl)


def _settings(config: Config, overrides: Overrides) -> Settings:
    """A run that has steps keeps each `rl` setting that this command leaves out, whatever today's default is."""
    settings = load_settings(config, overrides)
    run = Run(settings.out or f"{run_for(settings).folder}-{settings.rl.algorithm}")
    if RlFolder(run).steps():
        stored = read_record(run).settings.rl.model_dump(exclude=_PER_COMMAND)
        settings = load_settings(config, overrides, base={"rl": stored})
    elif not settings.eval.validate and "validate_every" not in settings.rl.model_fields_set:
        settings = with_setting(settings, "rl", "validate_every", 0)
    if not settings.rl.validate_every:  # so no task needs holding out
        settings = with_setting(settings, "eval", "validate", False)
    return settings.model_copy(update={"out": str(run.folder)})


async def run_rl(config: Config, overrides: Overrides) -> Json:
    settings = _settings(config, overrides)
    _check(settings)
    run = run_for(settings)
    if not RlFolder(run).folder.exists() and any(iteration.number for iteration in run.iterations()):
        raise UsageError(
            f"--out {run.folder} holds an Agent-R run. Choose a new folder, and pass this one as --adapter."
        )
    validates = bool(settings.rl.validate_every)
    async with searching_run(settings, evaluates=True, validates=validates) as (settings, run, actor, pools):
        result = await _train(actor, pools, settings, run)
    if result["failed_tasks"]:
        raise AgentRError(f"The run finished without {result['failed_tasks']} failed tasks; see {run.errors}.", result)
    return result


async def _train(actor: Model, pools: Environments, settings: Settings, run: Run) -> Json:
    folder, policy = RlFolder(run), actor.policy
    first, last = run.iteration(0), run.iteration(1)
    if folder.newest() > settings.rl.steps:
        raise UsageError(f"{run.folder} is past step {settings.rl.steps}. Pass --steps {folder.newest()} or more.")
    folder.folder.mkdir(exist_ok=True)
    unfinished = folder.newest() < settings.rl.steps and not History(run, folder.newest()).stopped(settings.rl)
    if unfinished and settings.server:
        await policy.check_servers()
    await warm_start(actor, pools, settings.warm_start_spec, first)
    before = await evaluate_iteration(policy, pools, settings, first)
    if unfinished:
        from agentr.online_rl.learner import learn

        discard(last.folder)  # it holds the end of a shorter run
        await learn(policy, pools, settings, run)
    done = folder.newest()
    history = History(run, done)
    best, stopped = history.best_step, history.stopped(settings.rl)
    kept = best if stopped and best is not None else done
    if last.train_report.exists() and read_rl_train_result(last).step != kept:
        discard(last.folder)
    write_result(last.train_report, RlTrainResult(algorithm=settings.rl.algorithm, step=kept))
    copy_adapter(folder.step(done) if kept == done else folder.best(kept), last.adapter)
    after = await evaluate_iteration(policy, pools, settings, last)
    warnings = [f"Step {step.iteration}: {text}" for step in history.steps for text in step.warnings]
    if best is not None and kept in history.validations and kept != best:
        better = f"that of step {best}" if best else "the one that RL started from"
        warnings.append(
            f"On validation tasks the last adapter is worse than {better}, which is in {folder.best(best)}. "
            "To evaluate or export that one, pass --iteration best."
        )
        log.warning("%s", warnings[-1])
    return {
        "run": run.as_typed(),
        "algorithm": settings.rl.algorithm,
        "steps": done,
        "before": before.as_json("episodes"),
        "after": after.as_json("episodes"),
        "adapter": run.as_typed(last.adapter),
        "best": None if best is None else _validation(history, best) | {"adapter": run.as_typed(folder.best(best))},
        "validations": [_validation(history, step) for step in history.validations],
        "starts": dict(sum((Counter(step.figures().get("starts", {})) for step in history.steps), Counter[str]())),
        "stopped": stopped,
        "warnings": warnings,
        "dropped": dict(sum((Counter(step.dropped) for step in history.steps), Counter())),
        "failed_tasks": before.failed_tasks + after.failed_tasks + sum(step.failed_tasks for step in history.steps),
    }


def _validation(history: History, step: int) -> Json:
    return {"step": step, "score": history.validations[step].score, "recovery": history.validations[step].recovery}
