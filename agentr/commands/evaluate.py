"""`agentr eval`: score a model or an adapter on held-out tasks, alone or against another."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

from agentr.commands.adapters import adapter_of, given_adapter, has_adapters, run_of
from agentr.commands.against import StoredResult
from agentr.commands.runs import (
    Config,
    Json,
    Overrides,
    note_withheld,
    portable,
    settings_of,
    wanted_record,
)
from agentr.config import Settings, load_settings
from agentr.errors import UsageError
from agentr.evaluation.breakdown import breakdown, task_values
from agentr.evaluation.differences import compare_actors
from agentr.model.source import adapter_config
from agentr.runtime.budget import metering
from agentr.runtime.conditions import conditions_of, first_change
from agentr.runtime.environments import Environments, open_environments
from agentr.runtime.policy import Model, open_policy
from agentr.runtime.run_tasks import keep_splits, without_trained
from agentr.runtime.tasks import require_no_failures
from agentr.samplers.backends import check_backend
from agentr.stages.evaluate import evaluate
from agentr.store.best import BEST, LAST, named_iteration
from agentr.store.evaluations import (
    EVALUATION,
    Conditions,
    actor_digest,
    actor_run,
    read_conditions,
    require_room,
    write_evaluation,
)
from agentr.store.failures import FAILURES
from agentr.store.played import PLAYING
from agentr.store.record import read_record, write_record
from agentr.store.results import EvalResult
from agentr.store.resume import same_file
from agentr.store.rl import RlFolder, RlStep
from agentr.store.run import Run
from agentr.store.transcripts import TRANSCRIPTS
from agentr.trajectory import Start
from agentr.types import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluated:
    """The actor that the options of `eval` name."""

    settings: Settings
    adapter: Path | None
    starting: Path | None = None  # the adapter whose failures it plays on from
    today: date | None = None
    home: Run | None = None  # the run whose settings it has


async def run_evaluate(
    config: Config,
    overrides: Overrides,
    iteration: int | str | None = None,
    against: str | Path | None = None,
    by: str | None = None,
) -> Json:
    actor = evaluated_actor(config, overrides, iteration)
    settings = actor.settings
    check_backend(settings.actor, adapters=actor.adapter is not None)
    stored = StoredResult.named(str(against)) if against is not None else None
    rival = _rival(str(against), actor) if against is not None and not stored else None
    if stored:
        own_choice = load_settings(config, overrides).eval.failures
        actor = _with_failures(actor, stored.shared_failures(own_choice) or settings.eval.failures)
    async with open_environments(settings.environments) as envs:
        tasks = await _held_out_tasks(actor, rival, envs)
        conditions = await conditions_of(envs, tasks)
        other = stored.comparable(conditions, tasks, actor.settings.eval) if stored else None
        values = await task_values(envs, tasks, by) if by else {}
        with ExitStack() as held:
            folder = None
            if settings.out:
                out = Run(settings.out)
                held.enter_context(out.locked())
                require_room(out, settings, actor.adapter)
                folder = out.folder
            held.enter_context(metering(settings.budget, None))
            failures = Path(held.enter_context(TemporaryDirectory(prefix="agentr-eval-"))) / FAILURES
            if folder and not Run(folder).config.exists():  # a run's own are left alone
                failures = folder / FAILURES
                _forget_stale_failures(folder, conditions, actor.settings.eval.failures)
            scores = await _score(actor, envs, tasks, conditions, folder, failures)
            if rival:
                shared = actor.settings.eval.failures or (str(failures) if failures.exists() else None)
                own = folder and folder / "against"
                other = await _score(_with_failures(rival, shared), envs, tasks, conditions, own, None)
    result: Json = scores.as_json("episodes", "actor")
    result["transcripts"] = folder and str(folder / TRANSCRIPTS)
    if by:
        outcomes = scores.outcomes(Start.PLAIN)  # a task that crashed has none, and scores 0
        result["by"] = asdict(breakdown(by, ((values[task], outcomes.get(task, 0.0)) for task in tasks)))
    if other is not None:
        result |= compare_actors(scores, other, tasks)
        result["against"] = other.as_json("episodes", "actor") | {"name": str(against)}
        result["failed_tasks"] += other.failed_tasks
        result["failures"] = (scores.failures + other.failures)[:1]
    require_no_failures(result, None)
    return result


async def _held_out_tasks(actor: Evaluated, rival: Evaluated | None, envs: Environments) -> list[Task]:
    """Choose the tasks by the splits of the adapter's run, and leave out any that either adapter was trained on."""
    split = actor.settings.eval.split
    runs = [run for each in (actor, rival) if each and (run := run_of(each.adapter))]
    origin = actor.home or next(iter(runs), None)
    if actor.home and split == "validation":
        await hold_out_as_in(actor.home, envs)
    elif origin:
        await keep_splits(envs, origin, with_new_tasks=True)
    tasks = await envs.eval_tasks()
    if split != "train":
        for run in runs:
            tasks = await without_trained(envs, run, tasks)
    return tasks


def _forget_stale_failures(folder: Path, conditions: Conditions, in_use: str | None) -> None:
    """Delete the failures of an earlier evaluation here, if it was played under other conditions."""
    earlier = read_conditions(folder / EVALUATION) if (folder / EVALUATION).exists() else None
    if earlier and first_change(earlier, conditions) and not same_file(in_use, str(folder / FAILURES)):
        (folder / FAILURES).unlink(missing_ok=True)


def _with_failures(actor: Evaluated, failures: str | None) -> Evaluated:
    evaluation = actor.settings.eval.model_copy(update={"failures": failures})
    return replace(actor, settings=actor.settings.model_copy(update={"eval": evaluation}))


async def hold_out_as_in(home: Run, envs: Environments) -> None:
    """Set aside the validation tasks that the run did, by its own settings and not this command's."""
    own = read_record(home).settings
    await keep_splits(envs, home, with_new_tasks=False)
    theirs = Environments(own.environments)
    theirs.update(envs)
    await theirs.hold_out_validation(required=bool(RlFolder(home).steps() and own.rl.validate_every))


async def _score(
    actor: Evaluated,
    envs: Environments,
    tasks: list[Task],
    conditions: Conditions,
    folder: Path | None,
    failures: Path | None,
) -> EvalResult:
    settings, adapter = actor.settings, actor.adapter
    transcripts = folder and folder / TRANSCRIPTS
    async with open_policy(settings.actor, actor.today) as policy:
        scores = await evaluate(
            Model(policy, adapter),
            envs,
            tasks,
            settings.eval,
            search=settings.search,
            starting=actor.starting,
            failures=failures,
            transcripts=transcripts,
            playing=folder and folder / PLAYING,
        )
    if folder:
        write_evaluation(folder / EVALUATION, replace(scores, actor=actor_digest(settings, adapter)), conditions)
        record_actor(folder, actor, envs)
    return scores


def record_actor(folder: Path, actor: Evaluated, envs: Environments) -> None:
    """Store who played and where, so that `agentr diagnose` can replay the folder's episodes."""
    adapter = actor.adapter and str(actor.adapter.resolve())
    record = wanted_record(actor.settings.model_copy(update={"adapter": adapter}), envs, {}, actor_run(folder))
    actor_run(folder).create()
    write_record(actor_run(folder), replace(record, today=actor.today or record.today))


def evaluated_actor(config: Config, overrides: Overrides, iteration: int | str | None) -> Evaluated:
    settings = portable(load_settings(config, overrides))
    adapter, home = _adapter(settings, iteration)
    if home and config is None and "env" not in overrides:
        log.info("Using the settings of %s.", home.folder)
        record = read_record(home)
        settings = _with_failures_of(home, settings_of(home, None, overrides))
        note_withheld(home, settings)
        starting = adapter_of(home.iteration(0))
        return Evaluated(settings, adapter, starting, record.today, home)
    if not settings.model:
        settings = settings.model_copy(update={"model": _model_of(adapter, home)})
    return Evaluated(settings, adapter, today=read_record(home).today if home else None)


def _adapter(settings: Settings, iteration: int | str | None) -> tuple[Path | None, Run | None]:
    """Find the adapter that is asked for, and the run that it belongs to."""
    run = Run(settings.adapter or "")
    if iteration is None and not (settings.adapter and has_adapters(run)):
        return given_adapter(settings.adapter), run_of(settings.adapter)
    if not (settings.adapter and run.iterations()):
        raise UsageError("--iteration chooses among the adapters of a run. Name that run with --adapter RUN.")
    numbers = [0, *(each.number for each in run.iterations() if each.number and each.adapter.exists())]
    if iteration not in (None, BEST, LAST, *numbers):
        choices = ", ".join(map(str, numbers))
        raise UsageError(f"{run.folder} has no adapter of iteration {iteration}. Choose {choices}, {BEST} or {LAST}.")
    chosen = run.iteration(iteration) if isinstance(iteration, int) else named_iteration(run, iteration)
    adapter = adapter_of(chosen)
    name = f"RL step {chosen.step}" if isinstance(chosen, RlStep) else f"Iteration {chosen.number}"
    log.info("%s of %s is evaluated%s.", name, run.folder, "" if adapter else ", which is the model with no adapter")
    return adapter, run_of(settings.adapter)


def _model_of(adapter: Path | None, home: Run | None) -> str | None:
    if home:
        return read_record(home).settings.model
    return adapter_config(adapter).get("base_model_name_or_path") if adapter else None


def _rival(name: str, actor: Evaluated) -> Evaluated:
    """Find what `--against` names, if that is an adapter, a run or a model."""
    path = Path(name).expanduser()
    is_run = bool(Run(path).iterations())
    settings, adapter, model, today = actor.settings, None, name, actor.today
    if is_run or _is_adapter(path):
        adapter, home = _adapter(settings.model_copy(update={"adapter": name}), None)
        model = _model_of(adapter, home) or settings.require_model()
        if home:
            today = read_record(home).today
    elif not path.exists() and name.startswith((".", "/", "~")):
        raise UsageError(f"--against {name} does not exist. Name a model, an adapter, a run or a stored eval.json.")
    # It plays only what is compared.
    changes: dict[str, object] = {"eval": settings.eval.model_copy(update={"search": False})}
    if model != settings.model:  # the tokenizer and native calls were chosen for the first model
        changes |= {"model": model, "engine": settings.engine.model_copy(update={"tokenizer": None})}
        if settings.sampling.tools == "native":
            changes["sampling"] = settings.sampling.model_copy(update={"tools": "auto"})
    settings = settings.model_copy(update=changes)
    check_backend(settings.actor, adapters=adapter is not None)
    return Evaluated(portable(settings), adapter, today=today)


def _is_adapter(folder: Path) -> bool:
    return folder.name == "adapter" or any(folder.glob("adapter_*"))


def _with_failures_of(home: Run, settings: Settings) -> Settings:
    """Start from the failures that the run stored, if they cover the tasks to be evaluated."""
    own, stored = portable(read_record(home).settings), home.folder / FAILURES
    asked, had = settings.eval.tasks, own.eval.tasks
    fewer = isinstance(asked, int) and (had is None or (isinstance(had, int) and asked <= had))
    same_world = (settings.env, settings.envs, settings.eval.split) == (own.env, own.envs, own.eval.split)
    if settings.eval.failures or not (stored.exists() and same_world and (fewer or asked == had)):
        return settings
    return settings.model_copy(update={"eval": settings.eval.model_copy(update={"failures": str(stored)})})
