"""Grow one task's tree, a simulation at a time."""

from functools import partial
from typing import Protocol

from agentr.config import Search
from agentr.envs.episode import Episode
from agentr.rollout import Actor
from agentr.search import adaptive, mcts
from agentr.search.rollouts import Rollouts
from agentr.search.tree import Tree


class Checkpoint(Protocol):
    """Keeps an unfinished tree. It is only ever given one as it stood between two simulations."""

    def load(self) -> Tree | None: ...

    def save_if_due(self, tree: Tree) -> None: ...

    def stopped(self, tree: Tree, cause: BaseException) -> None: ...


async def grow_tree(
    actor: Actor,
    start: Episode,
    settings: Search,
    seed: int,
    enough: float | None = None,
    checkpoint: Checkpoint | None = None,
    *,
    guided: bool = False,
) -> Tree:
    """Search on from `start`, which may be in mid-episode.

    With `enough`, the search is for a success and not for errors, and it stops at that outcome. A search that goes on
    from its `checkpoint` ends in the same tree as an unbroken one.
    """
    start.close()
    tree = (checkpoint and checkpoint.load()) or new_tree(start)
    rollouts = Rollouts(tree, actor, start, settings, seed)
    simulate = partial(adaptive.simulate, guided=guided) if settings.adaptive and enough is None else mcts.simulate
    try:
        while rollouts.requests_left() > 0 and await simulate(rollouts):
            if enough is not None and tree.best_outcome >= enough:
                break
            if checkpoint and tree.simulations < settings.simulations:
                checkpoint.save_if_due(tree)
    except BaseException as cause:
        if checkpoint and tree.simulations:
            checkpoint.stopped(tree, cause)
        raise
    return tree


def episodes_at_once(settings: Search) -> int:
    """Count the episodes that one tree may have under way."""
    if settings.adaptive:
        return max(adaptive.first_plays(settings), 2 * settings.width)  # the two sides of a trial
    return settings.in_flight * settings.width * settings.rollouts


def new_tree(start: Episode) -> Tree:
    tree = Tree(start.pool.name, start.task, start.seed, start.opening, start.pool.traits.reflection_action)
    tree.reflection_form = start.reflection_form
    tree.inline_reflections = start.pool.spec.traits.inline_reflections
    return tree
