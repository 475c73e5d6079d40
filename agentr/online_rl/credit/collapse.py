"""Signs of the Echo Trap, in which a policy settles on a few replies and then gets worse.

docs/rl.md lists them.

Spread, entropy and repeats raise no alarm while the mean outcome is 0.9 or more. `input_dependence` is RAGEN-2's mutual
information between prompts and reasoning: up to 64 first-turn reasonings are scored under up to 8 prompts.
`input_retrieval` is the share that fit their own prompt best. Both are missing where replies hold no reasoning.
"""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from agentr.online_rl.credit.groups import Vector

_FIRST = 10  # steps that set the level from which a signal falls
_FALLEN = 0.1
_SOLVED = 0.9  # a policy that wins every time is rightly uniform
_SPIKE = 10
_REPEATED = 0.95
_SMOOTHED = 3  # steps whose entropy is averaged
Steps = Sequence[Mapping[str, Any]]


class Alarm(NamedTuple):
    signal: str
    sentence: str
    fatal: bool = False  # one of RAGEN's rules for stopping


def repeated_share(groups: Sequence[Sequence[object]]) -> float:
    """The share of rollouts, after each group's first, that copy another of their group word for word."""
    later = sum(len(group) - 1 for group in groups)
    return sum(len(group) - len(set(group)) for group in groups) / max(1, later)


def input_dependence(scores: Vector, own: Sequence[int]) -> tuple[float, float]:
    """RAGEN-2's mutual information, and the share of reasonings that fit their own prompt best.

    `scores[s, j]` is the log-probability of reasoning s after prompt j, and `own[s]` the prompt that it came from.
    """
    matched = scores[range(len(own)), own]
    marginal = np.logaddexp.reduce(scores, axis=1) - np.log(scores.shape[1])
    best = scores == scores.max(axis=1, keepdims=True)
    return float((matched - marginal).mean()), float((best[range(len(own)), own] / best.sum(axis=1)).mean())


def _series(steps: Steps, name: str) -> list[float]:
    return [step[name] for step in steps if step.get(name) is not None]


def _has_fallen(series: Sequence[float], first: int, running: int) -> bool:
    return len(series) >= first + running and max(series[-running:]) < _FALLEN * fmean(series[:first])


def _has_rebounded(entropy: Sequence[float]) -> bool:
    """Updates that are too large unsettle a policy that had settled. Doubling alone is noise when it is near zero."""
    means = [fmean(entropy[end - _SMOOTHED : end]) for end in range(_SMOOTHED, len(entropy) + 1)]
    return bool(means) and means[-1] - min(means) > max(min(means), means[0] / 4)


def alarms(steps: Steps, validations: Sequence[float]) -> Iterator[Alarm]:
    """Yield the alarms that hold at the last of `steps`."""
    if fmean(step["outcome"] for step in steps[-5:]) < _SOLVED:
        if _has_fallen(_series(steps, "reward_std"), _FIRST, 10):
            yield Alarm("reward_std", "Reward spread has been under a tenth of its early level for 10 steps.", True)
        if len(steps) >= 5 and not any(step["groups_kept"] and step["reward_std"] for step in steps[-5:]):
            yield Alarm("groups_kept", "No group's rewards have differed for 5 steps.", True)
        if _has_fallen(_series(steps, "entropy"), _FIRST, 5):
            yield Alarm("entropy", "Entropy has been under a tenth of its early level for 5 steps.")
        elif _has_rebounded(_series(steps, "entropy")):
            yield Alarm("entropy", "Entropy has risen to over twice its lowest level. Try a lower rl.learning_rate.")
        # Where there are few possible replies, as in a bandit, nearly all are copies from the start.
        if steps[0]["repeated_share"] <= _REPEATED < min(step["repeated_share"] for step in steps[-5:]):
            yield Alarm("repeated_share", "Nearly every rollout has copied another of its group for 5 steps.")
    if len(validations) >= 5 and max(validations[-5:]) < 0.01:
        yield Alarm("validation", "The validation score has been under 1% for 5 checks.", True)
    earlier = [norm for norm in _series(steps[:-1], "grad_norm") if norm]
    if len(earlier) >= _FIRST and (steps[-1].get("grad_norm") or 0) > _SPIKE * median(earlier):
        yield Alarm("grad_norm", f"The gradient norm is over {_SPIKE} times its median.")
    if _has_fallen([max(0.0, value) for value in _series(steps, "input_dependence")], 2, 2):
        yield Alarm("input_dependence", "The reasoning has all but stopped depending on the input.")
