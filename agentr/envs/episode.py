"""An episode is a task, a seed and its turns. `restoring.py` brings back its live state from those.

Where the environment is not repeatable, `turns` stay as they were stored, and `as_played` gives what the live instance
was really asked and answered.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Self

from agentr.chat.cuts import cut_like, halved, is_cut, results_of
from agentr.chat.grammar import DEFAULT_GRAMMAR, THOUGHT, Grammar, scripted_reply, write_reply
from agentr.chat.messages import Conversation
from agentr.chat.replies import Reply
from agentr.chat.text_protocol import spelled_out
from agentr.chat.turns import REFLECTION_ANSWER, Prompts, Turn
from agentr.envs.contract import Hooks, Played, checked_outcome, checked_reward, scaled_outcome
from agentr.envs.instance import Instance
from agentr.envs.plays import Diverged, LivePlay
from agentr.envs.pool import EnvPool
from agentr.envs.restoring import Restorer, recall
from agentr.envs.snapshots import Snapshots
from agentr.envs.stepping import ATTEMPTS, give_up_or_retry, measures_of, play, reset, turn_of
from agentr.envs.tools.grammar import ToolGrammar
from agentr.envs.traits import Hook
from agentr.errors import EnvironmentFault
from agentr.trajectory import Start, Trajectory
from agentr.types import Ending, Step, Task


class Replay(NamedTuple):
    """How stored turns went when `Episode.replay` played them again."""

    turns: list[Turn]  # as they went now; fewer than were stored if the replay stopped early
    differs: bool = False  # the last of them is not the same as the stored one
    diverged: Diverged | None = None  # why the environment could not return to the state before the next one


class Episode:
    """Start one with `await Episode.start(...)`, and `close()` it so that its instance is reused."""

    def __init__(self, live: Restorer, turns: Iterable[Turn] = ()) -> None:
        self._live = live
        self.pool, self.task, self.seed, self.counts = live.pool, live.task, live.seed, live.counts
        self.turns = list(turns)
        self._prompts = Prompts()
        self._start_outcome = 0.0
        self.measures: dict[str, float] = {}  # the environment's, as of the reset or this episode's latest step
        self._start_measures: dict[str, float] = {}

    @classmethod
    async def start(cls, pool: EnvPool, task: str, seed: int, like: Iterable[Turn] = ()) -> Self:
        """Start a task. An environment that keeps records opens as it did before the turns `like`."""
        for attempt in range(1, ATTEMPTS + 1):
            instance, _ = await pool.take()
            try:
                await recall(instance, like)
                opening, grammar = await reset(pool, instance, task, seed)
                live = Restorer(
                    pool, task, seed, opening, grammar, Snapshots() if pool.offers(Hooks.snapshot) else None
                )
                if not pool.repeatable:
                    live.play = LivePlay(opening)
                measures = await measures_of(instance)
                await live.save(instance, [])
            except BaseException as error:
                await give_up_or_retry(pool, instance, error, attempt)
            else:
                break
        episode = cls(live)
        if not instance.has(Hooks.outcome):
            low, high = pool.traits.reward_range
            episode._start_outcome = min(1.0, max(0.0, -low / (high - low)))
        episode.measures = episode._start_measures = measures
        pool.put(instance, episode)
        return episode

    @classmethod
    async def start_of(cls, pool: EnvPool, stored: Trajectory) -> Self | None:
        """Start the task and seed of `stored`, ready for `replay(stored.turns)` or `at(stored.turns[:n])`.

        Returns None if it has no seed, as in a log, or if the environment now opens differently.
        """
        if stored.seed is None:
            return None
        episode = await cls.start(pool, stored.task.id, stored.seed, stored.turns)
        if episode.opens_as(stored.opening):
            return episode
        episode.close()
        return None

    @property
    def opening(self) -> Conversation:
        """The task's instructions, tools and first observation."""
        return self._live.opening

    @property
    def first(self) -> str:
        """The first observation."""
        return self.opening.messages[-1].content

    @property
    def conversation(self) -> Conversation:
        return self._prompts.after(self.opening, self.turns)

    @property
    def grammar(self) -> Grammar:
        return self._live.grammar.after(self.turns)

    @property
    def reflection_form(self) -> Turn | None:
        """A reflection in the environment's own grammar, if it has one, with `THOUGHT` in the thought's place."""
        grammar, action = self.grammar, self.pool.traits.reflection_action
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
        """Make another episode of this task and seed, after `turns`. It costs nothing until it steps."""
        other = Episode(self._live.another(), turns)
        other._start_outcome, other._start_measures = self._start_outcome, self._start_measures
        other.measures = self.measures if other.turns == self.turns else self._start_measures
        return other

    def opens_as(self, stored: Conversation) -> bool:
        """Whether turns that followed `stored` can be played here. If it is not repeatable, it takes that opening."""
        live = self._live
        if isinstance(live.grammar, ToolGrammar) and self.opening != stored == spelled_out(self.opening):
            # It was stored with its tools and calls as text.
            live.opening, live.grammar = stored, replace(live.grammar, structured=False)
        if stored != self.opening and not self.pool.repeatable:
            self.close()
            live.opening, live.play, live.snapshots = stored, None, live.snapshots and Snapshots()
        return stored == self.opening

    def as_played(self) -> tuple[Conversation, list[Turn]]:
        """Return the opening and the turns of one real play. It holds once the episode has stepped."""
        if (real := self._live.play) is None:
            return self.opening, self.turns
        live = real.in_place_of(self.turns)
        return real.opening, [cut_like(turn, own.observation) for turn, own in zip(live, self.turns, strict=True)]

    def cut_last_results(self) -> bool:
        """Halve the last turn's tool results, which overflow the context. False if it has none that is long."""
        is_ours = isinstance(self._live.grammar, ToolGrammar) and self.grammar.rules is None  # a program's are its own
        shorter = halved(self.turns[-1]) if self.turns and is_ours else None
        if shorter is None:
            return False
        before, after = (sum(map(is_cut, results_of(turn))) for turn in (self.turns[-1], shorter))
        self.counts["tool_results_cut"] += after - before
        self.turns[-1] = shorter
        return True

    def trajectory(self, ending: Ending | None = None, start: Start = Start.PLAIN, given: int = 0) -> Trajectory:
        """Return the record of this episode, as one real play had it."""
        opening, turns = self.as_played()
        task = Task(self.pool.name, self.task)
        return Trajectory(task, self.seed, opening, tuple(turns), self.outcome, ending, start, given, self.measures)

    def in_this_play(self, reply: Reply) -> Reply:
        """Give a stored reply the ids of `as_played`."""
        return self._live.in_this_play(reply)

    def close(self) -> None:
        self.pool.release(self)

    def is_reflection(self, action: str | None) -> bool:
        return action is not None and action.rstrip(".").lower() == self.pool.traits.reflection_action.lower()

    async def take(self, reply: Reply, recorded: str = "", *, stored_observation: str | None = None) -> Turn:
        """Play one reply. A reflection, or a reply without an action, uses a turn but not the environment.

        `recorded` comes from an earlier turn with this action, and stands in for whatever is unrepeatable in it.
        `stored_observation` is that turn's observation, whose ids the replies after it may use.
        """
        if reply.action is None:
            played = Played(Step(self.grammar.no_action, 0.0, False, valid=False))
            turn = turn_of(self._live.grammar, reply, played, self.outcome)
        elif self.is_reflection(reply.action):
            played = Played(Step(REFLECTION_ANSWER, 0.0, False))
            turn = turn_of(self._live.grammar, reply, played, self.outcome, reflection=True)
        else:
            turn = await self._step(reply, recorded, stored_observation)
        self.turns.append(turn)
        return turn

    async def replay(
        self,
        stored: Iterable[Turn],
        *,
        same: Callable[[Turn, Turn], bool] | None = None,
        use_recorded: bool = True,
        keep_open: bool = False,
    ) -> Replay:
        """Play stored turns again after this episode's own, and close it unless the caller will play on.

        Stops when the episode ends, or after the first turn for which `same(stored, played)` is false. Without
        `use_recorded`, what a step drew from outside, such as a simulated user's answer, is drawn anew.
        """
        played: list[Turn] = []
        try:
            for turn in stored:
                recorded = turn.recorded if use_recorded else ""
                played.append(await self.take(turn.as_reply(), recorded, stored_observation=turn.observation))
                if same and not same(turn, played[-1]):
                    return Replay(played, differs=True)
                if self.done:
                    break
        except Diverged as fault:
            return Replay(played, diverged=fault)
        finally:
            if not keep_open:
                self.close()
        return Replay(played)

    async def act(self, action: str, recorded: str = "") -> Turn:
        """Play an action as if the actor had written it."""
        return await self.take(write_reply(self.grammar, action), recorded)

    async def wrong_actions(self) -> list[str]:
        """Ask the environment for mistakes to plant at the start of this task."""
        return await self._ask_after_reset(Hooks.wrong_actions)

    async def demonstration(self) -> list[Reply]:
        """Ask the environment for replies that solve this task from its start."""
        return [scripted_reply(self.grammar, item) for item in await self._ask_after_reset(Hooks.demonstration)]

    async def solution(self) -> list[str]:
        """Return the actions of `demonstration`."""
        return [reply.action or "" for reply in await self.demonstration()]

    async def expert(self) -> list[Reply] | None:
        """Ask for the replies with which the environment's expert would finish from here. None if it is lost."""
        instance, items = await self._ask_here(Hooks.expert)
        self._live.seen = len(self.turns)
        self.pool.put(instance, self)
        if items is None:
            return None
        return [scripted_reply(self.grammar, text) for text in self._actions(items, Hooks.expert, self._live.play)]

    async def reached_tasks(self) -> list[str]:
        """Ask for the other tasks that this episode's actions would have solved. Nothing may be played after it."""
        instance, tasks = await self._ask_here(Hooks.reached_tasks)
        self.pool.put(instance)
        if not isinstance(tasks, list | tuple) or not all(isinstance(task, str) for task in tasks):
            raise EnvironmentFault(f"{self.pool.name}.reached_tasks() must return a list of task ids.")
        return [task for task in tasks if task != self.task]

    async def out_of_turns(self) -> float:
        """Ask for the reward of an episode that stops here, unfinished. Nothing may be played after it."""
        if self.done or not self.pool.offers(Hooks.out_of_turns):
            return 0.0
        instance, reward = await self._ask_here(Hooks.out_of_turns)
        self.pool.put(instance)
        return checked_reward(reward, "out_of_turns")

    async def _ask_here(self, hook: Hook) -> tuple[Instance, Any]:
        """Call a hook at the end of `turns`. The caller puts the instance back."""
        instance, ours = await self.pool.take(self)
        try:
            await self._live.catch_up(instance, self.turns, ours)
            return instance, await instance.call(hook)
        except BaseException:
            await self.pool.discard(instance)
            raise

    async def _ask_after_reset(self, hook: Hook) -> list[str]:
        async with self.pool.borrow() as instance:
            fresh = await self._live.reset(instance, self.turns)
            return self._actions(await instance.call(hook), hook, fresh)

    def _actions(self, items: object, hook: Hook, live: LivePlay | None) -> list[str]:
        """Check the actions that a hook returned, and give them the stored ids in place of those of `live`."""
        if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
            raise EnvironmentFault(f"{self.pool.name}.{hook.__name__}() must return a list of action strings.")
        if live is None:
            return list(items)
        return [live.as_stored(item) for item in items]

    async def _step(self, reply: Reply, recorded: str, stored_observation: str | None) -> Turn:
        live = self._live
        for attempt in range(1, ATTEMPTS + 1):
            instance, ours = await self.pool.take(self)
            try:
                replayed = await live.catch_up(instance, self.turns, ours)
                sent = live.in_this_play(reply)
                played = await play(self.pool, instance, sent, recorded)
                turn = turn_of(live.grammar, sent, played, await self._outcome_after(instance, played.step))
                turn = cut_like(turn, stored_observation)
                self.measures = await measures_of(instance)
                if live.play:
                    live.play.add(turn, stored_observation)
                    turn = live.play.to_store(turn, reply)
                if live.snapshots and not turn.done:
                    await live.save(instance, [*self.turns, turn])
            except BaseException as error:
                # The step may have happened, so it is never sent to this instance again.
                await give_up_or_retry(self.pool, instance, error, attempt)
            else:
                break
        self.counts["env_steps"] += 1 + replayed
        live.seen = len(self.turns) + 1
        self.pool.put(instance, self)
        self.counts.update(played.counted)
        return turn

    async def _outcome_after(self, instance: Instance, step: Step) -> float:
        if instance.has(Hooks.outcome):
            return checked_outcome(await instance.call(Hooks.outcome))
        earlier = self._live.play.steps if self._live.play else self.turns
        return scaled_outcome(sum(turn.reward for turn in earlier) + step.reward, self.pool.traits.reward_range)
