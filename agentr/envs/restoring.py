"""Bring an instance to the end of an episode's turns, from a snapshot or by a replay that is checked at each step."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from agentr.chat.cuts import cut_like
from agentr.chat.grammar import Grammar
from agentr.chat.messages import Conversation
from agentr.chat.replies import Reply
from agentr.chat.text_protocol import spelled_out
from agentr.chat.turns import Turn
from agentr.envs.contract import Hooks
from agentr.envs.instance import Instance
from agentr.envs.plays import Diverged, LivePlay
from agentr.envs.pool import EnvPool
from agentr.envs.snapshots import Snapshots
from agentr.envs.stepping import first_difference, mismatch, play, reset, turn_of, went_wrong
from agentr.types import Step


@dataclass(eq=False)
class Restorer:
    """How one episode starts, and how far its parked instance has got."""

    pool: EnvPool
    task: str
    seed: int
    opening: Conversation
    grammar: Grammar  # as of the opening
    snapshots: Snapshots | None
    counts: Counter[str] = field(default_factory=Counter)  # the same however crowded the pool is
    seen: int = 0  # how many of the turns the parked instance has seen
    play: LivePlay | None = None  # and what it really saw, if the environment is not repeatable

    def another(self) -> "Restorer":
        """Make one for another episode of this task and seed. It shares the snapshots and the counts."""
        return Restorer(self.pool, self.task, self.seed, self.opening, self.grammar, self.snapshots, self.counts)

    def in_this_play(self, reply: Reply) -> Reply:
        return self.play.to_play(reply) if self.play else reply

    async def save(self, instance: Instance, turns: Sequence[Turn]) -> None:
        if self.snapshots:
            await self.snapshots.save(instance, turns, self.play)

    async def reset(self, instance: Instance, turns: Sequence[Turn]) -> LivePlay | None:
        """Reset the instance, and check its opening. Returns the new play, if the environment is not repeatable."""
        await recall(instance, turns)
        opening, _ = await reset(self.pool, instance, self.task, self.seed)
        if not self.pool.repeatable:
            if opening != self.opening:
                self.counts["replays_differed"] += 1
            return LivePlay.following(self.opening, opening)
        stored, observation = self.opening.messages[-1].content, opening.messages[-1].content
        if observation != stored:
            raise mismatch(self.pool.name, self.task, "the first observation", stored, observation)
        if opening != self.opening and spelled_out(opening) != self.opening:
            raise mismatch(self.pool.name, self.task, "the instructions and tools", self.opening, opening)
        return None

    async def catch_up(self, instance: Instance, turns: Sequence[Turn], ours: bool) -> int:
        """Bring the instance to the end of `turns`. Returns how many steps it took that were new to this episode."""
        start, new = await self._nearest_state(instance, turns, ours), 0
        for number, turn in enumerate(turns[start:], start + 1):
            if turn.reaches_environment:
                self.pool.counts["repeated_steps"] += number <= self.seen
                new += number > self.seen
                await self._replay(instance, turns, number)
                if self.snapshots:
                    await self.save(instance, turns[:number])
        return new

    async def _nearest_state(self, instance: Instance, turns: Sequence[Turn], ours: bool) -> int:
        """Keep the instance's state, restore one or reset it. Returns how many of the turns it has then seen."""
        nearest = self.snapshots.nearest(turns) if self.snapshots else None
        if ours and (nearest is None or nearest[0] <= self.seen):
            return self.seen
        if nearest is None:
            self.play = await self.reset(instance, turns)
            await self.save(instance, [])
            return 0
        if instance.task != (self.task, self.seed):  # a snapshot need not hold what reset() reads from the task
            await reset(self.pool, instance, self.task, self.seed)
        self.play = await Snapshots.restore(instance, nearest[1])
        return nearest[0]

    async def _replay(self, instance: Instance, turns: Sequence[Turn], number: int) -> None:
        turn = turns[number - 1]
        sent = self.in_this_play(turn.as_reply())
        played = await play(self.pool, instance, sent, turn.recorded)
        stored = (turn.observation, turn.reward, turn.done)
        if self.play is None and played.step[:3] == stored:
            return
        live = cut_like(turn_of(self.grammar, sent, played, turn.outcome), turn.observation)
        step, place = played.step._replace(observation=live.observation), f"step {number} ({turn.action!r})"
        if self.play is None:
            if step[:3] != stored:
                raise mismatch(self.pool.name, self.task, place, stored, step[:3])
            return
        if step.done != turn.done or went_wrong(self.pool, live) != went_wrong(self.pool, turn):
            change = _first_change(self.play, self.opening, turns, turn, step)
            raise Diverged(
                f"On task {self.task!r}, {self.pool.name} could not return to a state: {change}"
                f" At {place} the two plays parted. Draw all chance from the seed, or define snapshot() and restore()."
            )
        if step[:3] != stored or played.prompt != turn.prompt:
            self.counts["replays_differed"] += 1
        self.play.add(live, turn.observation)


async def recall(instance: Instance, turns: Iterable[Turn]) -> None:
    """Before a reset, hand the environment what it recorded on the first of these turns."""
    first = next((turn for turn in turns if turn.reaches_environment), None)
    if first and instance.has(Hooks.recall):
        await instance.call(Hooks.recall, first.recorded)


def _first_change(real: LivePlay, opening: Conversation, turns: Sequence[Turn], turn: Turn, step: Step) -> str:
    """Say where the live play first differed from the stored one, which `step` has just left at `turn`."""
    stored = [each.observation for each in turns if each.reaches_environment]
    live = [real.as_stored(each.observation) for each in real.steps]
    live.append(real.as_stored(step.observation))
    last = (turn.observation, turn.done, turn.valid), (live[-1], step.done, step.valid)
    openings = zip(opening.messages, real.opening.messages, strict=False)
    pairs: list[tuple[str, object, object]] = [
        *(("its opening", old.content, real.as_stored(new.content)) for old, new in openings),
        *((f"step {n}", old, new) for n, (old, new) in enumerate(zip(stored, live, strict=False), 1)),
        (f"step {len(live)}", *last),
    ]
    place, old, new = next((pair for pair in pairs if pair[1] != pair[2]), pairs[-1])
    return f"{place} gave {first_difference(old, new)}."
