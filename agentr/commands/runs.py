"""Opening a run: every check that can be made before a model loads, then the lock and the record."""

import logging
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from agentr.cluster.ray_cluster import check_ray
from agentr.cluster.shards import in_turn, shard_of
from agentr.commands.adapters import run_of, starting_adapter
from agentr.config import QUICKSTART, Cluster, Settings, flatten, load_settings
from agentr.envs.registry import env_name
from agentr.envs.rubric import has_rubric
from agentr.errors import UsageError
from agentr.files import exists
from agentr.model.source import check_start, weights_file
from agentr.runtime.budget import metering
from agentr.runtime.environments import Environments, Pools, open_environments
from agentr.runtime.policy import Model, open_policy
from agentr.runtime.recheck import recheck, source_digest
from agentr.runtime.roles import check_guide
from agentr.runtime.run_tasks import keep_splits, record_tasks
from agentr.runtime.tracking import check_trackers, tracking
from agentr.seeds import digest
from agentr.store.digests import content_digest, data_digest
from agentr.store.private import is_stub
from agentr.store.record import Record, public_settings, read_record, write_record
from agentr.store.repair import repair_adapter, repair_evaluation, repair_samples
from agentr.store.resume import (
    EVALUATION_TASKS,
    STARTING_ADAPTER,
    TRAINING_TASKS,
    checked_record,
    has_results,
    keeping_text_calls,
    refuse_changes,
    resumed,
    same_file,
)
from agentr.store.run import Iteration, Run
from agentr.store.secrets import is_hidden
from agentr.training.data import check_training_inputs

log = logging.getLogger(__name__)
_SHARDS_AGREE_ON = {"model", "adapter", "seed", "env", "envs", "sampling", "inputs", "tasks", "search", "warm_start"}
_FILE_SETTINGS = {"eval": ("tasks", "failures"), "warm_start": ("data",), "train": ("general_data",)}
Config = str | Path | None  # a settings file
Overrides = Mapping[str, Any]
Json = dict[str, Any]  # what `--json` prints


class OpenRun(NamedTuple):
    settings: Settings  # with absolute paths, and in the run's own tool protocol
    run: Run
    actor: Model  # with the adapter that the settings name
    envs: Environments


def run_for(settings: Settings, name: str | None = None, suffix: str = "") -> Run:
    """Return `--out`, or else a folder named after the work, so that the same command finds it again."""
    stem = re.sub(r"[^\w.+-]+", "-", name or "+".join(map(env_name, settings.env)))
    if settings.seed:
        stem += f"-seed{settings.seed}"
    return Run(settings.out or f"runs/{stem}{suffix}")


def quickstart_by_default(config: Config, overrides: Overrides) -> tuple[Config, str | None]:
    """Return the settings file, which is the quickstart if nothing else is named, and the name of its run if so."""
    if config is None and not {"env", "model"} & overrides.keys():
        log.info("No --config, --env or --model: running the quickstart (a 135M model on TextCraft's easy level).")
        config = QUICKSTART
    return config, QUICKSTART if config == QUICKSTART else None


def portable(settings: Settings) -> Settings:
    """Name files by absolute paths, so that later commands find them from any folder."""
    changes: dict[str, Any] = {"env": list(map(_absolute_class, settings.env)), "envs": dict(settings.envs)}
    for name, options in settings.envs.items():
        if "use" in options:
            changes["envs"][name] = options | {"use": _absolute_class(str(options["use"]))}
    for key, value in (("model", settings.model), ("adapter", settings.adapter)):
        if value and Path(value).expanduser().is_dir():
            changes[key] = str(Path(value).expanduser().resolve())
    changes["tasks"] = _absolute(settings.tasks)
    for name, keys in _FILE_SETTINGS.items():
        section = getattr(settings, name)
        changes[name] = section.model_copy(update={key: _absolute(getattr(section, key)) for key in keys})
    return settings.model_copy(update=changes)


def _absolute_class(reference: str) -> str:
    source, colon, cls = reference.rpartition(":")
    if not source.endswith(".py"):
        return reference
    return f"{Path(source).expanduser().resolve()}{colon}{cls}"


def _absolute(value: Any) -> Any:
    """Make a path, or each path of a table, absolute. A count or a Hub id stays as it is."""
    if isinstance(value, dict):
        return {name: _absolute(each) for name, each in value.items()}
    if isinstance(value, str) and exists(value):
        return str(Path(value).expanduser().absolute())
    return value


def settings_of(run: Run, config: Config, overrides: Overrides) -> Settings:
    """Lay this command's settings over the run's. What was chosen for the run's model is not passed to another."""
    record = read_record(run)
    stored = record.settings.model_dump()
    if "sampling.max_tokens" in record.earlier_defaults:  # nobody chose it, and today it would count as chosen
        stored["sampling"]["max_tokens"] = None
    settings = portable(load_settings(config, overrides, base=stored))
    if not record.settings.model or same_file(record.settings.model, settings.model):
        return keeping_text_calls(settings, run)
    stored["adapter"], stored["engine"]["tokenizer"], stored["sampling"]["tools"] = None, None, "auto"
    return portable(load_settings(config, overrides, base=stored))


def note_withheld(run: Run, settings: Settings) -> None:
    """Warn of settings that the run does not pass on, and that this command lacks."""
    given = {path: value for path, value in flatten(public_settings(settings)) if value is not None}
    for path, stored in sorted(read_record(run).withheld.items()):
        name = ".".join(path)
        if is_stub(stored) and given.get(path, stored) != stored:
            log.warning(
                "%s is not the command that %s was made with, so check that it does the same.", name, run.folder
            )
        elif any(each[: len(path)] == path for each in given):
            continue
        elif is_stub(stored):
            log.warning("A run does not pass on %s, which is kept where it was given. Give it with --set.", name)
        elif path[0] == "envs" and is_hidden(stored):
            log.warning(
                "A run does not pass on %s. Give it with --set; a secret is best given as env:VARIABLE, which is kept.",
                name,
            )
        elif isinstance(stored, str | list) and not is_hidden(stored):
            log.warning(
                "A run does not pass on %s = %s, since you have not sent that variable to its server from this "
                "machine. If you trust the server, give it with --set.",
                *(name, stored),
            )


def newest_iteration(
    run: Run, number: int | None, has: Callable[[Iteration], object], what: str, maker: str
) -> Iteration:
    """Find iteration `number`, or else the newest that `has` its `what`, which the command `maker` writes."""
    found = [it for it in run.iterations() if has(it) and number in (None, it.number)]
    if not found:
        where = run.folder if number is None else run.iteration(number).folder
        raise UsageError(f"{where} holds no {what}. Run agentr {maker} first.")
    return found[-1]


def wanted_record(settings: Settings, pools: Pools, inputs: dict[str, str], run: Run) -> Record:
    """Make the record that these settings would leave. It omits the cluster, since later commands start from it."""
    adapter = starting_adapter(run, settings.adapter)
    if adapter:
        inputs = inputs | {STARTING_ADAPTER: content_digest(weights_file(adapter))}
    inputs = inputs | {f"instructions of {name}": digest(pool.instructions) for name, pool in pools.items()}
    if has_rubric(settings):  # another judge would give other rewards
        inputs["model that grades by the rubric"] = digest(settings.splice.judge_model)
    credits = {name: pool.traits.credit for name, pool in pools.items() if pool.traits.credit}
    sources = {name: source_digest(pool) for name, pool in pools.items()}
    return Record(settings.model_copy(update={"cluster": Cluster()}), inputs=inputs, credits=credits, sources=sources)


@asynccontextmanager
async def searching_run(
    settings: Settings, *, evaluates: bool, validates: bool = False, name: str | None = None
) -> AsyncIterator[OpenRun]:
    """Check the settings, open the environments and the actor, and lock the run that `run_for` gives for `name`.

    Only a command that does not evaluate may be a shard. One that `validates` does so whatever the settings say.
    """
    settings = portable(settings)
    shard = shard_of(settings.cluster)
    if shard and evaluates:
        raise UsageError("cluster.shard is for build-trees alone. To spread this command's search, use --ray.")
    check_trackers(settings.track)
    check_ray(settings.cluster.ray)
    check_training_inputs(settings.train, settings.warm_start.data)
    run = run_for(settings, name)
    start = starting_adapter(run, settings.adapter)
    if evaluates:  # such a command also trains
        check_start(settings.actor, start)
    settings = resumed(settings, run)
    async with open_environments(settings.environments) as envs:
        check_guide(envs, settings.splice_spec)
        origin = run if has_results(run) else run_of(settings.adapter)
        if origin:
            await keep_splits(envs, origin, with_new_tasks=origin is not run)
        inputs = await _input_digests(envs, settings.warm_start.data, evaluates=evaluates)
        await envs.hold_out_validation(required=validates)
        held_out = sorted((env, id) for env, pool in envs.items() for id in pool.held_out)
        if held_out:
            inputs["list of validation tasks"] = digest(held_out)
        await envs.keep_evaluation_out()
        with ExitStack() as held:
            if shard:
                async with in_turn(run):
                    held.enter_context(run.locked_for_shard(*shard))
                    today = await _record_search(run, settings, envs, inputs)
            else:
                held.enter_context(run.locked())
                today = await _record_search(run, settings, envs, inputs)
                held.enter_context(tracking(settings.track, public_settings(settings), run))
                repair_adapter(run.iteration(0))
            held.enter_context(metering(settings.budget, run))
            if evaluates:
                _repair(run)
            if evaluates and not run.iteration(settings.iters).adapter.exists():
                from agentr.training.plan import check_training_memory

                check_training_memory(settings.actor)
            async with open_policy(settings.actor, today) as policy:
                yield OpenRun(settings, run, Model(policy, start), envs)


def _repair(run: Run) -> None:
    for iteration in run.iterations():
        repair_adapter(iteration)
        repair_samples(iteration)
        repair_evaluation(iteration)


async def _input_digests(envs: Environments, warm_data: str | None, *, evaluates: bool) -> dict[str, str]:
    """Hash the task lists and data files, so that a resumed run detects edits to them."""
    inputs = {TRAINING_TASKS: digest(sorted(map(tuple, await envs.train_tasks(1))))}
    if evaluates:
        inputs[EVALUATION_TASKS] = digest(sorted(map(tuple, await envs.eval_tasks())))
    if warm_data:
        inputs |= data_inputs("content of warm_start.data", warm_data)
    return inputs


def data_inputs(name: str, source: str) -> dict[str, str]:
    """Hash a data source. Earlier runs knew a folder only by its path, so its content has a name of its own."""
    return {f"{name} (a folder)" if Path(source).is_dir() else name: data_digest(source)}


async def _record_search(run: Run, settings: Settings, pools: Environments, inputs: dict[str, str]) -> date:
    """Record the settings in a run that is locked, once all its checks have passed, and return its pinned date."""
    if run.config.exists() and read_record(run).imported:
        raise UsageError(f"{run.folder} holds imported trees, so it cannot search. Choose another --out.")
    wanted = wanted_record(settings, pools, inputs, run)
    if shard_of(settings.cluster) and run.config.exists() and len(run.working_shards()) > 1:
        stored = read_record(run)  # the others may have stored no tree yet
        refuse_changes(run, stored, Record(wanted.settings, inputs=stored.inputs | inputs), _SHARDS_AGREE_ON)
    record = checked_record(run, wanted)
    await recheck(pools, run)
    await record_tasks(pools, run)
    write_record(run, record)
    return record.today
