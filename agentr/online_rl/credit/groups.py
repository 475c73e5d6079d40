"""Advantages from comparing the rollouts of one task. Each function takes one group.

In MT-GRPO, rollouts may differ in length. A rollout that has ended earns 0 in the turns that others go on to play, and
its last turn gets that comparison. Without the division by the deviation and at `rl.turn_alpha = 1`, the expected
gradient is then the exact one times (G-1)/G, with no hidden preference for length. After the first turn the states
compared differ, which adds variance.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Vector = NDArray[np.float64]
EPSILON = 1e-4
_ROUNDING = 1e-9


def spread(values: ArrayLike) -> float:
    """The n-1 standard deviation; exactly 0 for values that differ by rounding alone."""
    array = np.asarray(values, dtype=np.float64)
    return float(array.std(ddof=1)) if len(array) > 1 and np.ptp(array) > _ROUNDING else 0.0


def relative(values: ArrayLike, divide: bool = True) -> Vector:
    """GRPO: each value less the mean, in standard deviations if `divide`."""
    array = np.asarray(values, dtype=np.float64)
    deviation = spread(array)
    if not deviation:
        return np.zeros_like(array)
    centred = array - float(array.mean())
    return centred / (deviation + EPSILON) if divide else centred


def leave_one_out(values: ArrayLike) -> Vector:
    """RLOO: each value less the mean of the others."""
    centred = relative(values, divide=False)
    return centred * len(centred) / max(1, len(centred) - 1)


def relative_within(values: Sequence[float], keys: Sequence[Hashable], divide: bool) -> Vector:
    """`relative`, among the values that share a key."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        members[key].append(index)
    array, result = np.asarray(values, dtype=np.float64), np.zeros(len(values))
    for indices in members.values():
        result[indices] = relative(array[indices], divide)
    return result


def discounted(values: ArrayLike, factor: float) -> Vector:
    """At each place, the discounted sum from there to the end."""
    sums, running = np.array(values, dtype=np.float64), 0.0
    for index in reversed(range(len(sums))):
        running = sums[index] = sums[index] + factor * running
    return sums


def turn_level(rewards: Sequence[Sequence[float]], alpha: float, divide: bool = True) -> list[Vector]:
    """MT-GRPO, for each turn. A rollout's last reward is its outcome's, and the others are turn rewards.

    A rollout that has ended earns 0 in the turns that others go on to play, and its last turn answers for that.
    Comparing only the rollouts that are left would hide what stopping forgoes.
    """
    earned = np.zeros((len(rewards), max(map(len, rewards))))
    for row, own in zip(earned, rewards, strict=True):
        row[: len(own) - 1] = own[:-1]
    by_turn = np.stack([relative(column, divide) for column in earned.T], axis=1)
    by_turn[range(len(rewards)), [len(own) - 1 for own in rewards]] += relative([own[-1] for own in rewards], divide)
    return [discounted(row, alpha)[: len(own)] for row, own in zip(by_turn, rewards, strict=True)]


def group_in_group(
    rewards: Sequence[Sequence[float]], states: Sequence[Sequence[str]], gamma: float, weight: float, divide: bool
) -> list[Vector]:
    """GiGPO, for each turn: the episode's advantage, plus the step's among all steps that saw the same state."""
    of_episodes = relative([sum(own) for own in rewards], divide)
    to_go = [value for own in rewards for value in discounted(own, gamma)]
    of_steps = relative_within(to_go, [state for own in states for state in own], divide)
    parts = np.split(of_steps, np.cumsum([len(own) for own in rewards])[:-1])
    return [episode + weight * steps for episode, steps in zip(of_episodes, parts, strict=True)]


def across_trees(totals: Sequence[float], trees: Sequence[int], divide: bool = True) -> Vector:
    """Tree-GRPO: a leaf against those of its own tree, plus against those of all the task's trees."""
    return relative_within(totals, trees, divide) + relative(totals, divide)
