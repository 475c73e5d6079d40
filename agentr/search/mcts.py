"""Monte Carlo tree search: select by UCT, expand, roll out to the end, back up."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Protocol

from agentr.config import Search
from agentr.envs.episode import Episode
from agentr.rollout import Actor
from agentr.search.rollouts import Frontier, Rollouts
from agentr.search.tree import Node, Tree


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
) -> Tree:
    """Search on from `start`, which may be in mid-episode. Stop early once an outcome is `enough`.

    A search that goes on from its `checkpoint` ends in the same tree as an unbroken one.
    """
    start.close()
    tree = (checkpoint and checkpoint.load()) or new_tree(start)
    rollouts = Rollouts(tree, actor, start, settings, seed)
    try:
        while rollouts.requests_left() > 0 and (nodes := select(tree, settings)):
            if checkpoint and tree.simulations:
                checkpoint.save_if_due(tree)
            with rollouts.simulation(len(nodes)):
                children = await rollouts.expand(nodes)
                back_up(await rollouts.roll_out(children))
            for node in nodes:
                node.expanded = True
            if enough is not None and tree.best_outcome >= enough:
                break
    except BaseException as cause:
        if checkpoint and tree.simulations:
            checkpoint.stopped(tree, cause)
        raise
    return tree


def new_tree(start: Episode) -> Tree:
    tree = Tree(start.pool.name, start.task, start.seed, start.opening, start.pool.traits.reflection_action)
    tree.reflection_form = start.reflection_form
    tree.inline_reflections = start.pool.spec.traits.inline_reflections
    return tree


def uct(value: float, visits: int, parent_visits: int, exploration: float) -> float:
    if visits == 0:
        return math.inf
    return value + exploration * math.sqrt(math.log(max(parent_visits, 1)) / visits)


def back_up(ends: Iterable[Frontier]) -> None:
    for end in ends:
        end.node.record(end.rollouts)


def select(tree: Tree, settings: Search) -> list[Node]:
    """Choose the nodes to expand at once. As in WU-UCT, rollouts under way count as visits but leave values alone."""
    chosen: list[Node] = []
    under_way: Counter[Node] = Counter()
    while len(chosen) < min(settings.in_flight, settings.simulations - tree.simulations):
        node = _descend(tree.root, chosen, under_way, settings.exploration)
        if node is None:
            break
        chosen.append(node)
        under_way.update(dict.fromkeys(node.lineage(), settings.width * settings.rollouts))
    return chosen


def _descend(root: Node, busy: list[Node], under_way: Counter[Node], exploration: float) -> Node | None:
    """Walk down by UCT to a node that can be expanded, and turn back from subtrees that have none."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node.ending or node in busy:
            continue
        if not node.expanded:
            return node
        visits = node.visits + under_way[node]
        scores = {
            child: uct(child.value, child.visits + under_way[child], visits, exploration) for child in node.children
        }
        # Ties abound before a first win. They go to a step that was not refused, and then to the earliest.
        waiting += sorted(scores, key=lambda child: (scores[child], child.turn.valid, -child.id))
    return None
