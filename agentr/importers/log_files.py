"""Which files of a source are logs. Every one in a folder counts, whatever its name says of a split or a rotation."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from agentr.importers.layout import is_dataset
from agentr.importers.sources import source_files

# As in log.jsonl, log.jsonl.1, log.jsonl.2026-01-02 and log.jsonl.2.gz.
_ENDING = r"(?:[.-]\d[\d_.T-]*)?(?:\.(?:gz|zst))?$"
_LOG_NAME = re.compile(rf"\.(?:json|jsonl|ndjson|parquet|traj|eval){_ENDING}", re.IGNORECASE)
_MAY_BE_TEXT = re.compile(rf"\.log{_ENDING}", re.IGNORECASE)
_UNREAD = (".csv", ".tsv", ".arrow", ".zip", ".gz", ".zst", ".bz2", ".xz")
TRIAL_LOG = "agent/trajectory.json"


def log_files(source: str, counts: Counter[str]) -> Iterator[tuple[str, Path]]:
    """List the files, each with the name that an error should give it. A dataset's card still chooses its own."""
    folder = Path(os.path.expanduser(source))  # noqa: PTH111  (never raises)
    if source and os.path.isdir(folder) and not is_dataset(folder):  # noqa: PTH112
        files = list(_files_in(folder))
        logs = [path for path in files if _LOG_NAME.search(path.name)]
        if logs:
            unread = sum(path.suffix.lower() in _UNREAD for path in set(files) - set(logs))
            counts.update(+Counter({"skipped: file in another format": unread}))
        logs += [path for path in files if may_be_text(path)]
        if logs:
            yield from ((str(path), path) for path in logs)
            return
    yield from source_files(source, counts)


def may_be_text(path: Path) -> bool:
    """Whether a file's name leaves open that it holds a program's plain output, and no JSON."""
    return bool(_MAY_BE_TEXT.search(path.name))


def _files_in(folder: Path) -> Iterator[Path]:
    for name, folders, files in os.walk(folder):
        here = Path(name)
        folders[:] = sorted(each for each in folders if not each.startswith((".", "__")))
        trial = (here.parent if here.name == "agent" else here) / TRIAL_LOG
        if trial.is_file():  # Harbor keeps the agent's own log of the same episode beside it
            folders.clear()
            yield trial
        else:
            yield from (here / each for each in sorted(files) if not each.startswith("."))
