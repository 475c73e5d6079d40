"""Pair each bad path with the best good path that leaves it at each fork.

The best has the highest outcome, then the fewest refused steps, then the fewest steps.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from agentr.search.tree import Node, Tree
from agentr.seeds import shuffled

T = TypeVar("T")
ROUNDING = 1e-9


class Pair(NamedTuple):
    bad: Node  # the two paths' last nodes
    good: Node
    bad_start: Node  # and their first steps after the fork
    good_start: Node

    @property
    def fork(self) -> int:
        """How many steps the two paths share."""
        return self.bad_start.depth - 1


def good_leaves(tree: Tree, alpha: float) -> list[Node]:
    """Return the finished episodes that reach alpha, best first: by outcome, fewest refusals, fewest steps."""
    refused = [0] * len(tree.nodes)
    for node in tree.nodes:
        if node.parent is not None:
            refused[node.id] = refused[node.parent.id] + (not node.turn.valid)
    leaves = [node for node in tree.nodes if node.finished and node.turn.outcome >= alpha - ROUNDING]
    return sorted(leaves, key=lambda leaf: (-leaf.turn.outcome, refused[leaf.id], leaf.depth))


def find_pairs(tree: Tree, alpha: float, beta: float, seed: int) -> list[Pair]:
    """Find the pairs whose gap exceeds beta, ordered so that any first few leave the good path in different ways."""
    # For each node, its children that lead to a good leaf, the best first, each with that leaf.
    routes: dict[Node, dict[Node, Node]] = defaultdict(dict)
    for leaf in good_leaves(tree, alpha):
        for node in leaf.lineage():
            if node.parent is None or node in routes[node.parent]:
                break
            routes[node.parent][node] = leaf
    pairs = []
    for bad in shuffled((node for node in tree.nodes if node.finished), seed):
        for start in bad.lineage():
            if start.parent is None or start.parent not in routes:
                continue
            route = next((route for route in routes[start.parent].items() if route[0] is not start), None)
            if route and route[1].turn.outcome - bad.turn.outcome > beta + ROUNDING:
                pairs.append(Pair(bad, route[1], start, route[0]))
    # A branch that can still succeed has its error further down, where a nearer fork serves it better.
    # Otherwise early and late forks take turns, so that a small cap still covers both.
    pairs = interleave(sorted(pairs, key=lambda pair: pair.fork), lambda pair: pair.bad_start)
    pairs = interleave(pairs, lambda pair: pair.fork)
    pairs.sort(key=lambda pair: pair.bad_start.turn.valid and pair.bad_start in routes)
    return interleave(pairs, lambda pair: pair.bad_start)


def interleave(items: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    """Take one item of each key, then a second of each, and so on."""
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    ranked = [(rank, item) for group in groups.values() for rank, item in enumerate(group)]
    return [item for _, item in sorted(ranked, key=lambda entry: entry[0])]
