"""Run a spliced episode in the environment, and search for a real recovery where it fails."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from agentr.chat.calls import json_or_text
from agentr.chat.grammar import DEFAULT_GRAMMAR, read_reply
from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import answer_start, parse_reply
from agentr.chat.turns import Turn
from agentr.config import Search
from agentr.envs.episode import Episode
from agentr.envs.stepping import went_wrong
from agentr.revise.drops import Drop, Dropped
from agentr.revise.failed_steps import reads_as_failed
from agentr.revise.like_steps import verb
from agentr.revise.pairs import good_leaves
from agentr.revise.roles import Role, roles_of
from agentr.revise.rows import Revision, losses
from agentr.rollout import Actor
from agentr.search.grow import grow_tree
from agentr.search.tree import Node, Tree


async def after_reflection(start: Episode, revision: Revision) -> Episode:
    """Return the episode in which the recovery is to be played."""
    episode = start.at(revision.context)
    if not revision.reflection.inline:
        await episode.take(revision.reflection.turn.as_reply())
    return episode


async def verify(start: Episode, revision: Revision, goal: float) -> Revision | None:
    """Play the revision, and return it with the observations that really follow. None unless it reaches `goal`.

    Where an agent's program leaves no room for a reflection, as in a reply that must be JSON, it is left out.
    """
    reflection, first = revision.reflection, next(iter(revision.recovery), None)
    rules = start.at(revision.context).grammar.rules
    if reflection.inline and rules and rules.response_format:
        return await _played(start, revision._replace(reflection=reflection._replace(thought="")), goal)
    if not (reflection.inline and first) or first.calls or start.grammar is DEFAULT_GRAMMAR:
        return await _played(start, revision, goal)
    played = None if _is_json(first.reply) else await _played(start, revision, goal)
    if played and losses(played.recovery)[0]:
        return played
    return await _played(start, revision._replace(reflection=reflection._replace(thought="")), goal)


async def _played(start: Episode, revision: Revision, goal: float) -> Revision | None:
    episode = await after_reflection(start, revision)
    given, recovery = len(episode.turns), list(revision.recovery)
    if revision.reflection.inline and revision.reflection.thought and recovery:
        first = recovery[0]
        written = Message("assistant", revision.reflection.before(first.reply), False, first.reasoning, first.calls)
        reply = read_reply(episode.grammar, written)
        recovery[0] = replace(first, reply=reply.text, action=reply.action, calls=reply.calls)
    # What a simulated user or a judge said on another path is no part of a real play.
    replay = await episode.replay(recovery, use_recorded=start.pool.repeatable)
    if replay.diverged or episode.outcome < goal:
        return None
    opening, turns = episode.as_played()
    played = _masked_through_new_failures(turns[given:], recovery)
    real = revision._replace(opening=opening, context=turns[: len(revision.context)], recovery=played)
    return real if _keeps_its_roles(real, revision.opening) else None


def _masked_through_new_failures(played: Sequence[Turn], stored: Sequence[Turn]) -> list[Turn]:
    """A step that fails only in the replay does not fit this world, and nor may the steps that led up to it."""
    unfit = 0
    for count, (new, old) in enumerate(zip(played, stored, strict=False), 1):
        reads_worse = new.observation != old.observation and reads_as_failed(new) and not reads_as_failed(old)
        if reads_worse or (old.valid and not new.valid):
            unfit = count
    return [*(replace(turn, masked=True) for turn in played[:unfit]), *played[unfit:]]


def _keeps_its_roles(revision: Revision, stored_opening: Conversation) -> bool:
    """Tell whether each reply answers the kind of prompt that it answered in the tree."""
    turns = [*revision.context, *revision.recovery]
    if not revision.sources or not any(turn.prompt for turn in (*turns, *revision.sources[-1].turns())):
        return True
    stored = roles_of(stored_opening, revision.sources[-1].turns())[revision.sources[0].depth - 1 :]
    played = roles_of(revision.opening, turns)[len(revision.context) :]
    return all(map(Role.is_like, stored, played))


def reflecting_in_its_role(
    revision: Revision, better: Turn | None, untrained: Collection[Node] = ()
) -> Revision | None:
    """Move the reflection to the first reply of a real recovery that takes the blamed step again.

    That reply has the error's role, or does what the `better` reply did. A checker's reply may come before it.
    """
    context, recovery, sources = revision.context, revision.recovery, revision.sources
    error, *roles = roles_of(revision.opening, [*context, *recovery])[len(context) - 1 :]
    for lead, (turn, role) in enumerate(zip(recovery, roles, strict=True)):
        retakes = role.is_like(error) or (better is not None and verb(turn) == verb(better))
        trained = turn.valid and not turn.reflection and not (sources and sources[lead] in untrained)
        if retakes and trained:
            context = [*context, *recovery[:lead]]
            return revision._replace(context=context, recovery=recovery[lead:], sources=sources[lead:], lead=lead)
    return None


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

    def same(old: Turn, new: Turn) -> bool:
        return went_wrong(start.pool, old) == went_wrong(start.pool, new)

    replay = await episode.replay(turns[last:], same=same, use_recorded=False)
    return None if replay.differs or replay.diverged else episode


async def reaches(episode: Episode, turns: Sequence[Turn], goal: float) -> bool:
    """Play turns from another path after the episode's own. Tell whether its outcome then reaches `goal`."""
    replay = await episode.replay(turns, use_recorded=False)
    return not replay.diverged and bool(episode.turns) and episode.outcome >= goal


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
        if revision.reflection.inline:
            placed = reflecting_in_its_role(repaired, next(iter(revision.recovery), None))
            return placed and await verify(start, placed, goal)
        if not start.pool.repeatable:
            return await verify(start, repaired, goal)
        return repaired
