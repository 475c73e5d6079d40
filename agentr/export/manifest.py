"""The list of files that an export wrote. A later export removes those, and no others."""

import hashlib
from pathlib import Path, PurePosixPath

from agentr.errors import UsageError
from agentr.files import read_json, write_json
from agentr.store.migrations import current
from agentr.types import FORMAT

MANIFEST = ".agentr-export.json"
MAX_MANIFEST_BYTES = 200_000_000

# A name has two digests while one export replaces another, so that a kill in between disowns neither file.
Manifest = dict[str, list[str]]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_manifest(path: Path, place: object) -> Manifest:
    files = current(read_json(path, MAX_MANIFEST_BYTES), place).get("files")
    if not (isinstance(files, dict) and all(_stays_inside(name) and isinstance(files[name], list) for name in files)):
        raise UsageError(f"{place} is damaged. Delete it and the files of that export, or export somewhere else.")
    return files


def write_manifest(folder: Path, files: Manifest) -> None:
    write_json(folder / MANIFEST, {"format": FORMAT, "files": files}, indent=True)


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and not set(name) & set("\\:\0")
