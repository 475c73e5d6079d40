"""Put an export in a folder that may hold an earlier export and the user's own files.

`.agentr-export.json` lists the files of an export with their digests, which also hold in a copy or a clone. The next
export to that folder replaces or removes those files and no others. If it would overwrite any other, it stops and
names it. Files move into place only after all are written, so an export that fails leaves the last one whole.
"""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from agentr.errors import AgentRError, UsageError
from agentr.files import read_json, write_json
from agentr.store.migrations import current
from agentr.types import FORMAT

CARD = "README.md"
MANIFEST = ".agentr-export.json"
MAX_MANIFEST_BYTES = 200_000_000

Manifest = dict[str, list[str]]  # a file's name to its digests


@contextmanager
def replacing_export(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to write in. If the block succeeds, its files replace the last export's."""
    created = not folder.exists()
    lock = FileLock(folder / ".agentr-export.lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise AgentRError(f"Another export is writing to {folder}. Wait, or choose another --to.") from None
    except OSError as error:
        raise UsageError(f"--to {folder} cannot be used as a folder: {error.strerror}.") from error
    staging = folder / ".agentr-export.partial"
    try:
        shutil.rmtree(staging, ignore_errors=True)  # left by an export that was killed
        staging.mkdir()
        old = exported_files(folder)
        _refuse_to_overwrite(folder, CARD, old)  # every export writes one, so fail before the work
        yield staging
        _install(staging, folder, old)
    except OSError as error:
        raise AgentRError(f"Cannot write the export to {folder}: {error}. Check its space and permissions.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink(missing_ok=True)
            if created:
                folder.rmdir()  # succeeds only if the export failed


def exported_files(folder: Path) -> Manifest:
    if not (folder / MANIFEST).exists():
        return {}
    return read_manifest(folder / MANIFEST, folder / MANIFEST)


def read_manifest(path: Path, place: object) -> Manifest:
    files = current(read_json(path, MAX_MANIFEST_BYTES), place).get("files")
    if not (isinstance(files, dict) and all(_stays_inside(name) and isinstance(files[name], list) for name in files)):
        raise UsageError(f"{place} is damaged. Delete it and the files of that export, or export somewhere else.")
    return files


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and not set(name) & set("\\:\0")


def _is_ours(folder: Path, name: str, old: Manifest) -> bool:
    path = folder / name
    if name not in old or not path.is_file() or path.resolve() != folder.resolve() / name:  # a link is the user's
        return False
    return file_digest(path) in old[name]


def _refuse_to_overwrite(folder: Path, name: str, old: Manifest) -> None:
    path = folder / name
    for parent in Path(name).parents[:-1]:
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            raise UsageError(f"{folder / parent} is in the way of the export. Move it, or choose another --to.")
    if (path.exists() or path.is_symlink()) and not _is_ours(folder, name, old):
        cause = "was changed after the last export" if name in old else "was not written by an export"
        raise UsageError(f"{path} {cause}, and would be overwritten. Move it, or choose another --to.")


def _install(staging: Path, folder: Path, old: Manifest) -> None:
    written = sorted(path for path in staging.rglob("*") if path.is_file())
    new = {path.relative_to(staging).as_posix(): [file_digest(path)] for path in written}
    for name in new:
        _refuse_to_overwrite(folder, name, old)
    # In this order, the manifest lists every exported file in the folder, wherever the process is killed.
    for name in old:
        if _is_ours(folder, name, old):
            (folder / name).unlink()
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (folder / parent).rmdir()
    write_json(folder / MANIFEST, {"format": FORMAT, "files": new}, indent=True)
    for name in new:
        shutil.copymode(folder / MANIFEST, staging / name)  # safetensors writes files that only their owner can read
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
