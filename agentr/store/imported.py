"""The files of an import while it is under way. Episodes go to disk at once, and come back one task at a time."""

import hashlib
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson

from agentr.files import json_line, needing_room, staged
from agentr.revise.logged import Entry, opening_key
from agentr.store.run import Iteration
from agentr.store.transcripts import TRANSCRIPTS, StoredTrajectory, as_row
from agentr.trajectory import Trajectory

_BY_TASK = """
    SELECT min(place) OVER (PARTITION BY env, task) AS first, place, outcome, opening
    FROM episodes ORDER BY first, place
"""


class ImportedFiles:
    """The index is on disk too, since a log may hold millions of short episodes."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._transcripts, self._samples, self._preferences = (
            stack.enter_context((folder / name).open("w+b")) for name in (TRANSCRIPTS, "samples", "preferences")
        )
        self._index = stack.enter_context(closing(sqlite3.connect(folder / "index")))
        self._index.execute("PRAGMA journal_mode = OFF")
        self._index.execute("CREATE TABLE episodes (env, task, place, outcome, opening)")
        self._messages, self._whole = hashlib.sha256(), hashlib.sha256()
        self.episodes = 0

    @property
    def fingerprint(self) -> tuple[str, str]:
        """Hashes of what was said in the episodes, and of all that is stored."""
        return self._messages.hexdigest()[:16], self._whole.hexdigest()[:16]

    def add(self, episode: Trajectory) -> None:
        entry = Entry(self._transcripts.tell(), episode.outcome, opening_key(episode.opening))
        self._index.execute("INSERT INTO episodes VALUES (?, ?, ?, ?, ?)", (*episode.task, *entry))
        line = json_line(as_row(episode))
        self._transcripts.write(line)
        self._whole.update(line)
        self._messages.update(json_line([turn.reply for turn in episode.turns]))
        self.episodes += 1

    def tasks(self) -> Iterator[list[Entry]]:
        """Group the episodes by task, in the order in which the tasks first came."""
        for _, rows in groupby(self._index.execute(_BY_TASK), key=lambda row: row[0]):
            yield [Entry(*row[1:]) for row in rows]

    def load(self, place: int) -> Trajectory:
        self._transcripts.seek(place)
        return StoredTrajectory.model_validate(orjson.loads(self._transcripts.readline())).trajectory()

    def write(self, row: dict[str, Any]) -> None:
        line = json_line(row)
        (self._preferences if row["kind"] == "preference" else self._samples).write(line)
        self._whole.update(line)

    def move_to(self, iteration: Iteration) -> None:
        """Put the files in their places. The samples come last, and only if there are any."""
        moves = [(self._transcripts, iteration.folder / TRANSCRIPTS)]
        if self._samples.tell():
            moves += [(self._preferences, iteration.preferences), (self._samples, iteration.samples)]
        for stream, target in moves:
            stream.close()
            with staged(target) as temporary:
                shutil.move(stream.name, temporary)


@contextmanager
def imported_files(out: Path) -> Iterator[ImportedFiles]:
    """Work in a hidden folder on the disk of `out`, which is not made before the whole log has been read."""
    nearest = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.is_dir())
    with needing_room(out), ExitStack() as stack:
        yield ImportedFiles(Path(stack.enter_context(TemporaryDirectory(prefix=".import-", dir=nearest))), stack)
