"""Where a run's training rows came from, as far as its folder shows."""

from typing import Literal

from agentr.store.record import Record
from agentr.store.rl import RlFolder
from agentr.store.run import Run

Origin = Literal["search", "trees", "logs", "file", "rl"]
# Keys of a record's `inputs`.
IMPORTED_TREES = "imported trees"
IMPORTED_LOGS = "imported logs"
TRAINING_DATA = "training data"


def origin_of(run: Run, record: Record) -> Origin:
    if IMPORTED_LOGS in record.inputs:
        return "logs"
    if record.imported:
        return "trees"
    if TRAINING_DATA in record.inputs:
        return "file"
    return "rl" if RlFolder(run).steps() else "search"
