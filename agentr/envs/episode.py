"""An episode is a task, a seed and its turns. Its live state is restored from those, by checked replay.

Where the environment has them, snapshots take the place of replay. Where it is not repeatable, `turns` stay as they
were stored, and `as_played` gives what the live instance was really asked and answered.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from agentr.chat.cuts import cut_like, halved, is_cut, results_of
from agentr.chat.failures import hints_at_failure
from agentr.chat.grammar import DEFAULT_GRAMMAR, THOUGHT, Grammar, scripted_reply, write_reply
from agentr.chat.messages import Conversation
from agentr.chat.replies import Reply
from agentr.chat.text_protocol import spelled_out
from agentr.chat.turns import REFLECTION_ANSWER, Prompts, Turn
from agentr.envs.contract import Hooks, Played, checked_outcome, checked_reward, scaled_outcome
from agentr.envs.instance import Instance
from agentr.envs.plays import Diverged, LivePlay
from agentr.envs.pool import EnvPool
from agentr.envs.snapshots import Snapshots
from agentr.envs.stepping import ATTEMPTS, first_difference, give_up_or_retry, measures_of, mismatch, play, reset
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

    def __init__(
        self, pool: EnvPool, task: str, seed: int, opening: Conversation, grammar: Grammar, turns: Iterable[Turn] = ()
    ) -> None:
        self.pool = pool
        self.task = task
        self.seed = seed
        self.opening = opening  # the task's instructions, tools and first observation
        self._first_grammar = grammar
        self.turns = list(turns)
        self._prompts = Prompts()
        self.counts: Counter[str] = Counter()  # shared with `at`; the same however crowded the pool is
        self._played = 0  # how many of the turns the parked instance has seen
        self._play: LivePlay | None = None  # and what it really saw, if the environment is not repeatable
        self._snapshots = Snapshots() if pool.offers(Hooks.snapshot) else None  # shared with `at`
        self._start_outcome = 0.0
        self.measures: dict[str, float] = {}  # the environment's, as of the reset or this episode's latest step
        self._start_measures: dict[str, float] = {}

    @classmethod
    async def start(cls, pool: EnvPool, task: str, seed: int, like: Iterable[Turn] = ()) -> Self:
        """Start a task. An environment that keeps records opens as it did before the turns `like`."""
        for attempt in range(1, ATTEMPTS + 1):
            instance, _ = await pool.take()
            try:
                await _recall(instance, like)
                episode = cls(pool, task, seed, *await reset(pool, instance, task, seed))
                if not pool.repeatable:
                    episode._play = LivePlay(episode.opening)
                measures = await measures_of(instance)
                await episode._save(instance, [])
            except BaseException as error:
                await give_up_or_retry(pool, instance, error, attempt)
            else:
                break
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
    def first(self) -> str:
        """The first observation."""
        return self.opening.messages[-1].content

    @property
    def conversation(self) -> Conversation:
        return self._prompts.after(self.opening, self.turns)

    @property
    def grammar(self) -> Grammar:
        return self._first_grammar.after(self.turns)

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
        other = Episode(self.pool, self.task, self.seed, self.opening, self._first_grammar, turns)
        other.counts, other._start_outcome = self.counts, self._start_outcome
        other._start_measures, other._snapshots = self._start_measures, self._snapshots
        other.measures = self.measures if other.turns == self.turns else self._start_measures
        return other

    def opens_as(self, stored: Conversation) -> bool:
        """Whether turns that followed `stored` can be played here. If it is not repeatable, it takes that opening."""
        if isinstance(self._first_grammar, ToolGrammar) and self.opening != stored == spelled_out(self.opening):
            # It was stored with its tools and calls as text.
            self.opening, self._first_grammar = stored, replace(self._first_grammar, structured=False)
        if stored != self.opening and not self.pool.repeatable:
            self.close()
            self.opening, self._play, self._snapshots = stored, None, self._snapshots and Snapshots()
        return stored == self.opening

    def as_played(self) -> tuple[Conversation, list[Turn]]:
        """Return the opening and the turns of one real play. It holds once the episode has stepped."""
        if self._play is None:
            return self.opening, self.turns
        live = self._play.in_place_of(self.turns)
        return self._play.opening, [cut_like(turn, own.observation) for turn, own in zip(live, self.turns, strict=True)]

    def cut_last_results(self) -> bool:
        """Halve the last turn's tool results, which overflow the context. False if it has none that is long."""
        is_ours = isinstance(self._first_grammar, ToolGrammar) and self.grammar.rules is None  # a program's are its own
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
        return self._play.to_play(reply) if self._play else reply

    def close(self) -> None:
        self.pool.release(self)

    def is_reflection(self, action: str | None) -> bool:
        return action is not None and action.rstrip(".").lower() == self.pool.traits.reflection_action.lower()

    def went_wrong(self, turn: Turn) -> bool:
        """Whether a step failed, to compare two plays. An agent's program seldom says so but by a result's wording."""
        if not turn.valid or not self.pool.spec.traits.starts_programs:
            return not turn.valid
        return any(map(hints_at_failure, turn.results or (turn.observation,)))

    async def take(self, reply: Reply, recorded: str = "", *, stored_observation: str | None = None) -> Turn:
        """Play one reply. A reflection, or a reply without an action, uses a turn but not the environment.

        `recorded` comes from an earlier turn with this action, and stands in for whatever is unrepeatable in it.
        `stored_observation` is that turn's observation, whose ids the replies after it may use.
        """
        if reply.action is None:
            turn = self._turn(reply, Played(Step(self.grammar.no_action, 0.0, False, valid=False)), self.outcome)
        elif self.is_reflection(reply.action):
            turn = self._turn(reply, Played(Step(REFLECTION_ANSWER, 0.0, False)), self.outcome, reflection=True)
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
        self._played = len(self.turns)
        self.pool.put(instance, self)
        if items is None:
            return None
        return [scripted_reply(self.grammar, text) for text in self._actions(items, Hooks.expert, self._play)]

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
            await self._catch_up(instance, ours)
            return instance, await instance.call(hook)
        except BaseException:
            await self.pool.discard(instance)
            raise

    async def _ask_after_reset(self, hook: Hook) -> list[str]:
        async with self.pool.borrow() as instance:
            fresh = await self._reset(instance)
            return self._actions(await instance.call(hook), hook, fresh)

    def _actions(self, items: object, hook: Hook, live: LivePlay | None) -> list[str]:
        """Check the actions that a hook returned, and give them the stored ids in place of those of `live`."""
        if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
            raise EnvironmentFault(f"{self.pool.name}.{hook.__name__}() must return a list of action strings.")
        if live is None:
            return list(items)
        return [live.as_stored(item) for item in items]

    def _turn(self, reply: Reply, played: Played, outcome: float, *, reflection: bool = False) -> Turn:
        action = reply.action
        return Turn(
            reply.text,
            action,
            *played.step,
            reflection=reflection,
            outcome=outcome,
            from_tool=action is not None and not reply.calls and self._first_grammar.calls_tool(action),
            recorded=played.recorded,
            reasoning=reply.reasoning,
            calls=reply.calls,
            results=played.results,
            prompt=played.prompt,
            usage=reply.usage,
            reason=played.reason,
        )

    async def _step(self, reply: Reply, recorded: str, stored_observation: str | None) -> Turn:
        for attempt in range(1, ATTEMPTS + 1):
            instance, ours = await self.pool.take(self)
            try:
                replayed = await self._catch_up(instance, ours)
                sent = self.in_this_play(reply)
                played = await play(self.pool, instance, sent, recorded)
                turn = self._turn(sent, played, await self._outcome_after(instance, played.step))
                turn = cut_like(turn, stored_observation)
                self.measures = await measures_of(instance)
                if self._play:
                    self._play.add(turn, stored_observation)
                    turn = self._play.to_store(turn, reply)
                if self._snapshots and not turn.done:
                    await self._save(instance, [*self.turns, turn])
            except BaseException as error:
                # The step may have happened, so it is never sent to this instance again.
                await give_up_or_retry(self.pool, instance, error, attempt)
            else:
                break
        self.counts["env_steps"] += 1 + replayed
        self._played = len(self.turns) + 1
        self.pool.put(instance, self)
        self.counts.update(played.counted)
        return turn

    async def _outcome_after(self, instance: Instance, step: Step) -> float:
        if instance.has(Hooks.outcome):
            return checked_outcome(await instance.call(Hooks.outcome))
        earlier = self._play.steps if self._play else self.turns
        return scaled_outcome(sum(turn.reward for turn in earlier) + step.reward, self.pool.traits.reward_range)

    async def _save(self, instance: Instance, turns: Sequence[Turn]) -> None:
        if self._snapshots:
            await self._snapshots.save(instance, turns, self._play)

    async def _reset(self, instance: Instance) -> LivePlay | None:
        """Reset the instance, and check its opening. Returns the new play, if the environment is not repeatable."""
        await _recall(instance, self.turns)
        opening, _ = await reset(self.pool, instance, self.task, self.seed)
        if not self.pool.repeatable:
            if opening != self.opening:
                self.counts["replays_differed"] += 1
            return LivePlay.following(self.opening, opening)
        if (observation := opening.messages[-1].content) != self.first:
            raise mismatch(self.pool.name, self.task, "the first observation", self.first, observation)
        if opening != self.opening and spelled_out(opening) != self.opening:
            raise mismatch(self.pool.name, self.task, "the instructions and tools", self.opening, opening)
        return None

    async def _catch_up(self, instance: Instance, ours: bool) -> int:
        """Bring the instance to the end of `turns`. Returns how many steps it took that were new to this episode."""
        seen, new = await self._nearest_state(instance, ours), 0
        for number, turn in enumerate(self.turns[seen:], seen + 1):
            if turn.reaches_environment:
                self.pool.counts["repeated_steps"] += number <= self._played
                new += number > self._played
                await self._replay(instance, turn, number)
                if self._snapshots:
                    await self._save(instance, self.turns[:number])
        return new

    async def _nearest_state(self, instance: Instance, ours: bool) -> int:
        """Keep the instance's state, restore one or reset it. Returns how many of the turns it has then seen."""
        nearest = self._snapshots.nearest(self.turns) if self._snapshots else None
        if ours and (nearest is None or nearest[0] <= self._played):
            return self._played
        if nearest is None:
            self._play = await self._reset(instance)
            await self._save(instance, [])
            return 0
        if instance.task != (self.task, self.seed):  # a snapshot need not hold what reset() reads from the task
            await reset(self.pool, instance, self.task, self.seed)
        self._play = await Snapshots.restore(instance, nearest[1])
        return nearest[0]

    def _first_change(self, turn: Turn, step: Step) -> str:
        """Say where the live play first differed from the stored one, which `step` has just left at `turn`."""
        assert self._play is not None
        stored = [each.observation for each in self.turns if each.reaches_environment]
        live = [self._play.as_stored(each.observation) for each in self._play.steps]
        live.append(self._play.as_stored(step.observation))
        last = (turn.observation, turn.done, turn.valid), (live[-1], step.done, step.valid)
        openings = zip(self.opening.messages, self._play.opening.messages, strict=False)
        pairs: list[tuple[str, object, object]] = [
            *(("its opening", old.content, self._play.as_stored(new.content)) for old, new in openings),
            *((f"step {n}", old, new) for n, (old, new) in enumerate(zip(stored, live, strict=False), 1)),
            (f"step {len(live)}", *last),
        ]
        place, old, new = next((pair for pair in pairs if pair[1] != pair[2]), pairs[-1])
        return f"{place} gave {first_difference(old, new)}."

    async def _replay(self, instance: Instance, turn: Turn, number: int) -> None:
        sent = self.in_this_play(turn.as_reply())
        played = await play(self.pool, instance, sent, turn.recorded)
        stored = (turn.observation, turn.reward, turn.done)
        if self._play is None and played.step[:3] == stored:
            return
        live = cut_like(self._turn(sent, played, turn.outcome), turn.observation)
        step, place = played.step._replace(observation=live.observation), f"step {number} ({turn.action!r})"
        if self._play is None:
            if step[:3] != stored:
                raise mismatch(self.pool.name, self.task, place, stored, step[:3])
            return
        if step.done != turn.done or self.went_wrong(live) != self.went_wrong(turn):
            raise Diverged(
                f"On task {self.task!r}, {self.pool.name} could not return to a state: {self._first_change(turn, step)}"
                f" At {place} the two plays parted. Draw all chance from the seed, or define snapshot() and restore()."
            )
        if step[:3] != stored or played.prompt != turn.prompt:
            self.counts["replays_differed"] += 1
        self._play.add(live, turn.observation)


async def _recall(instance: Instance, turns: Iterable[Turn]) -> None:
    """Before a reset, hand the environment what it recorded on the first of these turns."""
    first = next((turn for turn in turns if turn.reaches_environment), None)
    if first and instance.has(Hooks.recall):
        await instance.call(Hooks.recall, first.recorded)
