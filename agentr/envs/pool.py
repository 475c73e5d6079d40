"""A bounded set of live instances of one environment, lent to episodes a call at a time."""

import asyncio
import logging
import math
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import TracebackType
from typing import Any, Self

from agentr.chat.grammar import DEFAULT_GRAMMAR, THOUGHT, Grammar, read_reply, write_reply
from agentr.envs.instance import Instance
from agentr.envs.registry import EnvSpec
from agentr.envs.working_folder import working_folder
from agentr.errors import AgentRError, EnvironmentFault, UsageError
from agentr.files import sanitize

log = logging.getLogger(__name__)
_SLOW_START_SECONDS = 3600.0
_OPTIONAL_METHODS = (
    "demonstration",
    "demonstration_tasks",
    "expert",
    "wrong_actions",
    "resolve_task",
    "outcome",
    "measures",
    "out_of_turns",
    "step_reply",
    "snapshot",
    "restore",
)

_MANY_EVICTIONS = 4  # for each instance
_FILES_AN_INSTANCE = 4
_ADDRESSES_A_THREAD = 160 * 2**20  # twice its stack and its share of the heap, so that half is left for the rest


def _instances_allowed() -> float:
    """How many instances with a thread and a few files each fit in the limits that `ulimit` has set."""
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
    reflection_action: str
    reward_range: tuple[float, float]
    max_turns: int | None
    credit: str
    format_demonstrations: bool
    repeatable: bool

    def __init__(self, spec: EnvSpec, *, max_instances: int | None = None, timeout: float = 120.0) -> None:
        self.spec = spec
        self.name = spec.name
        self.counts: Counter[str] = Counter()
        self.held_out: list[str] = []  # the run's validation tasks, which nothing may train on; see splits.py
        self.warned: set[str] = set()  # what has been said about its tasks
        self._limit = max_instances
        self._timeout = timeout
        self._live: set[Instance] = set()
        self._free: list[Instance] = []
        self._parked: dict[object, Instance] = {}
        self._lingering: dict[object, asyncio.Handle] = {}  # owners whose permit is about to be given back

    async def __aenter__(self) -> Self:
        if getattr(self.spec.cls, "slow_start", False):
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

    def _describe(self, env: Any) -> None:
        self._methods = {name for name in _OPTIONAL_METHODS if callable(getattr(env, name, None))}
        self.instructions = self.instructions_of(env) if hasattr(env, "instructions") else ""
        self.reflection_action = self._optional(env, "reflection_action", str) or "wait"
        self.grammar = self.grammar_of(env)
        self.max_turns = self._optional(env, "max_turns", int)
        self.credit = self._optional(env, "credit", str) or ""
        self.format_demonstrations = bool(getattr(env, "format_demonstrations", False))
        self.repeatable = getattr(env, "repeatable", True)
        if not isinstance(self.repeatable, bool):
            raise UsageError(f"{self.name}.repeatable must be True or False, not {self.repeatable!r}.")
        if self.offers("snapshot") != self.offers("restore"):
            log.warning("%s lacks snapshot() or restore(), so it returns to a state by replay.", self.name)
            self._methods -= {"snapshot", "restore"}
        match getattr(env, "reward_range", (0.0, 1.0)):
            case (int() | float() as low, int() | float() as high) if 0 < high - low < float("inf"):
                self.reward_range = (low, high)
            case other:
                raise UsageError(f"{self.name}.reward_range must be two finite numbers, low then high, not {other}.")
        limits = [limit for limit in (self._limit, self._optional(env, "max_instances", int)) if limit]
        usual = self._optional(env, "default_instances", int) or (256 if getattr(env, "blocking", True) else 0)
        self._size = min(limits, default=int(min(usual, _instances_allowed())) if usual else 8192)
        self._permits = asyncio.Semaphore(self._size)

    def instructions_of(self, env: Any) -> str:
        instructions = getattr(env, "instructions", None)
        if not isinstance(instructions, str):
            raise UsageError(f"{self.name} needs an `instructions` string that tells the actor what it can do.")
        return sanitize(instructions)

    def grammar_of(self, env: Any) -> Grammar:
        try:
            grammar = getattr(env, "reply_grammar", DEFAULT_GRAMMAR)
        except ValueError as error:
            raise UsageError(f"{self.name}: {error}") from error
        if grammar is DEFAULT_GRAMMAR:
            return DEFAULT_GRAMMAR
        if not isinstance(grammar, Grammar):
            raise UsageError(f"{self.name}.reply_grammar must be an instance of agentr.chat.grammar.Grammar.")
        stop = grammar.stop
        if not isinstance(stop, tuple | list) or not all(mark and isinstance(mark, str) for mark in stop):
            raise UsageError(f"{self.name}.reply_grammar.stop must be a tuple of strings, none empty, not {stop!r}.")
        written = write_reply(grammar, self.reflection_action, THOUGHT).text
        if THOUGHT not in written or read_reply(grammar, written).action != self.reflection_action:
            raise UsageError(
                f"{self.name}.reply_grammar writes a reflection as {written!r}. That must hold the thought as it was "
                f"given, and parse() must find the action {self.reflection_action!r} in it."
            )
        return grammar

    def _optional(self, env: Any, name: str, kind: type) -> Any:
        value = getattr(env, name, None)
        if value is not None and (not isinstance(value, kind) or (isinstance(value, int) and value < 1)):
            wanted = "a string" if kind is str else "a whole number above 0"
            raise UsageError(f"{self.name}.{name} must be {wanted}, not {value!r}.")
        return value

    def offers(self, method: str) -> bool:
        return method in self._methods

    async def take(self, owner: object = None) -> tuple[Instance, bool]:
        """An instance, and whether it is the one that `owner` parked. Follow with `put` or `discard`."""
        if (release := self._lingering.pop(owner, None)) is not None:
            release.cancel()
        else:
            await self._permits.acquire()
        if (instance := self._parked.pop(owner, None)) is not None:
            return instance, True
        if self._free:
            return self._free.pop(), False
        if len(self._live) >= self._size:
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
        if self.counts["evictions"] == _MANY_EVICTIONS * self._size and not (
            self.repeatable or self.offers("snapshot")
        ):
            log.warning(
                "%s has more episodes under way than its %d instances, so many are replayed once more. To spare that, "
                "raise pool.max_instances or lower concurrency.",
                *(self.name, self._size),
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
            tasks = await instance.call("tasks", split)
        if isinstance(tasks, str) or not hasattr(tasks, "__iter__"):
            raise UsageError(f"{self.name}.tasks({split!r}) must return a list of ids, not {type(tasks).__name__}.")
        tasks = list(tasks)
        if not all(isinstance(task, str) for task in tasks):
            raise UsageError(f"{self.name}.tasks({split!r}) must return its ids as strings.")
        return tasks

    async def resolve(self, task: str) -> str:
        """The environment's own id for a task that a user named."""
        if not self.offers("resolve_task"):
            return task
        async with self.borrow() as instance:
            try:
                return str(await instance.call("resolve_task", task))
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
