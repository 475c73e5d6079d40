"""What is measured on an actor's episodes, as pure functions.

For the measures of reflection, a wrong step is one that was refused or planted, or that the environment's
`label_steps` calls useless. They count all three kinds of episode. A real failure is cut at a step that the task alone
draws. Outside a run, the starting actor is the base model.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from agentr.store.results import Interval, Scores
from agentr.trajectory import Start, Trajectory
from agentr.types import Task

LOOP_LENGTHS = range(1, 6)
Z_95 = 1.959964


class Reaction(NamedTuple):
    """What the actor did in the turn after a step."""

    after_wrong: bool
    reflected: bool


@dataclass
class TaskResult:
    """One task's episodes in an evaluation."""

    task: Task
    trajectories: dict[Start, Trajectory] = field(default_factory=dict)
    reactions: list[Reaction] = field(default_factory=list)
    tokens: int = 0  # generated in the episode from the start
    searched: float | None = None  # the best outcome in a tree
    recovers_from: Start = Start.PLANTED  # the start at which its recovery is measured


def wilson_interval(mean: float, count: int) -> Interval:
    """Return the 95% interval. It is conservative for partial outcomes, which vary less than wins and losses."""
    shrink = 1 + Z_95**2 / count
    centre = (mean + Z_95**2 / (2 * count)) / shrink
    half = Z_95 * math.sqrt(mean * (1 - mean) / count + Z_95**2 / (4 * count**2)) / shrink
    return min(mean, max(0.0, centre - half)), max(mean, min(1.0, centre + half))


def mean_or_none(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def means_by_name(measures: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Average each name's values, over the episodes that have it."""
    values: dict[str, list[float]] = defaultdict(list)
    for own in measures:
        for name, value in own.items():
            values[name].append(value)
    return {name: fmean(listed) for name, listed in values.items()}


def estimate(outcomes: Sequence[float], crashed: int) -> tuple[float | None, Interval | None]:
    """Return the mean and its interval. A crashed task counts as 0, since leaving it out could raise the mean."""
    if not outcomes:
        return None, None
    count = len(outcomes) + crashed
    mean = math.fsum(outcomes) / count
    return mean, wilson_interval(mean, count)


def longest_loop(actions: Sequence[str | None], length: int) -> int:
    """Count the most times that some block of `length` actions occurs back to back; 0 if there are too few actions."""
    if len(actions) < length:
        return 0
    plain = [" ".join((action or "").lower().split()) for action in actions]
    longest = run = 0
    for earlier, later in zip(plain, plain[length:], strict=False):
        run = run + 1 if earlier == later else 0
        longest = max(longest, run)
    return 1 + longest // length


def reactions(trajectory: Trajectory, useless: Sequence[bool]) -> Iterator[Reaction]:
    """Yield one for each of the actor's own turns that follows a step. `useless` marks the legal but wrong steps."""
    turns = trajectory.turns
    for index in range(max(1, trajectory.given), len(turns)):
        step = turns[index - 1]
        if not step.reflection:
            yield Reaction(useless[index - 1] or not step.valid, turns[index].reflection)


def summarise(
    results: Sequence[TaskResult], crashed: int = 0, crashed_from_failure: int = 0, crashed_in_recovery: int = 0
) -> Scores:
    """Measure some tasks. Besides them, `crashed` tasks hit a fault, of which some had each other start to play."""
    played = {start: [each.trajectories[start] for each in results if start in each.trajectories] for start in Start}
    outcomes = {start: [each.outcome or 0.0 for each in own] for start, own in played.items()}
    score, interval = estimate(outcomes[Start.PLAIN], crashed)
    recoveries = [each.trajectories.get(each.recovers_from) for each in results]
    recovered = [each.outcome or 0.0 for each in recoveries if each]
    recovery, recovery_interval = estimate(recovered, crashed_in_recovery)
    revision, revision_interval = estimate(outcomes[Start.FROM_FAILURE], crashed_from_failure)
    plain = played[Start.PLAIN]
    failed = [each for each in plain if each.failed]
    solved = len(plain) - len(failed)
    reacted = [reaction for each in results for reaction in each.reactions]
    return Scores(
        tasks=len(results),
        score=score,
        interval=interval,
        recovery=recovery,
        recovery_interval=recovery_interval,
        revision_from_failure=revision,
        revision_from_failure_interval=revision_interval,
        recovery_tasks=len(recovered),
        revision_from_failure_tasks=len(played[Start.FROM_FAILURE]),
        invalid_share=mean_or_none(not turn.valid for each in plain for turn in each.turns),
        loops=_mean_loops(failed),
        tokens_per_solved=sum(each.tokens for each in results) / solved if solved else None,
        measures=means_by_name(each.measures for each in plain),
        reflects_after_wrong=mean_or_none(each.reflected for each in reacted if each.after_wrong),
        reflects_after_right=mean_or_none(each.reflected for each in reacted if not each.after_wrong),
    )


def _mean_loops(failed: Sequence[Trajectory]) -> list[float] | None:
    if not failed:
        return None
    return [fmean(longest_loop(each.actions, length) for each in failed) for length in LOOP_LENGTHS]
