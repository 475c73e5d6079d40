"""The version that every stored file and row carries. A migration from an older one belongs in `current`."""

from pathlib import Path
from typing import Any

from agentr.errors import UsageError
from agentr.files import read_json

FORMAT = 1


def current(stored: Any, place: object) -> dict[str, Any]:
    """A stored record in today's format. `place` names its file, for errors."""
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise UsageError(f"{place} was not written by Agent-R: it has no format version.")
    if stored["format"] > FORMAT:
        raise UsageError(f"{place} has format {stored['format']}, and this Agent-R reads up to {FORMAT}. Upgrade it.")
    return stored


def read_stored(path: Path) -> dict[str, Any]:
    return current(read_json(path), path)
