"""Run a spliced episode in the environment, and search for a real recovery where it fails."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from agentr.chat.grammar import DEFAULT_GRAMMAR
from agentr.chat.turns import Turn
from agentr.config import Search
from agentr.envs.episode import Episode
from agentr.envs.plays import Diverged
from agentr.revise.pairs import good_leaves
from agentr.revise.splice import Revision
from agentr.rollout import Actor
from agentr.search.mcts import grow_tree
from agentr.search.tree import Tree


class Replayed(NamedTuple):
    revision: Revision  # with the observations that really follow
    outcome: float


async def after_reflection(start: Episode, revision: Revision) -> Episode:
    """The episode in which the recovery is to be played."""
    episode = start.at(revision.context)
    if not revision.reflection.inline:
        await episode.take(revision.reflection.turn.as_reply())
    return episode


async def verify(start: Episode, revision: Revision, goal: float) -> Replayed | None:
    """None unless the episode reaches `goal`. An inline reflection is played as part of its reply."""
    episode = await after_reflection(start, revision)
    given, repeatable = len(episode.turns), start.pool.repeatable
    try:
        for index, turn in enumerate(revision.recovery):
            reply = turn.as_reply()
            if index == 0 and revision.reflection.inline:
                reply = revision.reflection.opening(reply, episode.grammar)
            # What a simulated user or a judge said on another path is no part of a real play.
            if (
                await episode.take(reply, turn.recorded if repeatable else "", stored_observation=turn.observation)
            ).done:
                break
    except Diverged:
        return None
    finally:
        episode.close()
    if episode.outcome < goal:
        return None
    opening, turns = episode.as_played()
    real = revision._replace(opening=opening, context=turns[: len(revision.context)], recovery=turns[given:])
    return Replayed(real, episode.outcome)


async def play_again(start: Episode, turns: Sequence[Turn]) -> Episode | None:
    """A path in one real play, whose last step is taken anew. None if the environment does not follow it."""
    last = max((index for index, turn in enumerate(turns) if turn.reaches_environment), default=0)
    episode = start.at(turns[:last])
    try:
        for turn in turns[last:]:
            if (await episode.take(turn.as_reply(), stored_observation=turn.observation)).valid != turn.valid:
                return None
    except Diverged:
        return None
    finally:
        episode.close()
    return episode


def is_stitched(tree: Tree) -> bool:
    """Whether a path may hold observations of several plays. If no replay ever differed, each path was a real one."""
    return bool(tree.counts.get("replays_differed"))


async def repair(
    actor: Actor, start: Episode, revision: Revision, goal: float, search: Search, seed: int, counts: Counter[str]
) -> Replayed | None:
    """Search on from the reflection, with a fresh budget, until some episode reaches `goal`."""
    tree = await grow_tree(actor, await after_reflection(start, revision), search, seed, enough=goal)
    counts["repair_calls"] += actor.counts["model_calls"]
    best = next(iter(good_leaves(tree, goal)), None)
    if best is None:
        return None
    repaired = revision._replace(recovery=best.turns(), sources=())
    if revision.reflection.inline or not start.pool.repeatable:
        return await verify(start, repaired, goal)
    return Replayed(repaired, best.turn.outcome)


def unplayed(revision: Revision, tree: Tree, outcome: float) -> Replayed | None:
    """The splice as text. With no environment to try it in, an inline reflection must leave the action as it is."""
    if not revision.reflection.inline:
        return Replayed(revision, outcome)
    if not revision.recovery:
        return None
    first, *rest = revision.recovery
    if tree.reflection_form is None:
        reply = revision.reflection.opening(first.as_reply(), DEFAULT_GRAMMAR)
    elif first.calls:
        reply = first.as_reply()._replace(text=f"{revision.reflection.thought}\n{first.reply}".strip())
    else:
        return None
    if reply.action != first.action:
        return None
    return Replayed(revision._replace(recovery=[replace(first, reply=reply.text), *rest]), outcome)
