"""A pool of instances for each environment of a run, and the tasks that are drawn from them.

Validation tasks are set aside before anything is searched or demonstrated. They are left out of a `--tasks` file, and
so are their rows in `warm_start.data`. With `eval.split = "validation"`, the evaluation itself is used.
"""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace

from agentr.config import EnvironmentsSpec, Eval, TaskChoice
from agentr.envs.contract import Hooks
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import EnvSpec, env_name, load_env
from agentr.envs.splits import MIN_TASKS_TO_CARVE, choose_tasks, hold_out, split_tasks
from agentr.errors import AgentRError, UsageError
from agentr.runtime.budget import count_tokens
from agentr.runtime.contents import task_file
from agentr.runtime.rubrics import with_rubric
from agentr.runtime.tasks import TaskRunner
from agentr.seeds import derive_seed, shuffled
from agentr.store.secrets import remember_secrets, with_variables
from agentr.types import Task

log = logging.getLogger(__name__)
DEFAULT_MAX_TURNS = 100
_FEW_VALIDATION_TASKS = 10
_ABOVE_IDLE = 1e-5
Pools = Mapping[str, EnvPool]  # by the environment's name
Choices = TaskChoice | dict[str, TaskChoice] | None  # one for all environments, or one for each


class Environments(dict[str, EnvPool]):
    """A run's pools by name, with its seed, its tasks and the runner that works on them."""

    def __init__(self, spec: EnvironmentsSpec) -> None:
        super().__init__()
        self.spec = spec
        self.seed = spec.seed
        self.scores_trained_tasks = False  # so no result may be called a test score
        self.runner = TaskRunner(spec.concurrency, spec.max_failed)

    async def train_tasks(self, iteration: int) -> list[Task]:
        """Choose the tasks that an iteration searches."""
        window = iteration - 1 if self.spec.new_tasks else 0
        return await self._choose("train", self.spec.tasks, self.seed, window)

    async def eval_tasks(self) -> list[Task]:
        """Choose the evaluation's tasks. They are the same for every seed, so that runs can be compared."""
        return await self._choose(self.spec.eval.split, self.spec.eval.tasks, "evaluation", 0)

    async def hold_out_validation(self, *, required: bool = False) -> None:
        """Set validation tasks aside. If `required`, do so whatever `eval.validate` says, on however few tasks."""
        required = required or self.spec.eval.split == "validation"
        if required or self.spec.eval.validate:
            for name, pool in self.items():
                await hold_out(pool, _choice_for(name, self.spec.tasks), required=required)

    async def keep_evaluation_out(self) -> None:
        """Leave the evaluation's tasks out of training. If none would be left, the score is one on training tasks."""
        if self.spec.eval.split == "train":
            return
        evaluated: set[Task] = set()
        with suppress(AgentRError):  # an environment may have only the split that this command uses
            evaluated.update(await self.eval_tasks())
        searched = await self.train_tasks(1)
        for name, pool in self.items():
            own = {task.id for task in evaluated if task.env == name}
            chosen = {task.id for task in searched if task.env == name}
            train = set(await split_tasks(pool, "train"))
            if not isinstance(_choice_for(name, self.spec.tasks), str):
                chosen = train
            shared = own & (chosen | train)
            if chosen and chosen <= own:
                self.note_trained_tasks(name)
            elif shared:
                pool.evaluated = shared
                log.warning("%d tasks of %s are evaluated, and so left out of training.", len(shared), name)

    def note_trained_tasks(self, name: str) -> None:
        self.scores_trained_tasks = True
        log.warning(
            "%s has no tasks apart from those that are evaluated, so its score is not held out, and is stored as one "
            "of the train split. Make the splits or task files disjoint.",
            name,
        )

    async def validation_tasks(self) -> list[Task]:
        """Choose the tasks that decide the best adapter, alike for every seed. With none, a run does not validate."""
        settings = self.spec.eval
        if not settings.validate:
            return []
        if settings.split == "validation":
            return await self.eval_tasks()
        return [
            Task(name, id)
            for name, pool in self.items()
            for id in shuffled(pool.held_out, "validation", name)[: settings.validation_tasks]
        ]

    async def warn_of_weak_validation(self) -> None:
        """Say so if the validation tasks are too few to choose an adapter by."""
        if not self.spec.eval.validate or self.spec.eval.split == "validation":
            return
        tasks = await self.validation_tasks()
        lacking = [name for name, pool in self.items() if not pool.held_out]
        if lacking:
            cost = "each iteration starts from the newest adapter, even a worse one"
            log.warning(
                "%s has too few tasks to validate on, so %s. Give it a validation split, or %d training tasks or more.",
                " and ".join(lacking),
                "harm there goes unnoticed" if tasks else cost,
                MIN_TASKS_TO_CARVE,
            )
        elif len(tasks) < _FEW_VALIDATION_TASKS:
            log.info("With only %d validation tasks, chance has a part in which iteration is the best.", len(tasks))

    async def start(self, task: Task, iteration: int) -> Episode:
        """Start a training episode. The environment gets another seed for each task and iteration."""
        return await Episode.start(self[task.env], task.id, derive_seed(self.seed, "environment", iteration, *task))

    def repeated_work(self) -> Counter[str]:
        """Count the work that crowding and faults have added. It depends on timing, so no tree counts it."""
        counts = sum((pool.counts for pool in self.values()), Counter[str]())
        return Counter(env_steps=counts["repeated_steps"], env_retries=counts["env_retries"])

    async def _choose(self, split: str, choices: Choices, seed: object, window: int) -> list[Task]:
        if isinstance(choices, dict) and choices.keys() - self.keys():
            unknown = min(choices.keys() - self.keys())
            raise UsageError(f"tasks.{unknown} names no environment of this run: {', '.join(self)}.")
        validating = self.spec.eval.split == "validation"
        placed = []
        for name, pool in self.items():
            ids = await choose_tasks(
                pool, split, _choice_for(name, choices), seed, validating=validating, window=window
            )
            placed += [(index / len(ids), Task(name, id)) for index, id in enumerate(ids)]
        # Environments take turns, so that a slow one does not leave the engine idle.
        return [task for _, task in sorted(placed, key=lambda entry: entry[0])]


def _choice_for(name: str, choices: Choices) -> TaskChoice | None:
    return choices.get(name) if isinstance(choices, dict) else choices


@asynccontextmanager
async def open_environments(spec: EnvironmentsSpec) -> AsyncIterator[Environments]:
    """Load each environment's class, and open a pool of its instances."""
    names = [env_name(reference) for reference in spec.env]
    if not names:
        raise UsageError("No environment is set. Pass --env, such as --env textcraft or --env file.py:Class.")
    if len(set(names)) < len(names):
        raise UsageError("Two environments share a name. Give one an alias: --env NAME --set envs.NAME.use=...")
    options = {name.lower(): values for name, values in spec.envs.items()}
    for unused in sorted(options.keys() - names):
        log.warning("The settings envs.%s are unused: this run's environments are %s.", unused, ", ".join(names))
    remember_secrets(spec.key_variables, spec.envs.values())
    options = {name: with_variables(options[name], f"envs.{name}") for name in options.keys() & set(names)}
    loaded = [load_env(reference, options.get(name)) for reference, name in zip(spec.env, names, strict=True)]
    async with AsyncExitStack() as stack:
        envs = Environments(spec)
        for env in loaded:
            pool = EnvPool(
                await with_rubric(_withholding(env, spec.key_variables), spec, stack),
                max_instances=spec.pool.max_instances,
                timeout=spec.pool.timeout,
            )
            pool.carves_by_rank = task_file(pool) is None
            envs[env.name] = await stack.enter_async_context(pool)
        sizes = [pool.size for pool in envs.values() if pool.spec.traits.starts_programs]
        envs.runner = replace(envs.runner, programs=min(sizes, default=None))
        yield envs


def _withholding(env: EnvSpec, variables: list[str]) -> EnvSpec:
    """Tell an environment that starts the user's program which variables to keep from it, and where tokens count."""
    if not env.traits.starts_programs:
        return env
    return replace(env, options={**env.options, "withheld": variables, "spend": count_tokens})


def least_good(pool: EnvPool, alpha: float) -> float:
    """Return the outcome from which an episode is good: `alpha`, but always above that of earning nothing."""
    low, high = pool.traits.reward_range
    if pool.offers(Hooks.outcome) or not low < 0 < high:
        return alpha
    return max(alpha, -low / (high - low) + _ABOVE_IDLE)


def turn_limit(pool: EnvPool, settings: Eval) -> int:
    return settings.max_turns or pool.traits.max_turns or DEFAULT_MAX_TURNS
