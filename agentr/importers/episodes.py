"""Logged episodes: whole conversations with a reward, in any form that `train` reads."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from agentr.importers import shapes
from agentr.importers.conversations import SUCCESS_KEYS, VERDICT_KEYS, env_and_task, read_each, whole_conversation
from agentr.importers.counts import ReadCounts
from agentr.importers.fields import BadRow, Fields, SkippedRow, number_of
from agentr.importers.ordering import with_results_matched
from agentr.importers.trajectories import trajectory_of
from agentr.trajectory import Trajectory
from agentr.types import Task

RewardRange = tuple[float, float]


def read_episodes(
    source: str, counts: ReadCounts, errors: re.Pattern[str] | None = None, reward_range: RewardRange = (0.0, 1.0)
) -> Iterator[Trajectory]:
    """Read successes and failures. A task's `env` and `id` are empty where the log does not name them."""
    return read_each(source, counts, partial(_episode, errors=errors, reward_range=reward_range))


def _episode(row: Fields, notes: Counter[str], errors: re.Pattern[str] | None, reward_range: RewardRange) -> Trajectory:
    if shapes.side_keys(row):
        raise SkippedRow("preference row")
    outcome = _outcome(row, reward_range)
    if outcome == 0 and not any(row.get(key) for key in (*shapes.LISTS, *shapes.REPLIES, "answers")):
        raise SkippedRow("failed episode without messages")
    whole = whole_conversation(row, notes)
    matched = replace(whole, messages=tuple(with_results_matched(whole.messages, notes)))
    return trajectory_of(Task(*env_and_task(row)), matched, outcome, errors)


def _outcome(row: Fields, reward_range: RewardRange) -> float | None:
    """Take the log's own word on success, or else scale its reward."""
    flags = {number_of(row.get(key)) for key in (*SUCCESS_KEYS, *VERDICT_KEYS)} & {0, 1}
    if flags:
        return float(min(flags))
    if row.get("reward", "") == "":
        return None
    reward, (low, high) = number_of(row["reward"]), reward_range
    if not math.isfinite(reward):
        raise SkippedRow("reward that is not a number")
    if not low <= reward <= high:
        raise BadRow(f"the reward {reward:g} is outside {low:g} to {high:g}. Give its scale: --reward-range LOW HIGH")
    return (reward - low) / (high - low)
