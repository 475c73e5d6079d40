"""Run a spliced episode in the environment, and search for a real recovery where it fails."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from agentr.chat.calls import json_or_text
from agentr.chat.grammar import read_reply
from agentr.chat.messages import Message
from agentr.chat.replies import answer_start, parse_reply
from agentr.chat.turns import Turn
from agentr.config import Search
from agentr.envs.episode import Episode
from agentr.revise.drops import Drop, Dropped
from agentr.revise.pairs import good_leaves
from agentr.revise.rows import Revision
from agentr.rollout import Actor
from agentr.search.mcts import grow_tree
from agentr.search.tree import Tree


async def after_reflection(start: Episode, revision: Revision) -> Episode:
    """Return the episode in which the recovery is to be played."""
    episode = start.at(revision.context)
    if not revision.reflection.inline:
        await episode.take(revision.reflection.turn.as_reply())
    return episode


async def verify(start: Episode, revision: Revision, goal: float) -> Revision | None:
    """Play the revision, and return it with the observations that really follow. None unless it reaches `goal`."""
    episode = await after_reflection(start, revision)
    given, recovery = len(episode.turns), list(revision.recovery)
    if revision.reflection.inline and recovery:
        first = recovery[0]
        written = Message("assistant", revision.reflection.before(first.reply), False, first.reasoning, first.calls)
        reply = read_reply(episode.grammar, written)
        recovery[0] = replace(first, reply=reply.text, action=reply.action, calls=reply.calls)
    # What a simulated user or a judge said on another path is no part of a real play.
    replay = await episode.replay(recovery, use_recorded=start.pool.repeatable)
    if replay.diverged or episode.outcome < goal:
        return None
    opening, turns = episode.as_played()
    return revision._replace(opening=opening, context=turns[: len(revision.context)], recovery=turns[given:])


def unplayed(revision: Revision, tree: Tree) -> Revision:
    """Splice as text. With no environment to try it in, an inline reflection must leave the action as it is."""
    if not revision.reflection.inline:
        return revision
    if not revision.recovery:
        raise Dropped(Drop.NO_ROOM_TO_REFLECT)
    first, *rest = revision.recovery
    text = revision.reflection.before(first.reply)
    unknown_grammar = tree.reflection_form is not None and not first.calls
    if unknown_grammar or _is_json(first.reply) or parse_reply(text).action != parse_reply(first.reply).action:
        raise Dropped(Drop.NO_ROOM_TO_REFLECT)
    return revision._replace(recovery=[replace(first, reply=text), *rest])


def _is_json(reply: str) -> bool:
    return isinstance(json_or_text(reply[answer_start(reply) or 0 :].strip()), dict | list)


async def play_again(start: Episode, turns: Sequence[Turn]) -> Episode | None:
    """Play a path in one piece, taking its last step anew. None if the environment does not follow it."""
    last = max((index for index, turn in enumerate(turns) if turn.reaches_environment), default=0)
    episode = start.at(turns[:last])
    replay = await episode.replay(turns[last:], same=lambda old, new: old.valid == new.valid, use_recorded=False)
    return None if replay.differs or replay.diverged else episode


@dataclass(frozen=True)
class Repair:
    """A search for a recovery, where the good branch cannot follow the error."""

    new_actor: Callable[[], Actor]
    search: Search

    async def recover(
        self, start: Episode, revision: Revision, goal: float, seed: int, counts: Counter[str]
    ) -> Revision | None:
        """Search on from the reflection, with a fresh budget, until some episode reaches `goal`."""
        actor = self.new_actor()
        tree = await grow_tree(actor, await after_reflection(start, revision), self.search, seed, enough=goal)
        counts["repair_calls"] += actor.counts["model_calls"]
        solved = good_leaves(tree, goal)
        if not solved:
            return None
        repaired = revision._replace(recovery=solved[0].turns(), sources=())
        if revision.reflection.inline or not start.pool.repeatable:
            return await verify(start, repaired, goal)
        return repaired
