"""Where a tree holds no good path, the environment's expert or a stronger model plays on from the first error."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from agentr.chat.replies import Reply
from agentr.chat.turns import Turn
from agentr.chat.verdicts import Verdict
from agentr.envs.episode import Episode
from agentr.envs.labels import Labeller
from agentr.revise.evidence import SETBACK, STRAY
from agentr.revise.judges import NO_OPINION, REFUSED, Judge
from agentr.rollout import Actor, play_out
from agentr.search.tree import Node
from agentr.seeds import derive_seed

TEACHER_TRIES = 2
MAX_EXPERT_TURNS = 200


class Guide(Protocol):
    source: Literal["expert", "teacher"]
    judge: Judge  # it finds the error from which the guide plays on

    async def play_on(self, episode: Episode, goal: float, seed: int) -> list[Turn] | None:
        """Return the turns that lead from `episode` to an outcome of `goal`, if it finds any."""


class ExpertJudge:
    """A step is an error if the expert would not have taken it, and has no less to do after it.

    One that the environment labels useful is none: it may be a sound search in another order.
    """

    def __init__(self, start: Episode, labeller: Labeller | None = None) -> None:
        self._start = start
        self._labeller = labeller
        self._plans: dict[Node, list[Reply] | None] = {}

    async def verdict(self, node: Node) -> Verdict:
        verdict = await self._against_plan(node)
        if verdict.label == "bad" and self._labeller and self._labeller(self._start.task, node.turns())[-1] == "useful":
            return NO_OPINION
        return verdict

    async def _against_plan(self, node: Node) -> Verdict:
        assert node.parent is not None
        before = await self._plan(node.parent)
        if before and before[0].action == node.turn.action:  # even if it was refused, which nobody could foresee
            return NO_OPINION
        if not node.turn.valid:
            return REFUSED
        if not before:
            return NO_OPINION
        after = None if node.turn.done else await self._plan(node)
        if after is None or len(after) > len(before):
            return SETBACK
        return STRAY if len(after) == len(before) else NO_OPINION

    async def _plan(self, node: Node) -> list[Reply] | None:
        if node not in self._plans:
            episode = self._start.at(node.turns())
            try:
                self._plans[node] = await episode.expert()
            finally:
                episode.close()
        return self._plans[node]


class Expert:
    source: Literal["expert", "teacher"] = "expert"

    def __init__(self, start: Episode, labeller: Labeller | None = None) -> None:
        self.judge: Judge = ExpertJudge(start, labeller)

    async def play_on(self, episode: Episode, goal: float, seed: int) -> list[Turn] | None:
        """Ask the expert again after every step, since chance may spoil a plan."""
        given = len(episode.turns)
        plan: list[Reply] = []
        try:
            while not episode.done and len(episode.turns) - given < MAX_EXPERT_TURNS:
                if not (latest := await episode.expert()):
                    break
                if _actions(latest) != _actions(plan):  # a plan that still holds keeps its own line of thought
                    plan = latest
                await episode.take(plan.pop(0))
        finally:
            episode.close()
        return episode.turns[given:] if episode.outcome >= goal else None


def _actions(replies: Sequence[Reply]) -> list[str | None]:
    return [reply.action for reply in replies]


class Teacher:
    source: Literal["expert", "teacher"] = "teacher"

    def __init__(self, new_actor: Callable[[], Actor], judge: Judge, max_turns: int, counts: Counter[str]) -> None:
        self.judge = judge
        self._counts = counts
        self._new_actor = new_actor
        self._max_turns = max_turns

    async def play_on(self, episode: Episode, goal: float, seed: int) -> list[Turn] | None:
        episode.close()
        for attempt in range(TEACHER_TRIES):
            actor, tried = self._new_actor(), episode.at(episode.turns)
            try:
                await play_out(actor, tried, self._max_turns, derive_seed(seed, attempt))
            finally:
                tried.close()
                self._counts["teacher_calls"] += actor.counts["model_calls"]
            if tried.outcome >= goal:
                return tried.turns[len(episode.turns) :]
        return None
