"""Say where along one failed episode the next rollouts tell most for their cost.

Bisection trusts each measurement, and under a habitual mistake a sound state often fails four times in a row. So this
keeps the odds of every step instead. If a step lost the episode, the actor's other replies seldom succeed at the states
after it, often do at its own state, and sometimes do at earlier ones, from which the same mistake still lies ahead.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_TINY = 1e-9
_NEVER_SOLVED = 0.2  # the prior odds that no reply would have helped
_LATER = {0.0: 0.75, 0.05: 0.13, 0.15: 0.08, 0.3: 0.04}  # a chance of success after the step, and its prior weight
_INSTEAD = (0.15, 0.3, 0.5, 0.7, 0.85, 0.97)  # after another reply in its place
_EARLIER = (0.08, 0.2, 0.35, 0.5, 0.75, 1.0)  # after another reply at an earlier state, as a share of that
_CASES = np.array(
    [
        (instead * share, instead, later, weight)
        for (later, weight), instead, share in product(_LATER.items(), _INSTEAD, _EARLIER)
        if instead >= 2 * later
    ]
)
_CHANCES = np.clip(_CASES[:, :3].T, _TINY, None)
_CASE_WEIGHTS = _CASES[:, 3] / _CASES[:, 3].sum()
# How often the actor draws another reply at a state. Where it never does, no better reply can be shown.
_RATES = np.array([0.003, 0.05, 0.15, 0.35, 0.6, 0.93])
_AT_ANY_STEP = np.array([0.3, 0.15, 0.2, 0.13, 0.1, 0.12])
_AT_THE_MISTAKE = np.array([0.0, 0.08, 0.22, 0.33, 0.25, 0.12])


class StepEvidence(NamedTuple):
    """What was drawn at the state of one step."""

    repeats: int  # replies that took the step again
    others: int
    successes: int  # of the rollouts after the other replies
    failures: int
    suspicion: float  # a prior weight, from hints that cost no request


class Odds:
    """`of_step[i]` is the probability that the step at index i lost the episode. The rest is `of_none`."""

    def __init__(self, evidence: Sequence[StepEvidence]) -> None:
        repeats, others, successes, failures, suspicion = np.array(evidence, dtype=float).T
        earlier, instead, later = (
            np.outer(successes, np.log(chance)) + np.outer(failures, np.log1p(-chance)) for chance in _CHANCES
        )
        fit = (earlier.cumsum(0) - earlier) + instead + (later.sum(0) - later.cumsum(0))  # steps by cases
        rate_fit = np.outer(others, np.log(_RATES)) + np.outer(repeats, np.log1p(-_RATES))
        rate_fit = np.exp(rate_fit - rate_fit.max(1, keepdims=True)) + _TINY
        usual, mistaken = rate_fit * _AT_ANY_STEP, rate_fit * _AT_THE_MISTAKE
        prior = (1 - _NEVER_SOLVED) * suspicion / suspicion.sum() * mistaken.sum(1) / usual.sum(1)
        peak = fit.max()
        joint = (np.exp(fit - peak) + _TINY**4) * _CASE_WEIGHTS
        weights = prior * joint.sum(1)
        none = 0.0 if successes.any() else _NEVER_SOLVED * float(np.exp(min(-peak, 500)))
        self.of_step: Floats = weights / (weights.sum() + none)
        self.of_none = float(none / (weights.sum() + none))
        self._chances = joint @ _CHANCES.T / joint.sum(1, keepdims=True)
        self._usual_rate, self._mistaken_rate = (each @ _RATES / each.sum(1) for each in (usual, mistaken))
        self.rate: Floats = self._usual_rate + self.of_step * (self._mistaken_rate - self._usual_rate)

    def most_telling(self, lengths: Sequence[int], distinct: int) -> int:
        """Choose the step at whose state one more reply gives the most information for each request.

        `lengths` are the requests of a rollout from each state. Steps from index `distinct` on count as one answer.
        """
        places = np.arange(len(self.of_step))
        side = np.sign(places[None, :] - places[:, None])  # the probed state's, for each step that may be at fault
        success = np.take_along_axis(self._chances, side + 1, axis=1)
        rate = np.where(side == 0, self._mistaken_rate, self._usual_rate)
        joint = np.stack([1 - rate, rate * success, rate * (1 - success)]) * self.of_step[:, None]
        unsolved = np.stack([1 - self._usual_rate, 0 * self._usual_rate, self._usual_rate]) * self.of_none
        joint = np.concatenate([joint[:, :distinct], joint[:, distinct:].sum(1, keepdims=True), unsolved[:, None]], 1)
        joint += _TINY**2
        independent = joint.sum(0, keepdims=True) * joint.sum(1, keepdims=True)
        information = (joint * np.log(joint / independent)).sum((0, 1))
        return int(np.argmax(information / (1 + self.rate * (np.array(lengths) - 1))))
