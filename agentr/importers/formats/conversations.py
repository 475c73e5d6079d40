"""A row for each episode, in any shape that `train` reads. tau-bench's results are such rows."""

from collections.abc import Iterator
from pathlib import Path

from agentr.importers import shapes
from agentr.importers.conversations import SUCCESS_KEYS, env_and_task
from agentr.importers.fields import Fields, fields_of, first_key
from agentr.importers.logs import Format, LogFile, Logged
from agentr.importers.rewards import row_reward

_KEYS = (*shapes.LISTS, *shapes.REPLIES, "answers", "chosen", "input_ids", "role")


def _recognises(row: Fields, _: Path) -> bool:
    """Also take a row with only a task and a verdict, as a run that crashed leaves it."""
    fields = fields_of(row, "a row")
    bare = fields.keys() <= {"task", "task_id", "env", "trial", "error", "info", "reward", *SUCCESS_KEYS}
    return bool(first_key(fields, _KEYS)) or (bare and row_reward(fields) is not None)


def logged_row(row: Fields) -> Logged:
    env, task = env_and_task(row)
    skipped = "preference row" if shapes.side_keys(row) else ""
    return Logged(row=row, task=task, env=env, reward=row_reward(row), scores=row, skipped=skipped)


def _read(file: LogFile) -> Iterator[Logged]:
    return (logged_row(shapes.flattened(row)) for row in file.rows)


FORMAT = Format("conversations", _recognises, _read)
# Tried early, since such a row's other columns may be named like the fields of another format.
PLAIN = Format("conversations", lambda row, _: "messages" in row or "conversations" in row, _read)
TAU_BENCH = Format("tau-bench", lambda row, _: row.keys() >= {"task_id", "reward", "info", "traj"}, _read)
