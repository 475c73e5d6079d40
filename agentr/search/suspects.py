"""Find the step of a failed path that may have cost the outcome, by a bisection that allows for noise.

Rollouts that left the path before the error do well, and those that left it afterwards do badly. Each step is weighed
by how well it parts the two, so that no single unlucky measurement leads the search astray.
"""

import math
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from agentr.search.estimates import Estimates, confirms, times_drawn
from agentr.search.tree import Node, Tree

# Beta priors on the chance of success, as a share of the way from the tree's worst outcome to its best.
_BEFORE_AN_ERROR = (2.0, 1.0)
_AFTER_AN_ERROR = (0.4, 1.6)
_WITHOUT_AN_ERROR = (1.0, 1.0)
_ODDS_OF_BAD_LUCK = 0.1  # that an unexplained failure has no single cause
_AFTER_ACQUITTAL = 0.1  # what is left of a step's weight once its trial has confirmed nothing
_LIKELY = 0.5


class Suspect(NamedTuple):
    node: Node
    narrowed: bool  # if so it is the step to test, and otherwise the node whose chance to measure next
    likelihood: float = 1.0  # that the likeliest step of the path is its error


class _Tally(NamedTuple):
    won: float = 0.0
    lost: float = 0.0

    def plus(self, other: "_Tally") -> "_Tally":
        return _Tally(self.won + other.won, self.lost + other.lost)

    def log_evidence(self, prior: tuple[float, float]) -> float:
        return _log_beta(prior[0] + self.won, prior[1] + self.lost) - _log_beta_of_prior(*prior)


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


_log_beta_of_prior = cache(_log_beta)


class Suspects:
    """The suspects on a tree's failed paths, as it stands. Paths share most steps, so each is tallied once."""

    def __init__(self, tree: Tree, estimates: Estimates) -> None:
        self._estimates = estimates
        self._low, high = estimates.worst.get(tree.root, 0.0), estimates.best.get(tree.root, 0.0)
        self._span = high - self._low if high > self._low else 1.0  # no success may have been seen yet
        self._harmful = {step for step in tree.nodes if confirms(step.trial) or estimates.surely_lost(step)}
        self._leaving: dict[Node, _Tally] = {}  # the rollouts that took another reply in each step's place

    def is_explained(self, end: Node) -> bool:
        """Tell whether a harmful step is known on the path to `end`."""
        return not self._harmful.isdisjoint(end.lineage())

    def on(self, end: Node) -> Suspect | None:
        """Return the likeliest error before any that is known, or else the node that halves the doubt about it."""
        likelihoods = self._likelihoods(end)
        total, top = sum(likelihoods.values()), max(likelihoods.values(), default=0.0)
        if total < _LIKELY:
            return None
        if top >= _LIKELY * total:
            return Suspect(max(likelihoods, key=likelihoods.__getitem__), True, top)
        up_to = dict(zip(likelihoods, accumulate(likelihoods.values()), strict=True))
        return Suspect(min(up_to, key=lambda step: abs(up_to[step] - total / 2)), False, top)

    def _tally(self, steps: list[Node]) -> _Tally:
        chance, precision = self._estimates.chance, self._estimates.precision
        won = sum(times_drawn(step) * (chance[step] - self._low) / self._span for step in steps)
        return _Tally(precision * won, precision * (sum(map(times_drawn, steps)) - won))

    def _likelihoods(self, end: Node) -> dict[Node, float]:
        """Return, for each step that is still in question, the probability that the chance of success fell there."""
        path = end.path()
        known = next(filter(self._harmful.__contains__, path), None)
        path = path[: known.depth] if known else path
        for step in path:
            if step not in self._leaving:
                self._leaving[step] = self._tally(self._estimates.others(step))
        leaving = [self._leaving[step] for step in path]
        befores = list(accumulate(leaving, _Tally.plus))
        afters = list(accumulate(reversed(leaving[1:]), _Tally.plus, initial=self._tally(path[-1:])))[::-1]
        unchanged = befores[-1].plus(afters[-1]).log_evidence(_WITHOUT_AN_ERROR)
        priors, odds = 0.0, {}
        for step, others, before, after in zip(path, leaving, befores, afters, strict=True):
            if step is not known:
                # A step that the actor always takes has no better reply to be held against.
                prior = 1.0 if others.won + others.lost else 1 / times_drawn(step) ** 2
                evidence = before.log_evidence(_BEFORE_AN_ERROR) + after.log_evidence(_AFTER_AN_ERROR) - unchanged
                odds[step] = prior * math.exp(min(evidence, 100)) * (_AFTER_ACQUITTAL if step.trial else 1)
                priors += prior
        total = sum(odds.values()) + priors * (1 if known else _ODDS_OF_BAD_LUCK)
        return {step: each / total for step, each in odds.items() if not step.trial}
