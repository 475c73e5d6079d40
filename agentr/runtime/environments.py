"""A pool of instances for each environment of a run, and the tasks that are drawn from them."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from agentr.config import Settings, TaskChoice
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import EnvSpec, env_name, load_env
from agentr.envs.splits import choose_tasks
from agentr.errors import UsageError
from agentr.runtime.rubrics import with_rubric
from agentr.seeds import derive_seed
from agentr.store.secrets import remember_secrets, with_variables
from agentr.types import Task

log = logging.getLogger(__name__)
DEFAULT_MAX_TURNS = 100
Pools = Mapping[str, EnvPool]  # by the environment's name


@asynccontextmanager
async def open_environments(settings: Settings) -> AsyncIterator[Pools]:
    names = [env_name(reference) for reference in settings.env]
    if not names:
        raise UsageError("No environment is set. Pass --env, such as --env textcraft or --env file.py:Class.")
    if len(set(names)) < len(names):
        raise UsageError("Two environments share a name. Give one an alias: --env NAME --set envs.NAME.use=...")
    options = {name.lower(): values for name, values in settings.envs.items()}
    for unused in sorted(options.keys() - names):
        log.warning("The settings envs.%s are unused: this run's environments are %s.", unused, ", ".join(names))
    remember_secrets(settings)
    options = {name: with_variables(options[name], f"envs.{name}") for name in options.keys() & set(names)}
    specs = [load_env(reference, options.get(name)) for reference, name in zip(settings.env, names, strict=True)]
    async with AsyncExitStack() as stack:
        pools = {}
        for spec in specs:
            pool = EnvPool(
                await with_rubric(_withholding_keys(spec, settings), settings, stack),
                max_instances=settings.pool.max_instances,
                timeout=settings.pool.timeout,
            )
            pools[spec.name] = await stack.enter_async_context(pool)
        yield pools


def _withholding_keys(spec: EnvSpec, settings: Settings) -> EnvSpec:
    """An environment that starts the user's program is told which variables to keep from it."""
    if not getattr(spec.cls, "starts_programs", False):
        return spec
    names = [section.api_key_env for section in (settings.engine, settings.judge, settings.teacher)]
    return replace(spec, options={**spec.options, "withheld": names})


async def train_tasks(pools: Pools, settings: Settings, iteration: int) -> list[Task]:
    window = iteration - 1 if settings.search.new_tasks else 0
    return await _tasks(pools, settings, "train", settings.tasks, settings.seed, window)


async def eval_tasks(pools: Pools, settings: Settings) -> list[Task]:
    """They are the same for every seed, so that runs can be compared."""
    return await _tasks(pools, settings, settings.eval.split, settings.eval.tasks, "evaluation", 0)


async def _tasks(
    pools: Pools,
    settings: Settings,
    split: str,
    choice: TaskChoice | dict[str, TaskChoice] | None,
    seed: object,
    window: int,
) -> list[Task]:
    if isinstance(choice, dict) and (unknown := choice.keys() - pools.keys()):
        raise UsageError(f"tasks.{min(unknown)} names no environment of this run: {', '.join(pools)}.")
    validating = settings.eval.split == "validation"
    placed = []
    for name, pool in pools.items():
        own = choice.get(name) if isinstance(choice, dict) else choice
        ids = await choose_tasks(pool, split, own, seed, validating=validating, window=window)
        placed += [(index / len(ids), Task(name, id)) for index, id in enumerate(ids)]
    # Environments take turns, so that a slow one does not leave the engine idle.
    return [task for _, task in sorted(placed, key=lambda entry: entry[0])]


async def start_training_episode(pools: Pools, task: Task, seed: int, iteration: int) -> Episode:
    """`seed` is the run's. The environment gets another for each task and iteration."""
    return await Episode.start(pools[task.env], task.id, derive_seed(seed, "environment", iteration, *task))


def turn_limit(pool: EnvPool, settings: Settings) -> int:
    return settings.eval.max_turns or pool.max_turns or DEFAULT_MAX_TURNS


def repeated_work(pools: Pools) -> Counter[str]:
    """Environment work that crowding and faults have added. It depends on timing, so no tree counts it."""
    counts = sum((pool.counts for pool in pools.values()), Counter[str]())
    return Counter(env_steps=counts["repeated_steps"], env_retries=counts["env_retries"])
