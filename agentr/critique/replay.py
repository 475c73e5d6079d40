"""Run a spliced episode in the environment, and search for a real recovery where it fails."""

from collections import Counter

from agentr.config import Search
from agentr.critique.pairs import good_leaves
from agentr.critique.splice import Revision
from agentr.envs.episode import Episode
from agentr.rollout import Actor
from agentr.search.mcts import grow_tree


async def _after_reflection(start: Episode, revision: Revision) -> Episode:
    episode = start.at(revision.context)
    await episode.take(revision.reflection.as_reply())
    return episode


async def verify(start: Episode, revision: Revision, goal: float) -> tuple[Revision, float] | None:
    """The revision with the observations that really follow, and its outcome, if that reaches `goal`."""
    episode = await _after_reflection(start, revision)
    try:
        for turn in revision.recovery:
            if (await episode.take(turn.as_reply(), turn.recorded)).done:
                break
    finally:
        episode.close()
    replayed = episode.turns[len(revision.context) + 1 :]
    return (revision._replace(recovery=replayed), episode.outcome) if episode.outcome >= goal else None


async def repair(
    actor: Actor, start: Episode, revision: Revision, goal: float, search: Search, seed: int, counts: Counter[str]
) -> tuple[Revision, float] | None:
    """Search on from the reflection, with a fresh budget, until some episode reaches `goal`."""
    tree = await grow_tree(actor, await _after_reflection(start, revision), search, seed, enough=goal)
    counts["repair_calls"] += actor.counts["model_calls"]
    best = next(iter(good_leaves(tree, goal)), None)
    return (revision._replace(recovery=best.turns()), best.turn.outcome) if best else None
