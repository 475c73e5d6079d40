"""An episode's outcome: from the log's own reward, or from what `--reward` names."""

import math
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from agentr.errors import UsageError
from agentr.files import sanitize
from agentr.importers.conversations import SUCCESS_KEYS, VERDICT_KEYS, env_and_task, label_of
from agentr.importers.fields import BadRow, Fields, SkippedRow, fields_of, first_key, first_value, number_of, shown
from agentr.importers.logs import Logged
from agentr.importers.rows import read_rows

RewardRange = tuple[float, float]
_REWARD_NAMES = ("success", "resolved", "solved", "correct", "reward")
_FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
_IDS = ("id", "example_id", "trace_id", "session_id", "episode_id")
_REPORTS = ("results.json", "report.json")
_NAMES_SHOWN = 12
_NO_SCORE = re.compile(r"(?:^|_)(?:id|ms|trial)$|^(?:ls|langgraph)_")


def row_reward(row: Fields) -> Any:
    """Take a row's own word on success, or else its reward."""
    flags = {number_of(row[key]) for key in (*SUCCESS_KEYS, *VERDICT_KEYS) if key in row} & {0, 1}
    return bool(min(flags)) if flags else row.get("reward")


def named_reward(scores: Fields) -> Any:
    """Take the score whose name says that high is good. Any other may mean the opposite, as `toxicity` does."""
    named = fields_of(scores, "the scores")
    name = first_key(named, _REWARD_NAMES)
    if name is None:
        return None
    value = number_of(named[name])
    return bool(value) if name != "reward" and value in (0, 1) else named[name]


def reported(log: Path, task: str) -> bool | None:
    """Look a task up in the report of SWE-bench's harness, which lies beside the logs or one folder above."""
    for path in (folder / name for folder in log.absolute().parents[:2] for name in _REPORTS):
        if path.is_file() and (verdicts := _report(path, path.stat().st_mtime_ns)):
            return verdicts.get(task)
    return None


@lru_cache(maxsize=4)
def _report(path: Path, _changed: int) -> dict[str, bool]:
    return next((_verdicts(row) for _, row in read_rows(path) if isinstance(row, dict)), {})


def _verdicts(report: Fields) -> dict[str, bool]:
    """Read a report of SWE-bench's harness. A task that it never ran has no verdict."""
    resolved = report.get("resolved_ids", report.get("resolved"))
    if not isinstance(resolved, list):
        return {}
    tried = ("unresolved_ids", "unresolved", "empty_patch_ids", "no_generation", "applied", "generated")
    failed = [task for key in tried if isinstance(report.get(key), list) for task in report[key]]
    return dict.fromkeys(map(label_of, failed), False) | dict.fromkeys(map(label_of, resolved), True)


class Rewards:
    """`given` is the text of `--reward`: a number, a file of task ids and rewards, or the name of a score."""

    def __init__(self, given: str | None = None, scale: RewardRange = (0.0, 1.0)) -> None:
        self.given, self.scale = (given or "").strip(), scale
        low, high = scale
        if not 0 < high - low < math.inf:
            raise UsageError(f"--reward-range takes two finite numbers, low and then high, not {low:g} {high:g}.")
        self.names: dict[str, None] = {}  # of scores that episodes without a reward have
        self._number = number_of(self.given)
        self._by_task: dict[str, Any] | None = None
        self._found, self._a_task = False, ""
        if not math.isnan(self._number):
            if not low <= self._number <= high:
                raise UsageError(f"--reward {self.given} is outside {low:g} to {high:g}. See --reward-range.")
        elif self.given.lower().endswith(_FILE_SUFFIXES) or os.path.isfile(self.given):  # noqa: PTH113  (never raises)
            self._by_task = _read_rewards(Path(self.given).expanduser())

    def outcome(self, episode: Logged, task: str) -> float | None:
        """Scale an episode's reward to run from 0 to 1. Return None if it has none."""
        value = self._value(episode, task)
        if value is None or value == "":
            self._a_task = self._a_task or task or label_of(episode.id)
            if len(self.names) < _NAMES_SHOWN:
                self.names |= dict.fromkeys(_score_names(episode.scores))
            return None
        self._found = True
        if isinstance(value, bool):
            return float(value)
        reward, (low, high) = number_of(value), self.scale
        if not math.isfinite(reward):
            raise SkippedRow("reward that is not a number")
        if not low <= reward <= high:
            others = ", ".join(name for name in _score_names(episode.scores) if name != "reward")
            raise BadRow(
                f"the reward {reward:g} is outside {low:g} to {high:g}. Give its scale: --reward-range LOW HIGH"
                + (f". Or name the score that means success with --reward: {others}" if others else "")
            )
        return (reward - low) / (high - low)

    def _value(self, episode: Logged, task: str) -> Any:
        if not self.given:
            return episode.reward
        if self._by_task is not None:
            return self._by_task.get(label_of(episode.id), self._by_task.get(task))
        if not math.isnan(self._number):
            return self._number
        return _field(episode.scores, self.given.lower())

    def require_use(self) -> None:
        """Refuse a `--reward` that no episode has, since it is surely mistyped."""
        if not self.given or self._found:
            return
        if self._by_task is not None:
            ours = f"such as {shown(self._a_task)}" if self._a_task else "which have no ids"
            raise UsageError(f"{self.given} gives a reward to none of the log's tasks, {ours}.")
        known = f"They have {', '.join(self.names)}" if self.names else "They have none. Give a number or a file"
        raise UsageError(
            f"No episode has a score or a field named {shown(self.given)}, and no file has that name. {known}."
        )


def _field(fields: Any, name: str) -> Any:
    """Find a field in any letter case. A dot goes into an object."""
    if not isinstance(fields, dict):
        return None
    fields = fields_of(fields, "the scores")
    outer, _, inner = name.partition(".")
    if name in fields or not inner:
        return fields.get(name)
    return _field(fields.get(outer), inner)


def _score_names(scores: Fields) -> list[str]:
    numbers = (name for name, value in scores.items() if isinstance(value, int | float))
    return [sanitize(str(name)) for name in numbers if not _NO_SCORE.search(str(name))][:_NAMES_SHOWN]


def _read_rewards(path: Path) -> dict[str, Any]:
    rewards: dict[str, Any] = {}
    for place, row in read_rows(path):
        for task, reward in _entries(place, row):
            if reward not in (None, "") and math.isnan(number_of(reward)):
                raise UsageError(f"{place}: the reward of {shown(task)} is {shown(reward)}. Give a number.")
            if task in rewards and number_of(rewards[task]) != number_of(reward):
                raise UsageError(f"{place}: the task {shown(task)} has two rewards. Keep one.")
            rewards[task] = reward
    whole = {task.partition(".")[0]: reward for task, reward in rewards.items() if re.fullmatch(r"\d+\.0+", task)}
    return whole | rewards  # a spreadsheet writes the id 7 as 7.0


def _entries(place: str, row: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(row, dict):
        raise UsageError(f'{place}: expected task ids with their rewards, as in {{"task-1": 1, "task-2": 0}}.')
    fields = {key.replace(" ", "_").replace("-", "_"): value for key, value in fields_of(row, "a row").items()}
    task, key = (
        env_and_task(fields)[1] or label_of(first_value(fields, *_IDS)),
        first_key(fields, (*_REWARD_NAMES, "score")),
    )
    if verdicts := _verdicts(row):
        yield from verdicts.items()
    elif key and not isinstance(fields[key], dict) and (task or "task_id" in fields or "task" in fields):
        if not task.strip():
            raise UsageError(f"{place}: the row has no task id. Correct or remove it.")
        yield task.strip(), fields[key]
    elif task:
        raise UsageError(f"{place}: the row has no reward. Name its column reward.")
    else:
        for id, value in row.items():
            yield label_of(id).strip(), named_reward(value) if isinstance(value, dict) else value
