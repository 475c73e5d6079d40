"""Choose a failed path, and on it the step that may have cost the outcome."""

from itertools import pairwise
from typing import NamedTuple

from agentr.search.estimates import LEAST_DROP, Estimates, confirms
from agentr.search.tree import Node

_KNOWN = 4  # rollouts, from which a node's chance guides the bisection


class Suspect(NamedTuple):
    node: Node
    narrowed: bool  # if so it is the step to test, and otherwise the node whose chance to measure next


def is_explained(end: Node, estimates: Estimates) -> bool:
    """Tell whether a harmful step is known on the path to `end`."""
    return estimates.surely_lost(end) or any(confirms(step.trial) for step in end.path())


def suspect_on(end: Node, estimates: Estimates) -> Suspect | None:
    """Find the first stretch of the path over which the chance falls markedly, and bisect it.

    The chance can rise as well as fall, so every stretch between two measured nodes is a candidate.
    """
    root, *steps = reversed(list(end.lineage()))
    # Until the start is measured, it is given the benefit of the doubt.
    chance = {root: estimates.chance[root] if _is_known(root, estimates) else 1.0}
    chance |= {step: estimates.chance[step] for step in steps if _is_known(step, estimates)}
    falls = {}
    for upper, lower in pairwise(chance):
        if confirms(lower.trial):
            break
        if lower.parent is not upper:
            falls[upper, lower] = chance[upper] - chance[lower]
        elif lower.trial is None and not estimates.surely_lost(lower):
            # A habitual step hardly lowers the mean that it dominates, so it is held against the other replies.
            comparison = estimates.compare(lower)
            falls[upper, lower] = comparison.drop if comparison else chance[upper] - chance[lower]
    least = max(LEAST_DROP, max(falls.values(), default=0) / 2)
    for (upper, lower), fall in falls.items():
        if fall >= least:
            between = steps[upper.depth : lower.depth - 1]
            return Suspect(_midpoint(between), False) if between else Suspect(lower, True)
    return None


def _is_known(node: Node, estimates: Estimates) -> bool:
    """One success from a node tells more than one failure, since a lost state gives none."""
    if node not in estimates.chance:
        return False
    return node.finished or estimates.rollouts[node] >= _KNOWN or estimates.best[node] > estimates.worst[node]


def _midpoint(nodes: list[Node]) -> Node:
    """Take a hint if one lies near the middle: a refused step, or a state at which replies differed."""
    middle, reach = len(nodes) // 2, len(nodes) // 4
    near = sorted(nodes[middle - reach : middle + reach + 1], key=lambda node: abs(node.depth - nodes[middle].depth))
    return next((node for node in near if not node.turn.valid or len(node.children) > 1), near[0])
