"""The file of tasks: a row for each, with an `id`, perhaps a `split`, and whatever else the program needs."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from agentr.chat.calls import read_json_at, to_json
from agentr.errors import UsageError
from agentr.files import sanitize
from agentr.importers.fields import shown
from agentr.importers.rows import read_rows
from agentr.importers.tasks import without_totals
from agentr.seeds import share_of

_SPLITS = {"train": "train", "test": "test", **dict.fromkeys(("validation", "valid", "val", "dev"), "validation")}
TEST_SHARE = 0.2  # where the file names no split


class Tasks:
    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | Path):
            raise ValueError("tasks must name a file of JSON Lines, with an id on each line.")
        file = Path(path).expanduser()
        if not file.exists():
            raise UsageError(
                f"Cannot read {path}: no such file. Set envs.agent.tasks to its path from the current folder."
            )
        self.rows: dict[str, dict[str, Any]] = {}
        self._splits: dict[str, str] = {}
        for place, row in without_totals(read_rows(file), file):
            id, split = _identify(row, place)
            if id in self.rows:
                raise UsageError(f"{place}: a second task has the id {id!r}. Give each its own.")
            try:
                self.rows[id] = read_json_at(to_json(row), 0)[0]
            except (ValueError, TypeError) as error:
                raise UsageError(f"{place}: the task is not plain JSON ({error}).") from None
            self._splits[id] = split
        if not self.rows:
            raise UsageError(f'{path} holds no tasks. Put one on each line, such as {{"id": "1", "question": "..."}}.')
        self.named = {id for id, split in self._splits.items() if split}  # the tasks that name their split
        if not self.named:
            self._splits = _splits_by_id(list(self.rows))

    def of(self, split: str) -> list[str]:
        return [id for id, own in self._splits.items() if (own or "train") == split]


def read_tasks(file: Path) -> Tasks:
    """Read a task file, once for as long as it is unchanged."""
    status = file.stat()
    return _read_once(file, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=4)
def _read_once(file: Path, size: int, changed: int) -> Tasks:
    return Tasks(file)


def _splits_by_id(ids: list[str]) -> dict[str, str]:
    """Split by each task's id alone. Only where that would leave a split empty, the nearest task goes over to it."""
    splits = {id: "test" if share_of(id) < TEST_SHARE else "train" for id in ids}
    if "train" not in splits.values():
        splits[max(ids, key=share_of)] = "train"
    elif "test" not in splits.values() and len(ids) > 1:
        splits[min(ids, key=share_of)] = "test"
    return splits


def _identify(row: Any, place: str) -> tuple[str, str]:
    if not isinstance(row, dict):
        raise UsageError(f"{place}: a task must be an object with an id, not {shown(row)}.")
    fields = {str(key).strip().lower(): value for key, value in row.items()} | row
    id, split = fields.get("id"), str(fields.get("split") or "").strip().lower()
    if isinstance(id, float) and id.is_integer():
        id = int(id)
    if isinstance(id, bool) or not isinstance(id, str | int) or not str(id).strip():
        raise UsageError(f"{place}: the task needs an id that is text or a whole number.")
    if split and split not in _SPLITS:
        raise UsageError(f"{place}: the split must be train, validation or test, not {shown(split)}.")
    return sanitize(str(id).strip()), _SPLITS.get(split, "")
