"""A run names files by their paths, and those change when a project is moved or a run is used from elsewhere."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any


def file_part(reference: str) -> str:
    """`file.py:Class` names `file.py`."""
    source = reference.rpartition(":")[0]
    return source if source.endswith(".py") else reference


def exists(path: str) -> bool:
    """For any text at all, which `Path.exists` may raise on."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def relocated(value: Any, old_run: str, new_run: Path) -> Any:
    """`value` with each path that is gone replaced by the one that moved along with the run, if there is one."""
    if isinstance(value, Mapping):
        return {key: relocated(item, old_run, new_run) for key, item in value.items()}
    if isinstance(value, list):
        return [relocated(item, old_run, new_run) for item in value]
    if not isinstance(value, str) or not PurePath(old := file_part(value)).is_absolute() or exists(old):
        return value
    new = os.path.normpath(new_run / os.path.relpath(old, old_run))
    return new + value.removeprefix(old) if exists(new) else value


def same_but_moved(old: Any, new: Any) -> bool:
    """Whether two values of a setting differ only in how they reach their files. Contents are compared elsewhere."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(same_but_moved, old, new))
    if old == new or not (isinstance(old, str) and isinstance(new, str)):
        return bool(old == new)
    before, after = file_part(old), file_part(new)
    if PurePath(old).name == PurePath(new).name and exists(after):
        if exists(before):
            return Path(before).expanduser().samefile(Path(after).expanduser())
        return PurePath(before).is_absolute() or Path(after).is_file()  # a relative folder may be a Hub id
    return len(old.split()) > 1 and same_but_moved(old.split(), new.split())  # a command line
