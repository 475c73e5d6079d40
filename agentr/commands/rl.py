"""`agentr rl`: checks, the warm start, and an evaluation on either side of the training."""

import logging
from collections import Counter
from collections.abc import Iterable

from agentr.commands.runs import Config, Json, Overrides, run_for, searching_run
from agentr.config import Rl, Settings, load_settings
from agentr.errors import AgentRError, UsageError
from agentr.online_rl.credit.algorithms import method_of
from agentr.online_rl.history import History
from agentr.online_rl.starts import trees_of
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model
from agentr.samplers.backends import check_backend
from agentr.stages.evaluate import evaluate_iteration
from agentr.stages.warm_start import warm_start
from agentr.store.best import named_iteration
from agentr.store.record import read_record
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
    """Load the settings. A run that has steps keeps each `rl` setting that this command leaves out."""
    settings = load_settings(config, overrides)
    run = Run(settings.out or f"{run_for(settings).folder}-{settings.rl.algorithm}")
    if RlFolder(run).steps():
        stored = read_record(run).settings.rl.model_dump(exclude=_PER_COMMAND)
        settings = load_settings(config, overrides, base={"rl": stored})
    elif not settings.eval.validate and "validate_every" not in settings.rl.model_fields_set:
        settings = settings.model_copy(update={"rl": settings.rl.model_copy(update={"validate_every": 0})})
    if not settings.rl.validate_every:  # so no task needs holding out
        settings = settings.model_copy(update={"eval": settings.eval.model_copy(update={"validate": False})})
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
    async with searching_run(settings, evaluates=True, validates=validates) as (settings, run, actor, envs):
        result = await _train(actor, envs, settings, run)
    if result["failed_tasks"]:
        raise AgentRError(f"The run finished without {result['failed_tasks']} failed tasks; see {run.errors}.", result)
    return result


async def _train(actor: Model, envs: Environments, settings: Settings, run: Run) -> Json:
    rl, folder = settings.rl, RlFolder(run)
    first, last = run.iteration(0), run.iteration(1)
    if folder.newest() > rl.steps:
        raise UsageError(f"{run.folder} is past step {rl.steps}. Pass --steps {folder.newest()} or more.")
    folder.folder.mkdir(exist_ok=True)
    unfinished = folder.newest() < rl.steps and not History(run, folder.newest()).stopped(rl)
    if unfinished and settings.server:
        await actor.policy.check_servers()
    start = await warm_start(actor, envs, settings.warm_start_spec, first)
    before = await evaluate_iteration(start, envs, settings.eval, first, starting=start, search=settings.search)
    if unfinished:
        from agentr.online_rl.learner import learn

        discard(last.folder)  # it holds the end of a shorter run
        await learn(start, envs, rl, run, trees_of(settings.adapter))
    history = History(run, folder.newest())
    kept = _keep_adapter(run, rl, history)
    trained = start.with_adapter(last.adapter)
    after = await evaluate_iteration(trained, envs, settings.eval, last, starting=start, search=settings.search)
    return _result(run, rl, history, kept) | {
        "before": before.as_json("episodes"),
        "after": after.as_json("episodes"),
        "failed_tasks": before.failed_tasks + after.failed_tasks + sum(step.failed_tasks for step in history.steps),
    }


def _keep_adapter(run: Run, rl: Rl, history: History) -> int:
    """Copy the last step's adapter to iteration 1, or the best one if the run collapsed. Return its step."""
    folder, last = RlFolder(run), run.iteration(1)
    step, best = folder.newest(), folder.best_step()
    adapter = folder.step(step)
    if best and history.stopped(rl):
        step, adapter = best.step, best.adapter
    if last.train_report.exists() and read_rl_train_result(last).step != step:
        discard(last.folder)
    write_result(last.train_report, RlTrainResult(algorithm=rl.algorithm, step=step))
    copy_adapter(adapter, last.adapter)
    return step


def _result(run: Run, rl: Rl, history: History, kept: int) -> Json:
    folder = RlFolder(run)
    best = folder.best_step()
    validations = {
        step: {"step": step, "score": line.score, "recovery": line.recovery}
        for step, line in history.validations.items()
    }
    warnings = [f"Step {step.iteration}: {text}" for step in history.steps for text in step.warnings]
    of_best = None
    if best and best.step in validations:
        of_best = validations[best.step] | {"adapter": run.as_typed(best.adapter)}
    if best and kept in validations and kept != best.step:
        better = f"that of step {best.step}" if best.step else "the one that RL started from"
        warnings.append(f"On validation tasks the last adapter is worse than {better}, so that one is advised.")
        log.info("%s", warnings[-1])
    advised = named_iteration(run).adapter
    return {
        "run": run.as_typed(),
        "algorithm": rl.algorithm,
        "steps": folder.newest(),
        "adapter": run.as_typed(advised) if advised.exists() else None,
        "last_adapter": run.as_typed(run.iteration(1).adapter),
        "best": of_best,
        "validations": list(validations.values()),
        "starts": _total(step.figures().get("starts", {}) for step in history.steps),
        "stopped": history.stopped(rl),
        "warnings": warnings,
        "dropped": _total(step.dropped for step in history.steps),
    }


def _total(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()))
