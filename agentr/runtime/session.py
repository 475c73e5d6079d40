"""What every command needs while it runs: environments, the model, the run folder, and work spread over tasks."""

import logging
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from agentr.concurrency import PriorityGate, for_each
from agentr.config import Sampling, Settings, TaskChoice
from agentr.envs.pool import EnvPool
from agentr.envs.registry import env_name, load_env
from agentr.envs.splits import choose_tasks
from agentr.errors import EnvironmentFault, RequestFault, TooManyFailures, UsageError
from agentr.model.source import adapter_config
from agentr.rollout import Actor
from agentr.samplers import backends
from agentr.samplers.base import Sampler
from agentr.seeds import derive_seed
from agentr.store.run import Run
from agentr.types import Task

log = logging.getLogger(__name__)
T = TypeVar("T")
TASK_FAULTS = (EnvironmentFault, RequestFault)  # these fail one task, not the command
_bars: list["tqdm[Any]"] = []  # the latest that was shown
_FAILURES_SHOWN = 3
_FEW_FAILURES = 10  # whatever their share, so few do not stop a stage before its end


def progress(label: str, total: int | None, unit: str) -> "tqdm[Any]":
    """A bar on standard error, unless another is open or the `agentr` logger is quieter than INFO."""
    interval = 0.2 if sys.stderr.isatty() else 15
    hidden = not log.isEnabledFor(logging.INFO) or any(not bar.disable for bar in _bars)  # closing disables a bar
    bar: tqdm[Any] = tqdm(desc=label, total=total, unit=unit, mininterval=interval, disable=hidden)
    if not hidden:
        _bars[:] = [bar]
    return bar


def given_adapter(settings: Settings) -> Path | None:
    """The folder that `adapter` names. A run stands for its newest adapter."""
    if settings.adapter is None:
        return None
    folder = Path(settings.adapter).expanduser()
    if trained := [iteration.adapter for iteration in Run(folder).iterations() if iteration.adapter.exists()]:
        folder = trained[-1]
    adapter_config(folder)
    return folder


@dataclass
class Stage:
    """The account of one piece of work on many tasks, wherever they run."""

    name: str
    iteration: int
    run: Run | None
    bar: "tqdm[Any]"
    allowed: float  # failures
    failures: dict[Task, str] = field(default_factory=dict)

    def done(self, task: Task) -> None:
        if self.failures.pop(task, None) is None:  # a worker that took over may succeed where a lost one failed
            self.bar.update()

    def failed(self, task: Task, fault: Exception) -> None:
        if len(self.failures) > self.allowed:  # the stage is stopping, and this one was just as far
            return
        self.done(task)
        self.failures[task] = f"{task.env} task {task.id!r}: {fault}"
        if len(self.failures) <= _FAILURES_SHOWN:
            log.warning("%s", self.failures[task])
        if self.run:
            self.run.record_error(self.iteration, self.name, *task, fault)
        if len(self.failures) > self.allowed:
            first = next(iter(self.failures.values()))
            where = f" All are listed in {self.run.errors}." if self.run else ""
            raise TooManyFailures(
                f"Stopped the {self.name} stage: {len(self.failures)} tasks failed, such as {first}{where} Run it "
                "again to retry them, or raise max_failed to go on without them.",
                {"failed_tasks": len(self.failures), "failures": [first]},
            )


@dataclass
class Session:
    settings: Settings
    pools: dict[str, EnvPool]
    run: Run | None = None
    today: date = field(default_factory=date.today)
    sampler: Sampler | None = None  # made on first use, so that a finished run loads nothing
    _adapter: Path | None = None
    _in_use: bool = False

    def __post_init__(self) -> None:
        self._gate = PriorityGate(self.settings.concurrency)

    def actor_before(self, iteration: int) -> Path | None:
        """The adapter that searches and judges in an iteration."""
        earlier = [it.adapter for it in self.run.iterations() if it.number < iteration] if self.run else []
        return next((folder for folder in reversed(earlier) if folder.exists()), None) or given_adapter(self.settings)

    async def use(self, adapter: Path | None) -> None:
        self.sampler = self.sampler or backends.make_sampler(self.settings, self.today)
        if not self._in_use or adapter != self._adapter:
            await self.sampler.use(adapter)
        self._adapter, self._in_use = adapter, True

    async def check_servers(self) -> None:
        """Find out that a server is down, or cannot load adapters, before the training that would need it."""
        self.sampler = self.sampler or backends.make_sampler(self.settings, self.today)
        if isinstance(self.sampler, backends.Served):
            await self.sampler.check(adapters=True)

    async def release(self) -> None:
        """Hand the model's memory to the trainer."""
        if self.sampler is not None:
            await self.sampler.release()
        self._in_use = False

    def actor(self, task: Task, sampling: Sampling | None = None) -> Actor:
        assert self.sampler is not None, "call use() first"
        return Actor(self.sampler, self._gate, sampling or self.settings.sampling, f"{task.env}/{task.id}")

    def env_seed(self, iteration: int, task: Task) -> int:
        return derive_seed(self.settings.seed, "environment", iteration, *task)

    def repeats(self) -> Counter[str]:
        """Environment work that crowding and faults have added. It depends on timing, so no tree counts it."""
        counts = sum((pool.counts for pool in self.pools.values()), Counter[str]())
        return Counter(env_steps=counts["repeated_steps"], env_retries=counts["env_retries"])

    async def train_tasks(self, iteration: int) -> list[Task]:
        window = iteration - 1 if self.settings.search.new_tasks else 0
        return await self._tasks("train", self.settings.tasks, self.settings.seed, window)

    async def eval_tasks(self) -> list[Task]:
        """The same for every seed, so that runs can be compared."""
        return await self._tasks(self.settings.eval.split, self.settings.eval.tasks, "evaluation", 0)

    async def _tasks(
        self, split: str, choice: TaskChoice | dict[str, TaskChoice] | None, seed: object, window: int
    ) -> list[Task]:
        if isinstance(choice, dict) and (strangers := choice.keys() - self.pools.keys()):
            raise UsageError(f"tasks.{min(strangers)} names no environment of this run: {', '.join(self.pools)}.")
        validating = self.settings.eval.split == "validation"
        placed = []
        for name, pool in self.pools.items():
            own = choice.get(name) if isinstance(choice, dict) else choice
            ids = await choose_tasks(pool, split, own, seed, validating=validating, window=window)
            placed += [(index / len(ids), Task(name, id)) for index, id in enumerate(ids)]
        # Environments take turns, so that a slow one does not leave the engine idle.
        return [task for _, task in sorted(placed, key=lambda entry: entry[0])]

    @contextmanager
    def stage(self, name: str, iteration: int, count: int, done_before: int = 0) -> Iterator[Stage]:
        allowed = max(_FEW_FAILURES, self.settings.max_failed * (count + done_before))
        with progress(f"{name} {iteration}" if self.run else name, count, "task") as bar:
            yield Stage(name, iteration, self.run, bar, allowed)

    async def for_tasks(
        self,
        stage: str,
        iteration: int,
        tasks: Sequence[Task],
        work: Callable[[Task], Coroutine[Any, Any, T]],
        collect: Callable[[T], None],
        done_before: int = 0,
    ) -> list[str]:
        """Work on every task, and return what went wrong. A fault fails its task alone, and is recorded.

        Failures beyond the share `max_failed` of these tasks and those `done_before` raise `TooManyFailures`.
        """

        async def guarded(task: Task) -> list[T]:
            try:
                result = await work(task)
            except TASK_FAULTS as fault:
                account.failed(task, fault)
                return []
            account.done(task)
            return [result]

        def collect_result(results: list[T]) -> None:
            for result in results:
                collect(result)

        if not tasks:
            return []
        self._gate.expect(len(tasks))
        with self.stage(stage, iteration, len(tasks), done_before) as account:
            await for_each(tasks, guarded, collect_result, self.settings.concurrency)
        return list(account.failures.values())


@asynccontextmanager
async def open_session(settings: Settings, *, envs: bool = True) -> AsyncIterator[Session]:
    names = [env_name(reference) for reference in settings.env] if envs else []
    if envs and not names:
        raise UsageError("No environment is set. Pass --env, such as --env textcraft or --env file.py:Class.")
    if len(set(names)) < len(names):
        raise UsageError("Two environments share a name. Give one an alias: --env NAME --set envs.NAME.use=...")
    options = {name.lower(): values for name, values in settings.envs.items()}
    for stranger in sorted(options.keys() - names) if envs else ():
        log.warning("The settings envs.%s are unused: this run's environments are %s.", stranger, ", ".join(names))
    specs = [load_env(reference, options.get(name)) for reference, name in zip(settings.env, names, strict=False)]
    async with AsyncExitStack() as stack:
        pools = {}
        for spec in specs:
            pool = EnvPool(
                spec,
                max_instances=settings.pool.max_instances,
                timeout=settings.pool.timeout,
                verbatim=settings.sampling.tools == "verbatim",
            )
            pools[spec.name] = await stack.enter_async_context(pool)
        session = Session(settings, pools)
        try:
            yield session
        finally:
            if session.sampler is not None:
                await session.sampler.close()
