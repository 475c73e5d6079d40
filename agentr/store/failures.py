"""failures.json: prefixes cut from the starting actor's failed episodes, so that every actor gets the same ones.

`prefixes` holds one by environment and task, in the form of a row of transcripts.jsonl.
"""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from agentr.errors import UsageError
from agentr.files import read_json
from agentr.store.damage import first_problem
from agentr.store.migrations import current, write_stored
from agentr.store.transcripts import StoredTrajectory, as_row
from agentr.trajectory import Trajectory
from agentr.types import Task

FAILURES = "failures.json"
MAX_BYTES = 1_000_000_000
Prefixes = dict[Task, Trajectory | None]  # None for a task that the starting actor played and did not fail
_STORED = TypeAdapter(dict[str, dict[str, StoredTrajectory | None]])


def save_failures(path: Path, prefixes: Prefixes) -> None:
    rows: dict[str, dict[str, Any]] = {}
    for task in sorted(prefixes):
        prefix = prefixes[task]
        rows.setdefault(task.env, {})[task.id] = prefix and as_row(prefix)
    write_stored(path, {"prefixes": rows})


def load_failures(path: Path) -> Prefixes:
    stored = current(read_json(path, MAX_BYTES), path)
    try:
        rows = _STORED.validate_python(stored.get("prefixes"))
        return {
            Task(env, id): row.trajectory() if row else None for env, own in rows.items() for id, row in own.items()
        }
    except ValueError as error:
        problem = first_problem(error)
        raise UsageError(f"{path} holds no failure prefixes ({problem}). Name a run's {FAILURES}.") from None
