"""Find the step of a failed path that may have cost the outcome, by a bisection that allows for noise.

Rollouts that left the path before the error do well, and those that left it afterwards do badly. Each step is weighed
by how well it parts the two, so that no single unlucky measurement leads the search astray.
"""

import math
from itertools import accumulate
from typing import NamedTuple

from agentr.search.estimates import Estimates, confirms, times_drawn
from agentr.search.tree import Node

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
        return _log_beta(prior[0] + self.won, prior[1] + self.lost) - _log_beta(*prior)


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


def is_explained(end: Node, estimates: Estimates) -> bool:
    """Tell whether a harmful step is known on the path to `end`."""
    return estimates.surely_lost(end) or any(confirms(step.trial) for step in end.path())


def suspect_on(end: Node, estimates: Estimates) -> Suspect | None:
    """Return the likeliest error before any that is known, or else the node that halves the doubt about it."""
    likelihoods = _likelihoods(end, estimates)
    total, top = sum(likelihoods.values()), max(likelihoods.values(), default=0.0)
    if total < _LIKELY:
        return None
    if top >= _LIKELY * total:
        return Suspect(max(likelihoods, key=likelihoods.__getitem__), True, top)
    up_to = dict(zip(likelihoods, accumulate(likelihoods.values()), strict=True))
    return Suspect(min(up_to, key=lambda step: abs(up_to[step] - total / 2)), False, top)


def _likelihoods(end: Node, estimates: Estimates) -> dict[Node, float]:
    """Return, for each step that is still in question, the probability that the chance of success fell there."""
    path = end.path()
    known = next((step for step in path if confirms(step.trial) or estimates.surely_lost(step)), None)
    path = path[: known.depth] if known else path
    *_, root = end.lineage()
    low, high = estimates.worst.get(root, 0.0), estimates.best.get(root, 0.0)
    if high <= low:  # no success has been seen yet
        high = low + 1

    def tally(steps: list[Node]) -> _Tally:
        won = sum(times_drawn(step) * (estimates.chance[step] - low) / (high - low) for step in steps)
        return _Tally(estimates.precision * won, estimates.precision * (sum(map(times_drawn, steps)) - won))

    leaving = [tally(estimates.others(step)) for step in path]
    befores = list(accumulate(leaving, _Tally.plus))
    afters = list(accumulate(reversed(leaving[1:]), _Tally.plus, initial=tally(path[-1:])))[::-1]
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
