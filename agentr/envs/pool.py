"""A bounded set of live instances of one environment, lent to episodes a call at a time."""

import asyncio
import logging
import math
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import TracebackType
from typing import Self

from agentr.chat.grammar import Grammar
from agentr.envs.contract import Environment, Hooks
from agentr.envs.instance import Instance
from agentr.envs.registry import EnvSpec
from agentr.envs.traits import Hook, Traits, grammar_of, instructions_of
from agentr.envs.working_folder import working_folder
from agentr.errors import AgentRError, EnvironmentFault, UsageError

log = logging.getLogger(__name__)
_SLOW_START_SECONDS = 3600.0
_THREADED_INSTANCES = 256
_THREADLESS_INSTANCES = 8192
_MANY_EVICTIONS = 4  # for each instance
_FILES_AN_INSTANCE = 4
_ADDRESSES_A_THREAD = 160 * 2**20  # twice its stack and its share of the heap, so that half is left for the rest


def _instances_allowed() -> float:
    """Count how many instances with a thread and a few files each fit in the limits that `ulimit` has set."""
    if sys.platform == "win32":
        return math.inf
    import resource

    shares = {resource.RLIMIT_NOFILE: _FILES_AN_INSTANCE, resource.RLIMIT_AS: _ADDRESSES_A_THREAD}
    limits = ((resource.getrlimit(kind)[0], share) for kind, share in shares.items())
    return min((max(1, limit // share) for limit, share in limits if limit != resource.RLIM_INFINITY), default=math.inf)


class EnvPool:
    """Use as `async with EnvPool(spec) as pool`.

    Between its steps an episode leaves its instance parked here. A full pool hands the longest-parked instance to
    whoever needs one, and its episode later replays. Nobody holds one while waiting, so nothing can deadlock.
    """

    instructions: str  # these two as they are before any reset; an episode has its task's own
    grammar: Grammar
    traits: Traits

    def __init__(self, spec: EnvSpec, *, max_instances: int | None = None, timeout: float = 120.0) -> None:
        self.spec = spec
        self.name = spec.name
        self.counts: Counter[str] = Counter()
        self.held_out: list[str] = []  # the run's validation tasks, which nothing may train on; see splits.py
        self.evaluated: set[str] = set()  # tasks that it also lists for training, and that are left out there
        self.kept_splits: dict[str, list[str]] = {}  # a stored run's, in the place of its own
        self.carves_by_rank = True  # or by each task's id, which suits a task file that may grow
        self.warned: set[str] = set()  # what has been said about its tasks
        self._limit = max_instances
        self._timeout = timeout
        self._live: set[Instance] = set()
        self._free: list[Instance] = []
        self._parked: dict[object, Instance] = {}
        self._lingering: dict[object, asyncio.Handle] = {}  # owners whose permit is about to be given back

    async def __aenter__(self) -> Self:
        if self.spec.traits.slow_start:
            await self._close(await self._open(_SLOW_START_SECONDS))
        instance = await self._open()
        try:
            self._describe(instance.env)
        except BaseException:
            await self._close(instance)
            raise
        self._free.append(instance)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await asyncio.gather(*(self._close(instance) for instance in list(self._live)))
        working_folder.forget()

    def _describe(self, env: object) -> None:
        self.traits = Traits.of(self.name, env)
        self.instructions = instructions_of(self.name, env, default="")
        self.grammar = grammar_of(self.name, env, self.traits.reflection_action)
        self.size = self._choose_size()
        self._permits = asyncio.Semaphore(self.size)

    def _choose_size(self) -> int:
        limits = [limit for limit in (self._limit, self.traits.max_instances) if limit]
        if limits:
            return min(limits)
        if self.traits.default_instances or self.spec.traits.blocking:
            return int(min(self.traits.default_instances or _THREADED_INSTANCES, _instances_allowed()))
        return _THREADLESS_INSTANCES

    @property
    def repeatable(self) -> bool:
        return self.traits.repeatable

    def offers(self, hook: Hook) -> bool:
        """Whether the environment defines an optional method, such as `Hooks.expert`."""
        return hook in self.traits.hooks

    async def take(self, owner: object = None) -> tuple[Instance, bool]:
        """Return an instance, and whether it is the one that `owner` parked. Follow with `put` or `discard`."""
        if (release := self._lingering.pop(owner, None)) is not None:
            release.cancel()
        else:
            await self._permits.acquire()
        if (instance := self._parked.pop(owner, None)) is not None:
            return instance, True
        if self._free:
            return self._free.pop(), False
        if len(self._live) >= self.size:
            self._note_crowding()
            return self._parked.pop(next(each for each in self._parked if each not in self._lingering)), False
        try:
            return await self._open(), False
        except BaseException:
            self._permits.release()
            raise

    def put(self, instance: Instance, owner: object = None) -> None:
        if owner is None:
            self._set_free(instance)
        else:
            self._parked[owner] = instance
        if owner is None or self.repeatable:
            self._permits.release()
        else:  # a replay would repeat side effects, so an episode that steps again at once keeps its instance
            self._lingering[owner] = asyncio.get_running_loop().call_soon(self._stop_lingering, owner)

    def _stop_lingering(self, owner: object) -> None:
        del self._lingering[owner]
        self._permits.release()

    def _note_crowding(self) -> None:
        self.counts["evictions"] += 1
        replays_are_harmless = self.repeatable or self.offers(Hooks.snapshot)
        if self.counts["evictions"] == _MANY_EVICTIONS * self.size and not replays_are_harmless:
            log.warning(
                "%s has more episodes under way than its %d instances, so many are replayed once more. To spare that, "
                "raise pool.max_instances or lower concurrency.",
                *(self.name, self.size),
            )

    def release(self, owner: object) -> None:
        if (instance := self._parked.pop(owner, None)) is not None:
            self._set_free(instance)

    def _set_free(self, instance: Instance) -> None:
        instance.abandon()
        self._free.append(instance)

    async def discard(self, instance: Instance) -> None:
        """Close an instance whose state is unknown."""
        try:
            await self._close(instance)
        finally:
            self._permits.release()

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Instance]:
        instance, _ = await self.take()
        try:
            yield instance
        except BaseException:
            await self.discard(instance)
            raise
        self.put(instance)

    async def tasks(self, split: str) -> list[str]:
        async with self.borrow() as instance:
            tasks = await instance.call(Environment.tasks, split)
        tasks = self.kept_splits.get(split, tasks)
        if isinstance(tasks, str) or not hasattr(tasks, "__iter__"):
            raise UsageError(f"{self.name}.tasks({split!r}) must return a list of ids, not {type(tasks).__name__}.")
        tasks = list(tasks)
        if not all(isinstance(task, str) for task in tasks):
            raise UsageError(f"{self.name}.tasks({split!r}) must return its ids as strings.")
        return tasks

    async def resolve(self, task: str) -> str:
        """Return the environment's own id for a task that a user named."""
        if not self.offers(Hooks.resolve_task):
            return task
        async with self.borrow() as instance:
            try:
                return str(await instance.call(Hooks.resolve_task, task))
            except EnvironmentFault as fault:
                if not isinstance(fault.__cause__, ValueError):
                    raise
                reason = fault.__cause__
        raise UsageError(f"{self.name}: {reason}")

    async def _open(self, seconds: float = 0) -> Instance:
        instance = Instance(self.spec, max(self._timeout, seconds))
        self._live.add(instance)
        try:
            await instance.open()
        except BaseException:
            await self._close(instance)
            raise
        return instance

    async def _close(self, instance: Instance) -> None:
        try:
            await instance.close()
        except AgentRError as error:
            log.warning("%s", error)
        finally:
            self._live.discard(instance)
