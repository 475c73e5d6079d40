"""The version that every stored file and row carries. A migration from an older one belongs in `current`."""

from pathlib import Path
from typing import Any

from agentr.errors import NewerFormat, UsageError
from agentr.files import read_json

FORMAT = 1


def current(stored: Any, place: object) -> dict[str, Any]:
    """A stored record in today's format. `place` names its file, for errors."""
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise UsageError(f"{place} was not written by Agent-R: it has no format version.")
    if stored["format"] > FORMAT:
        raise NewerFormat(f"{place} has format {stored['format']}, and this Agent-R reads up to {FORMAT}. Upgrade it.")
    return stored


def is_damage(error: UsageError) -> bool:
    """Whether a stored file failed to load for what it holds, and not for its age or a failed read."""
    causes = (error, error.__cause__)
    return not any(isinstance(cause, NewerFormat | OSError) for cause in causes)


def read_stored(path: Path) -> dict[str, Any]:
    return current(read_json(path), path)
