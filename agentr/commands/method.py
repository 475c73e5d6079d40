"""The steps of the method, as the command line and the Python API both run them."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from agentr.cluster.shards import in_turn
from agentr.commands.runs import (
    attach_run,
    content_digest,
    fork_run,
    portable,
    require_no_failures,
    run_for,
    searching_run,
    warn_of_leaks,
)
from agentr.commands.self_train import self_train_run
from agentr.config import QUICKSTART, Settings, load_settings
from agentr.errors import UsageError
from agentr.files import write_json
from agentr.model.source import adapter_config
from agentr.runtime.session import given_adapter, open_session
from agentr.runtime.tracking import check_trackers, tracking
from agentr.samplers.backends import check_backend
from agentr.stages.evaluate import evaluate_actor
from agentr.stages.search import search_iteration
from agentr.stages.splice import judge_settings, require_samples, splice_iteration
from agentr.stages.train import train_iteration
from agentr.stages.warm_start import wants_warm_start, warm_start
from agentr.store.failures import FAILURES
from agentr.store.record import read_record
from agentr.store.repair import repair_samples
from agentr.store.run import Iteration, Run
from agentr.store.samples import warn_if_incomplete
from agentr.store.tool_protocol import in_run_protocol
from agentr.training.data import check_training_inputs, read_items
from agentr.versions import FORMAT, read_stored

log = logging.getLogger(__name__)
Config = str | Path | None
Overrides = Mapping[str, Any]
Result = dict[str, Any]


async def self_train(config: Config, overrides: Overrides) -> Result:
    if config is None and not {"env", "model"} & overrides.keys():
        config = QUICKSTART
        log.info("No --config, --env or --model: running the quickstart (a 135M model on TextCraft's easy level).")
    settings = load_settings(config, overrides)
    if config == QUICKSTART:
        settings = settings.model_copy(update={"out": str(run_for(settings, QUICKSTART).folder)})
    check_backend(settings, adapters=True)
    judge_settings(settings)
    async with searching_run(settings, evaluates=True) as (session, run):
        return await self_train_run(session, run)


async def build_trees(config: Config, overrides: Overrides) -> Result:
    settings = load_settings(config, overrides)
    warm = settings.warm_start
    check_backend(settings, adapters=bool(settings.adapter or warm.demonstrations or warm.data))
    async with searching_run(settings, evaluates=False) as (session, run):
        if wants_warm_start(session):
            async with in_turn(run) if settings.cluster.shard else nullcontext():
                await warm_start(session, run.iteration(0))
        result = await search_iteration(session, run.iteration(1)) | {"run": str(run.folder)}
    require_no_failures(result, run)
    return result


def _settings_of(run: Run, config: Config, overrides: Overrides) -> Settings:
    """The run's own settings, then this command's."""
    stored = read_record(run).settings.model_dump()
    return portable(load_settings(config, overrides, base=stored))


def _pick(run: Run, number: int | None, has: Callable[[Iteration], object], what: str, maker: str) -> Iteration:
    found = [it for it in run.iterations() if has(it) and number in (None, it.number)]
    if not found:
        where = run.folder if number is None else run.iteration(number).folder
        raise UsageError(f"{where} holds no {what}. Run agentr {maker} first.")
    return found[-1]


async def splice(source: str | Path, number: int | None, config: Config, overrides: Overrides) -> Result:
    run = Run(source)
    # A judge whose model takes no tools may read native calls as text.
    settings = in_run_protocol(_settings_of(run, config, overrides), run, kept=("text", "verbatim"))
    iteration = _pick(run, number, Iteration.tree_paths, "trees", "build-trees")
    if read_record(run).imported and settings.splice.replay != "off":
        raise UsageError("Imported trees have no environment to replay in. Splice them with --replay off.")
    check_trackers(settings)
    actor_judges = judge_settings(settings) is None and settings.splice.judge == "actor"
    needs_model = actor_judges or settings.splice.replay == "repair"
    if needs_model and not settings.model:
        raise UsageError("--judge actor needs a model. Pass --model, or use --judge value or end, which need none.")
    if needs_model:
        trained = any(it.adapter.exists() for it in run.iterations() if it.number < iteration.number)
        check_backend(settings, adapters=bool(trained or settings.adapter))
    async with open_session(settings, envs=settings.splice.replay != "off") as session:
        run = fork_run(run, iteration, settings.out, samples=False)
        iteration = run.iteration(iteration.number)
        with run.locked(), tracking(settings, run):
            if iteration.adapter.exists():
                result = _trained_splice(iteration, settings)
            else:
                # These flags hold for this splice alone, and splice.json records them.
                attach_run(session, run, {}, splice=read_record(run).settings.splice)
                repair_samples(iteration)
                result = await splice_iteration(session, iteration)
    warn_if_incomplete(iteration)
    result |= {"run": str(run.folder), "samples": str(iteration.samples)}
    require_samples(result)
    require_no_failures(result, run)
    return result


def _trained_splice(iteration: Iteration, settings: Settings) -> Result:
    """The report of samples that an adapter was trained on, and that therefore stay as they are."""
    stored = read_stored(iteration.splice_report)
    for key, value in settings.splice.model_dump(mode="json").items():
        if (old := stored["settings"].get(key, value)) != value:
            raise UsageError(
                f"{iteration.adapter} was trained on samples spliced with splice.{key} = {old!r}. To splice the same "
                "trees another way, add --out NEW_RUN."
            )
    return stored | {"judge_calls": 0}


async def train(source: str | Path, number: int | None, config: Config, overrides: Overrides) -> Result:
    run, file, inputs = Run(source), None, {}
    from_run = bool(run.iterations())
    settings = _settings_of(run, config, overrides) if from_run else portable(load_settings(config, overrides))
    settings.require_model()
    check_trackers(settings)
    check_training_inputs(settings)
    given_adapter(settings)
    if from_run:
        iteration = _pick(run, number, lambda it: it.samples.exists(), "samples", "splice")
        warn_if_incomplete(iteration)
        run, number = fork_run(run, iteration, settings.out, samples=True), iteration.number
    else:
        file, number = str(source), 1
        sum(1 for _ in read_items(file, settings.train, Counter()))  # a bad row is found before any model loads
        run, inputs = run_for(settings, f"train-{Path(file).stem}"), {"training data": content_digest(file)}
        if run.config.exists() and "training data" not in read_record(run).inputs:
            raise UsageError(f"--out {run.folder} already holds another run. Choose a new folder.")
    async with open_session(settings, envs=False) as session:
        with run.locked(), tracking(settings, run):
            attach_run(session, run, inputs, free=None if run.iteration(number).adapter.exists() else "train")
            return await train_iteration(session, run.iteration(number), file) | {"run": str(run.folder)}


def _with_failures_of(home: Run, settings: Settings) -> Settings:
    """Start from the failures that the run stored, if they cover the tasks to be evaluated."""
    own, stored = portable(read_record(home).settings), home.folder / FAILURES
    asked, had = settings.eval.tasks, own.eval.tasks
    fewer = isinstance(asked, int) and (had is None or (isinstance(had, int) and asked <= had))
    same_world = (settings.env, settings.envs, settings.eval.split) == (own.env, own.envs, own.eval.split)
    if settings.eval.failures or not (stored.exists() and same_world and (fewer or asked == had)):
        return settings
    return settings.model_copy(update={"eval": settings.eval.model_copy(update={"failures": str(stored)})})


async def evaluate(config: Config, overrides: Overrides) -> Result:
    settings, starting = load_settings(config, overrides), None
    if adapter := given_adapter(settings):
        home = Run(adapter.resolve().parent.parent)
        if config is None and "env" not in overrides and home.config.exists():
            log.info("Using the settings of %s.", home.folder)
            settings = _with_failures_of(home, _settings_of(home, None, overrides))
            settings = in_run_protocol(settings, home, kept=("verbatim",))
            warm = home.iteration(0).adapter
            starting = warm if warm.exists() else given_adapter(read_record(home).settings)
        elif not settings.model:
            settings = settings.model_copy(update={"model": adapter_config(adapter).get("base_model_name_or_path")})
    check_backend(settings, adapters=adapter is not None)
    async with open_session(settings) as session:
        if adapter and home.config.exists():
            session.today = read_record(home).today
        await warn_of_leaks(session, evaluates=True, searches=False)
        failures = Path(settings.out) / FAILURES if settings.out else None
        report = await evaluate_actor(session, adapter, starting=starting, failures=failures)
    if settings.out:
        write_json(Path(settings.out) / "eval.json", {"format": FORMAT, **report})
    del report["episodes"]
    require_no_failures(report, None)
    return report
