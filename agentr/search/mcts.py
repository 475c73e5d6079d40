"""Monte Carlo tree search: select by UCT, expand, roll out to the end, back up."""

import math
from collections import Counter
from collections.abc import Iterable

from agentr.config import Search
from agentr.search.rollouts import Frontier, Rollouts
from agentr.search.tree import Node, Tree


async def simulate(rollouts: Rollouts) -> bool:
    """Run the paper's simulation, from `search.in_flight` nodes at once. False if there is none left to run."""
    nodes = select(rollouts.tree, rollouts.settings)
    if not nodes:
        return False
    with rollouts.simulation(len(nodes)):
        children = await rollouts.expand(nodes)
        back_up(await rollouts.roll_out(children))
    for node in nodes:
        node.expanded = True
    return True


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
