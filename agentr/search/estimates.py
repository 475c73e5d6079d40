"""Estimate the actor's chance of success at each node, and hold a step against its other replies there.

A node's plain mean outcome depends on where the search chose to look. These estimates weigh each step by how often the
actor drew it, so they do not.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean, pvariance, variance

from agentr.search.tree import Comparison, Node, Tree

LEAST_DROP = 0.1  # a smaller loss is not worth a step's blame
CONFIRMED = 2.5  # standard errors
_MOST_PRECISION = 4.0
_EXACT = 16  # an outcome without noise weighs as much as this many rollouts


class Estimates:
    def __init__(self, tree: Tree) -> None:
        self._root = tree.root
        self.noise = reward_noise(tree)
        self.chance: dict[Node, float] = {}  # of each node from which some rollout ended with an outcome
        self.rollouts: dict[Node, int] = {}
        self.best: dict[Node, float] = {}  # the highest outcome that followed
        self.worst: dict[Node, float] = {}
        for node in reversed(tree.nodes):
            if node.finished:
                self.chance[node] = self.best[node] = self.worst[node] = node.mean_outcome
                self.rollouts[node] = 1 + len(node.replayed) if self.noise else _EXACT
            elif steps := self.steps_from(node):
                self.chance[node] = self.mean(steps)
                self.rollouts[node] = sum(map(times_drawn, steps))
                self.best[node] = max(self.best[step] for step in steps)
                self.worst[node] = min(self.worst[step] for step in steps)

    @cached_property
    def precision(self) -> float:
        """How many wins or losses one rollout is worth. Partial rewards vary less, and so tell more."""
        outcomes = [chance for node, chance in self.chance.items() if node.finished]
        mean, spread = fmean(outcomes), pvariance(outcomes)
        widest = (self.best[self._root] - mean) * (mean - self.worst[self._root])
        return min(widest / spread, _MOST_PRECISION) if spread else 1.0

    def steps_from(self, node: Node) -> list[Node]:
        return [child for child in node.children if child in self.chance]

    def others(self, step: Node) -> list[Node]:
        """Return the actor's other replies at the state where it took `step`."""
        assert step.parent is not None
        return [sibling for sibling in self.steps_from(step.parent) if sibling is not step]

    def mean(self, steps: Sequence[Node]) -> float:
        return fmean([self.chance[step] for step in steps], list(map(times_drawn, steps)))

    def compare(self, step: Node) -> Comparison | None:
        """Hold a step against the other replies, by all that the tree holds. None if either side has no outcome."""
        others = self.others(step)
        if step not in self.chance or not others:
            return None
        before, after = self.mean(others), self.chance[step]
        sizes = (sum(map(times_drawn, others)), self.rollouts[step])
        pooled = fmean((before, after), sizes)
        assert step.parent is not None
        # Outcomes between two bounds vary at most by this much.
        spread = max(0.0, (self.best[step.parent] - pooled) * (pooled - self.worst[step.parent]))
        return Comparison(before, after, sum(sizes), math.sqrt(spread * sum(1 / size for size in sizes)))

    def surely_lost(self, step: Node) -> bool:
        """Tell whether a step ended the episode with less than other replies earn. That needs no statistics."""
        if self.noise or not step.finished or step.parent is None:
            return False
        outcome = self.chance[step]
        return outcome <= self.worst[step.parent] and self.best[step.parent] - outcome >= LEAST_DROP


def times_drawn(step: Node) -> int:
    return step.draws or step.visits or 1  # an imported tree does not say


def reward_noise(tree: Tree) -> float:
    """Return the variance of the outcome when one path is played again."""
    repeated = [(node.turn.outcome, *node.replayed) for node in tree.nodes if node.replayed]
    # variance() works in exact fractions, which is slow, and most rewards never vary.
    return fmean([variance(each) if min(each) < max(each) else 0.0 for each in repeated]) if repeated else 0.0


def compare_rollouts(before: Sequence[Node], after: Sequence[Node], noise: float) -> Comparison:
    """Compare two sets of rollouts, each given by its last step, as a permutation test does."""
    outcomes = [[end.mean_outcome for end in side] for side in (before, after)]
    squared_error = pvariance([*outcomes[0], *outcomes[1]]) * (1 / len(before) + 1 / len(after))
    for side in (before, after):  # rollouts that took one path share the error of its mean outcome
        shares = ((count / len(side), end) for end, count in Counter(side).items() if count > 1)
        squared_error += sum(share**2 * noise / (1 + len(end.replayed)) for share, end in shares)
    return Comparison(fmean(outcomes[0]), fmean(outcomes[1]), len(before) + len(after), math.sqrt(squared_error))


def confirms(trial: Comparison | None) -> bool:
    return trial is not None and trial.drop >= LEAST_DROP and trial.z >= CONFIRMED
