"""An episode is a task, a seed and its turns. Its live state is restored from those, by checked replay."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Self

from agentr.chat.grammar import DEFAULT_GRAMMAR, THOUGHT, Grammar, scripted_reply, write_reply
from agentr.chat.messages import Conversation
from agentr.chat.replies import Reply
from agentr.chat.turns import REFLECTION_ANSWER, Turn, conversation
from agentr.envs.contract import (
    Played,
    checked_measures,
    checked_observation,
    checked_outcome,
    checked_played,
    checked_reward,
    checked_step,
    scaled_outcome,
)
from agentr.envs.instance import Instance
from agentr.envs.pool import EnvPool
from agentr.errors import EnvironmentFault, ReplayMismatch, RewardFault

_ATTEMPTS = 2  # after a fault, one more try on a new instance


class Episode:
    """Start one with `await Episode.start(...)`, and `close()` it so that its instance is reused."""

    def __init__(
        self, pool: EnvPool, task: str, seed: int, opening: Conversation, grammar: Grammar, turns: Iterable[Turn] = ()
    ) -> None:
        self.pool = pool
        self.task = task
        self.seed = seed
        self.opening = opening  # the task's instructions, tools and first observation
        self.grammar = grammar
        self.turns = list(turns)
        self.counts: Counter[str] = Counter()  # shared with `at`; the same however crowded the pool is
        self._played = 0  # how many of the turns the parked instance has seen
        self._start_outcome = 0.0
        self.measures: dict[str, float] = {}  # the environment's, as of the reset or this episode's latest step
        self._start_measures: dict[str, float] = {}

    @classmethod
    async def start(cls, pool: EnvPool, task: str, seed: int) -> Self:
        for attempt in range(1, _ATTEMPTS + 1):
            instance, _ = await pool.take()
            try:
                opening, grammar = await _reset(pool, instance, task, seed)
                measures = await _measures(instance)
            except BaseException as error:
                await _give_up_or_retry(pool, instance, error, attempt)
            else:
                break
        episode = cls(pool, task, seed, opening, grammar)
        low, high = pool.reward_range
        episode._start_outcome = 0.0 if instance.has("outcome") else min(1.0, max(0.0, -low / (high - low)))
        episode.measures = episode._start_measures = measures
        pool.put(instance, episode)
        return episode

    @property
    def first(self) -> str:
        """The first observation."""
        return self.opening.messages[-1].content

    @property
    def conversation(self) -> Conversation:
        return conversation(self.opening, self.turns)

    @property
    def reflection_form(self) -> Turn | None:
        """A reflection in the environment's own grammar, if it has one, with `THOUGHT` in the thought's place."""
        grammar, action = self.grammar, self.pool.reflection_action
        if grammar is DEFAULT_GRAMMAR:
            return None
        reply = write_reply(grammar, action, THOUGHT).text
        return Turn(reply, action, REFLECTION_ANSWER, reflection=True, from_tool=grammar.calls_tool(action))

    @property
    def done(self) -> bool:
        return bool(self.turns) and self.turns[-1].done

    @property
    def outcome(self) -> float:
        return self.turns[-1].outcome if self.turns else self._start_outcome

    def at(self, turns: Iterable[Turn]) -> "Episode":
        """Another episode of this task and seed, after `turns`. It costs nothing until it steps."""
        other = Episode(self.pool, self.task, self.seed, self.opening, self.grammar, turns)
        other.counts, other._start_outcome = self.counts, self._start_outcome
        other._start_measures = self._start_measures
        other.measures = self.measures if other.turns == self.turns else self._start_measures
        return other

    def close(self) -> None:
        self.pool.release(self)

    def is_reflection(self, action: str | None) -> bool:
        return action is not None and action.rstrip(".").lower() == self.pool.reflection_action.lower()

    async def take(self, reply: Reply, recorded: str = "") -> Turn:
        """Play one reply. A reflection, or a reply without an action, uses a turn but not the environment.

        `recorded` comes from an earlier turn with this action, and stands in for whatever is unrepeatable in it.
        """
        action = reply.action
        from_tool = action is not None and not reply.calls and self.grammar.calls_tool(action)
        said = partial(Turn, reply.text, action, from_tool=from_tool, reasoning=reply.reasoning, calls=reply.calls)
        if action is None:
            turn = said(self.grammar.no_action, valid=False, outcome=self.outcome)
        elif self.is_reflection(action):
            turn = said(REFLECTION_ANSWER, reflection=True, outcome=self.outcome)
        else:
            played, outcome = await self._step(reply, recorded)
            turn = said(*played.step, outcome=outcome, recorded=played.recorded, results=played.results)
        self.turns.append(turn)
        return turn

    async def act(self, action: str, recorded: str = "") -> Turn:
        """Play an action as if the actor had written it."""
        return await self.take(write_reply(self.grammar, action), recorded)

    async def ask(self, method: str) -> list[str]:
        """The actions of `demonstration` or `wrong_actions`, called on a freshly reset instance."""
        if method == "demonstration":
            return [reply.action or "" for reply in await self.demonstration()]
        return await self._ask_after_reset(method)

    async def demonstration(self) -> list[Reply]:
        return [scripted_reply(self.grammar, item) for item in await self._ask_after_reset("demonstration")]

    async def expert(self) -> list[Reply] | None:
        """The replies with which the environment's expert would finish from here, or None if it is lost."""
        instance, ours = await self.pool.take(self)
        try:
            await self._catch_up(instance, ours)
            items = await instance.call("expert")
        except BaseException:
            await self.pool.discard(instance)
            raise
        self._played = len(self.turns)
        self.pool.put(instance, self)
        if items is None:
            return None
        return [scripted_reply(self.grammar, item) for item in self._texts(items, "expert")]

    async def _ask_after_reset(self, method: str) -> list[str]:
        async with self.pool.borrow() as instance:
            await self._reset(instance)
            return self._texts(await instance.call(method), method)

    def _texts(self, items: object, method: str) -> list[str]:
        if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
            raise EnvironmentFault(f"{self.pool.name}.{method}() must return a list of action strings.")
        return list(items)

    async def out_of_turns(self) -> float:
        """The environment's reward for an episode that stops here, unfinished. Nothing may be played after it."""
        if self.done or not self.pool.offers("out_of_turns"):
            return 0.0
        instance, ours = await self.pool.take(self)
        try:
            await self._catch_up(instance, ours)
            reward = checked_reward(await instance.call("out_of_turns"), "out_of_turns")
        except BaseException:
            await self.pool.discard(instance)
            raise
        self.pool.put(instance)
        return reward

    async def _step(self, reply: Reply, recorded: str) -> tuple[Played, float]:
        for attempt in range(1, _ATTEMPTS + 1):
            instance, ours = await self.pool.take(self)
            try:
                await self._catch_up(instance, ours)
                self.pool.counts["env_steps"] += 1
                played = await _play(instance, reply, recorded)
                if instance.has("outcome"):
                    outcome = checked_outcome(await instance.call("outcome"))
                else:
                    total = sum(turn.reward for turn in self.turns) + played.step.reward
                    outcome = scaled_outcome(total, self.pool.reward_range)
                self.measures = await _measures(instance)
            except BaseException as error:
                # The step may have happened, so it is never sent to this instance again.
                await _give_up_or_retry(self.pool, instance, error, attempt)
            else:
                break
        self.counts["env_steps"] += 1 + sum(turn.reaches_environment for turn in self.turns[self._played :])
        self._played = len(self.turns) + 1
        self.pool.put(instance, self)
        self.counts.update(played.counted)
        return played, outcome

    async def _reset(self, instance: Instance) -> None:
        opening, _ = await _reset(self.pool, instance, self.task, self.seed)
        if (first := opening.messages[-1].content) != self.first:
            raise self._mismatch("the first observation", self.first, first)
        if opening != self.opening:
            raise self._mismatch("the instructions and tools", self.opening, opening)

    async def _catch_up(self, instance: Instance, ours: bool) -> None:
        if not ours:
            await self._reset(instance)
        seen = self._played if ours else 0
        for number, turn in enumerate(self.turns[seen:], seen + 1):
            if turn.reaches_environment:
                self.pool.counts["env_steps"] += 1
                self.pool.counts["repeated_steps"] += number <= self._played
                step = (await _play(instance, turn.as_reply(), turn.recorded)).step
                stored = (turn.observation, turn.reward, turn.done)
                if step[:3] != stored:
                    raise self._mismatch(f"step {number} ({turn.action!r})", stored, step[:3])

    def _mismatch(self, place: str, stored: object, replayed: object) -> ReplayMismatch:
        before, after = repr(stored), repr(replayed)
        shared = next((i for i, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), 0)
        window = slice(max(0, shared - 40), shared + 80)
        return ReplayMismatch(
            f"{self.pool.name} is not repeatable: on task {self.task!r}, {place} gave {before[window]} and on "
            f"replay {after[window]}. Draw all chance from the seed given to reset(), and sort sets before use."
        )


async def _reset(pool: EnvPool, instance: Instance, task: str, seed: int) -> tuple[Conversation, Grammar]:
    """Instructions and tools are read after the reset, since they may differ by task."""
    first = checked_observation(await instance.call("reset", task, seed), "reset")
    grammar = pool.grammar_of(instance.env)
    return grammar.opening(pool.instructions_of(instance.env), first), grammar


async def _play(instance: Instance, reply: Reply, recorded: str) -> Played:
    if instance.has("step_reply"):
        return checked_played(await instance.call("step_reply", reply.action, reply.whole, recorded))
    return Played(checked_step(await instance.call("step", reply.action)))


async def _measures(instance: Instance) -> dict[str, float]:
    return checked_measures(await instance.call("measures")) if instance.has("measures") else {}


async def _give_up_or_retry(pool: EnvPool, instance: Instance, error: BaseException, attempt: int) -> None:
    await pool.discard(instance)
    if (
        attempt == _ATTEMPTS
        or not isinstance(error, EnvironmentFault)
        or isinstance(error, ReplayMismatch | RewardFault)
    ):
        raise error
    pool.counts["env_retries"] += 1
