"""Advantages along one rollout. Every array holds the policy's own tokens only, so observations discount nothing."""

from collections.abc import Sequence

import numpy as np

from agentr.online_rl.credit.groups import Vector, discounted, relative


def token_rewards(rewards: Sequence[float], lengths: Sequence[int], *, on_turns: bool) -> Vector:
    """Each turn's reward on its last token, or else their sum on the rollout's last token."""
    placed = np.zeros(sum(lengths))
    if on_turns:
        placed[np.cumsum(lengths) - 1] = rewards
    else:
        placed[-1] = sum(rewards)
    return placed


def gae(rewards: Vector, values: Vector, gamma: float, lam: float) -> Vector:
    """Generalised advantage estimation. The value after the last token is 0."""
    return discounted(rewards + gamma * np.append(values[1:], 0.0) - values, gamma * lam)


def bi_level_gae(
    rewards: Sequence[float], lengths: Sequence[int], values: Vector, gamma: float, lam: float, turn_gamma: float
) -> Vector:
    """RAGEN's: over the turns first, then inside each. Turns are told by their lengths, never by their rewards."""
    ends = np.cumsum(lengths)
    targets = gae(np.asarray(rewards, dtype=np.float64), values[ends - 1], turn_gamma, lam) + values[ends - 1]
    turns = zip(targets, np.split(values, ends[:-1]), strict=True)
    return np.concatenate([gae(token_rewards([aim], [len(own)], on_turns=True), own, gamma, lam) for aim, own in turns])


def whitened(advantages: Sequence[Vector]) -> list[Vector]:
    """To a mean of 0 and a deviation of 1, over all tokens of all rollouts."""
    return np.split(relative(np.concatenate(advantages)), np.cumsum([len(own) for own in advantages])[:-1])
