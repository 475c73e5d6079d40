"""playing.jsonl: the tasks that an unfinished evaluation has played, so that it can carry on from them."""

from contextlib import suppress
from pathlib import Path

import orjson
from pydantic import Field

from agentr.files import json_line, needing_room
from agentr.store.messages import Stored
from agentr.store.transcripts import StoredTrajectory

PLAYING = "playing.jsonl"


class PlayedTask(Stored):
    key: str  # a digest of the task, the actor and all else that shaped these episodes
    episodes: list[StoredTrajectory]
    tokens: int
    searched: float | None
    counts: dict[str, int] = Field(default_factory=dict)


def read_played(path: Path) -> dict[str, PlayedTask]:
    """Read the whole lines, by their keys. The task of a torn line is played again."""
    played = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            task = PlayedTask.model_validate(orjson.loads(line))
            played[task.key] = task
    return played


def append_played(path: Path, fields: dict[str, object]) -> None:
    with needing_room(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as stream:
            stream.write(b"\n" + json_line(fields))  # so that it never continues a torn line
