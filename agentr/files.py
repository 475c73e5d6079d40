"""Reading text as people save it, and writing files that are either whole or absent."""

import errno
import io
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import orjson

from agentr.errors import AgentRError, DiskFull, UsageError
from agentr.masking import masked_in_episode


@contextmanager
def open_text(path: Path, max_bytes: int | None = None) -> Iterator[TextIO]:
    """Open a user's file in UTF-8, -16 or -32, with any line ends. Failures become a `UsageError`."""
    try:
        size = path.stat().st_size
        if max_bytes is not None and size > max_bytes:
            raise UsageError(f"{path} has {size:,} bytes; the limit for this kind of file is {max_bytes:,}.")
        raw = path.open("rb")  # once, since a pipe cannot be read twice
        stream = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    with stream:
        try:
            yield stream
        except UnicodeError as error:
            raise UsageError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error


def read_text(path: Path, max_bytes: int | None = None) -> str:
    with open_text(path, max_bytes) as stream:
        return stream.read()


def read_json(path: Path, max_bytes: int | None = None) -> Any:
    """Parse one JSON document. orjson refuses nesting past 1,024 levels."""
    try:
        return orjson.loads(read_text(path, max_bytes))
    except orjson.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error


def exists(path: str) -> bool:
    """Whether any text at all names a file or a folder. `Path.exists` raises on some."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def file_part(reference: str) -> str:
    """Return the `file.py` of `file.py:Class`, and any other text as it is."""
    source = reference.rpartition(":")[0]
    return source if source.endswith(".py") else reference


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def needing_room(path: Path) -> Iterator[None]:
    """Turn a full disk or quota into `DiskFull`. Libraries in Rust and C++ give only the system's words for it."""
    try:
        yield
    except AgentRError:
        raise
    except Exception as error:
        for number in (errno.ENOSPC, errno.EDQUOT):
            if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
                raise DiskFull(
                    f"Cannot write {path}: {os.strerror(number)}. What was stored before is whole. Free some space, "
                    "and run the same command to carry on."
                ) from error
        raise


@contextmanager
def staged(path: Path, *, contested: bool = False) -> Iterator[Path]:
    """Yield a temporary name for a file or a new folder, renamed to `path` if the block succeeds.

    With `contested`, another process may be writing the same file, so the name is this call's alone.
    """
    name = f"{path.name}.{secrets.token_hex(4)}" if contested else path.name
    temporary = path.with_name(f".{name}.partial")
    with needing_room(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove(temporary)
        try:
            yield temporary
            for written in (temporary, *temporary.rglob("*")):
                if written.is_file():
                    with written.open("rb+") as stream:
                        os.fsync(stream.fileno())
            temporary.replace(path)
        finally:
            _remove(temporary)


def copy_whole(source: Path, target: Path) -> None:
    """Copy a file or a folder, so that `target` is whole or absent."""
    with staged(target) as temporary:
        if source.is_dir():
            shutil.copytree(source, temporary)
        else:
            shutil.copyfile(source, temporary)


def remove_partials(folder: Path) -> None:
    """Remove what killed writers left in a folder, where nobody is writing now."""
    for path in folder.glob(".*.partial"):
        _remove(path)


def write_json(path: Path, value: Any, *, indent: bool = False) -> None:
    option = orjson.OPT_APPEND_NEWLINE
    if indent:
        option |= orjson.OPT_INDENT_2
    with staged(path, contested=True) as temporary:
        temporary.write_bytes(json_bytes(value, option))


def json_line(value: Any) -> bytes:
    return json_bytes(value, orjson.OPT_APPEND_NEWLINE)


def json_bytes(value: Any, option: int = 0) -> bytes:
    """Encode as JSON. A file name that is not UTF-8 is written with question marks."""
    option |= orjson.OPT_NON_STR_KEYS  # counts are kept by reasons, which are enums
    try:
        return orjson.dumps(value, option=option)
    except orjson.JSONEncodeError as error:
        if "surrogates" not in str(error):
            raise
        return orjson.dumps(json.loads(sanitize(json.dumps(value, ensure_ascii=False))), option=option)


def sanitize(text: str) -> str:
    """Replace lone surrogates, which neither JSON files nor tokenizers accept, and mask known secrets.

    All text from an environment or a model passes through here.
    """
    text = masked_in_episode(text)
    return text if text.isascii() else text.encode(errors="replace").decode()
