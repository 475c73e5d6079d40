"""Opening a run: every check that can be made before a model loads, then the lock and the record."""

import logging
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from agentr.cluster.ray_cluster import check_ray
from agentr.cluster.shards import in_turn, shard_of
from agentr.config import Cluster, Settings, load_settings
from agentr.envs.episode import Episode
from agentr.envs.registry import env_name
from agentr.envs.rubric import has_rubric
from agentr.envs.splits import split_tasks
from agentr.errors import EnvironmentFault, UsageError
from agentr.files import copy_whole
from agentr.model.source import check_start, weights_file
from agentr.runtime.adapters import given_adapter
from agentr.runtime.environments import Pools, eval_tasks, open_environments, train_tasks
from agentr.runtime.policy import Policy, open_policy
from agentr.runtime.tracking import check_trackers, tracking
from agentr.seeds import digest
from agentr.store.record import Record, content_digest, read_record, refuse_changes, update_record, write_record
from agentr.store.repair import repair_evaluation, repair_samples, whole_tree
from agentr.store.run import Iteration, Run
from agentr.store.tool_protocol import in_run_protocol
from agentr.training.data import check_training_inputs
from agentr.types import Task

log = logging.getLogger(__name__)
_TREES_RECHECKED = 3
_SHARDS_AGREE_ON = {"model", "adapter", "seed", "env", "envs", "sampling", "inputs", "tasks", "search", "warm_start"}
Config = str | Path | None  # a settings file
Overrides = Mapping[str, Any]
Json = dict[str, Any]  # what `--json` prints


class OpenRun(NamedTuple):
    settings: Settings  # with absolute paths, and in the run's own tool protocol
    run: Run
    policy: Policy
    pools: Pools


def run_for(settings: Settings, name: str | None = None) -> Run:
    """`--out`, or a folder named after the work, so that the same command finds it again."""
    stem = re.sub(r"[^\w.+-]+", "-", name or "+".join(map(env_name, settings.env)))
    return Run(settings.out or f"runs/{stem}{f'-seed{settings.seed}' if settings.seed else ''}")


def portable(settings: Settings) -> Settings:
    """Name files by absolute paths, so that later commands find them from any folder."""

    def absolute(reference: str) -> str:
        source, colon, cls = reference.rpartition(":")
        return f"{Path(source).expanduser().resolve()}{colon}{cls}" if source.endswith(".py") else reference

    changes: dict[str, Any] = {"env": [absolute(reference) for reference in settings.env]}
    changes["envs"] = {
        name: options | {"use": absolute(str(options["use"]))} if "use" in options else options
        for name, options in settings.envs.items()
    }
    for key in ("model", "adapter"):
        if (value := getattr(settings, key)) and (folder := Path(value).expanduser()).is_dir():
            changes[key] = str(folder.resolve())
    return settings.model_copy(update=changes)


def settings_of(run: Run, config: Config, overrides: Overrides) -> Settings:
    """The run's own settings, then this command's."""
    stored = read_record(run).settings.model_dump()
    return portable(load_settings(config, overrides, base=stored))


def newest_iteration(
    run: Run, number: int | None, has: Callable[[Iteration], object], what: str, maker: str
) -> Iteration:
    """Iteration `number`, or else the newest that `has` its `what`, which the command `maker` writes."""
    found = [it for it in run.iterations() if has(it) and number in (None, it.number)]
    if not found:
        where = run.folder if number is None else run.iteration(number).folder
        raise UsageError(f"{where} holds no {what}. Run agentr {maker} first.")
    return found[-1]


def record_settings(
    run: Run, settings: Settings, pools: Pools, inputs: dict[str, str], free: str | None = None
) -> date:
    """Record the settings in a run that is locked, and return its pinned date.

    A change that would mix two runs is refused, except in the section `free`. Where the search runs is not
    recorded, since later commands start from the record.
    """
    if adapter := given_adapter(settings):
        inputs = inputs | {"starting adapter": content_digest(weights_file(adapter))}
    inputs = inputs | {f"instructions of {name}": digest(pool.instructions) for name, pool in pools.items()}
    if has_rubric(settings):  # another judge would give other rewards
        inputs["model that grades by the rubric"] = digest(settings.splice.judge_model)
    credits = {name: pool.credit for name, pool in pools.items() if pool.credit}
    wanted = Record(settings.model_copy(update={"cluster": Cluster()}), inputs=inputs, credits=credits)
    if shard_of(settings) and run.config.exists() and len(run.working_shards()) > 1:
        stored = read_record(run)  # the others may have stored no tree yet
        refuse_changes(run, stored, Record(wanted.settings, inputs=stored.inputs | inputs), _SHARDS_AGREE_ON)
    return update_record(run, wanted, free).today


@asynccontextmanager
async def searching_run(settings: Settings, *, evaluates: bool) -> AsyncIterator[OpenRun]:
    """Only a command that does not evaluate may be a shard."""
    settings, shard = portable(settings), shard_of(settings)
    if shard and evaluates:
        raise UsageError("cluster.shard is for build-trees alone. To spread this command's search, use --ray.")
    check_trackers(settings)
    check_ray(settings)
    check_training_inputs(settings)
    start = given_adapter(settings)
    if evaluates:  # such a command also trains
        check_start(settings, start)
    run = run_for(settings)
    settings = in_run_protocol(settings, run)
    async with open_environments(settings) as pools:
        inputs = await _input_digests(pools, settings, evaluates=evaluates)
        await warn_of_leaks(pools, settings, evaluates=evaluates)
        with ExitStack() as held:
            if shard:
                async with in_turn(run):
                    held.enter_context(run.locked_for_shard(*shard))
                    today = _record_search(run, settings, pools, inputs)
            else:
                held.enter_context(run.locked())
                today = _record_search(run, settings, pools, inputs)
                held.enter_context(tracking(settings, run))
            await _recheck_openings(pools, run)
            for iteration in run.iterations() if evaluates else ():
                repair_samples(iteration)
                repair_evaluation(iteration)
            async with open_policy(settings, today) as policy:
                yield OpenRun(settings, run, policy, pools)


async def _input_digests(pools: Pools, settings: Settings, *, evaluates: bool) -> dict[str, str]:
    """Of what the settings only point at, so that resuming notices a change."""
    inputs = {"list of training tasks": digest(sorted(map(tuple, await train_tasks(pools, settings, 1))))}
    if evaluates:
        inputs["list of evaluation tasks"] = digest(sorted(map(tuple, await eval_tasks(pools, settings))))
    if settings.warm_start.data:
        inputs["content of warm_start.data"] = content_digest(settings.warm_start.data)
    return inputs


def _record_search(run: Run, settings: Settings, pools: Pools, inputs: dict[str, str]) -> date:
    if run.config.exists() and read_record(run).imported:
        raise UsageError(f"{run.folder} holds imported trees, so it cannot search. Choose another --out.")
    return record_settings(run, settings, pools, inputs)


async def warn_of_leaks(pools: Pools, settings: Settings, *, evaluates: bool, searches: bool = True) -> None:
    """Compare the tasks that are, or could be, trained on with those that are, or could be, evaluated."""
    trained = set(await train_tasks(pools, settings, 1) if searches else [])
    held_out = set(await eval_tasks(pools, settings) if evaluates else [])
    for name, pool in pools.items():
        with suppress(EnvironmentFault):  # an environment may have only the split that this command uses
            if not searches or settings.search.new_tasks or settings.warm_start.demonstrations:
                ids = await split_tasks(pool, "train", validating=settings.eval.split == "validation")
                trained.update(Task(name, id) for id in ids)
            if not evaluates:
                held_out.update(Task(name, id) for id in await pool.tasks("test"))
    if settings.eval.split != "train" and (leaked := trained & held_out):
        log.warning(
            "%d evaluation tasks, such as %s's %r, are also training tasks, so a score on them is not held out. "
            "Make the splits or task files disjoint.",
            *(len(leaked), *min(leaked)),
        )


async def _recheck_openings(pools: Pools, run: Run) -> None:
    """An environment that has renumbered or reworded its tasks would mix two worlds in one run."""
    checked = dict.fromkeys(pools, 0)
    for path in run.iteration(1).tree_paths():
        if min(checked.values()) >= _TREES_RECHECKED:
            return
        if (tree := whole_tree(path)) is None or tree.env not in checked:
            continue  # the search reports it
        checked[tree.env] += 1
        if checked[tree.env] <= _TREES_RECHECKED:
            episode = await Episode.start(pools[tree.env], tree.task, tree.seed)
            episode.close()
            if episode.opening != tree.opening:
                raise UsageError(
                    f"Cannot resume: the first observation of {tree.env} task {tree.task!r} changed since "
                    f"{run.folder} was made. Restore the environment, or start a new run with another --out."
                )


def fork_run(source: Run, iteration: Iteration, out: str | None, *, samples: bool) -> Run:
    """The run to write to: `source`, or a new one that starts from a copy of an iteration's trees and its actor."""
    target = Run(out) if out else source
    if target.folder.resolve() == source.folder.resolve():
        return source
    record, origin = read_record(source), digest(str(source.folder.resolve()), iteration.number)
    if target.config.exists() and read_record(target).inputs.get("source run") != origin:
        raise UsageError(f"--out {target.folder} already holds another run. Choose a new folder.")
    if target.iteration(iteration.number).adapter.exists():
        return target
    lasting = [*iteration.tree_paths(), *iteration.verdicts.glob("[!.]*.json")]
    earlier = [it for it in source.iterations() if it.number < iteration.number and it.adapter.exists()]
    lasting += [path for it in earlier[-1:] for path in (it.adapter, it.train_report)]
    renewed = [iteration.samples, iteration.preferences, iteration.splice_report] if samples else []
    with target.locked():
        if not target.config.exists():
            record.inputs["source run"] = origin
            write_record(target, record)
        for path in lasting + renewed:
            copy = target.folder / path.relative_to(source.folder)
            usable = whole_tree(copy) if path.parent == iteration.trees else copy.exists()
            if path.exists() and (path in renewed or not usable):
                copy_whole(path, copy)
    return target
