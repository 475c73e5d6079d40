"""splits.json: the splits that a run began with, and a digest of each task's content."""

from pydantic import Field

from agentr.store.damage import reading
from agentr.store.messages import Stored
from agentr.store.migrations import read_stored, write_stored
from agentr.store.run import Run

SPLITS = "splits.json"


class EnvTasks(Stored):
    contents: dict[str, str] = Field(default_factory=dict)  # by id; empty if the environment cannot say
    file: str = ""  # the task file of an agent or an MCP server, relative to the run
    splits: dict[str, list[str]] = Field(default_factory=dict)  # of that file


class RunTasks(Stored):
    envs: dict[str, EnvTasks]
    carves_by_rank: bool = False  # an older release began the run, and chose its validation tasks so


def read_splits(run: Run) -> RunTasks | None:
    path = run.folder / SPLITS
    if not path.exists():
        return None
    with reading(path, "Restore the file, or start a new run with another --out."):
        return RunTasks.model_validate(read_stored(path))


def write_splits(run: Run, tasks: RunTasks) -> None:
    write_stored(run.folder / SPLITS, tasks.model_dump())
