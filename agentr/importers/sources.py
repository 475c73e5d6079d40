"""What a source names: a file, a dataset folder, or a dataset on the Hub.

A missing name goes to the Hub only if it has the form `OWNER/NAME`, has no file suffix, and `OWNER` is not a local
folder. Without a network, give the folder that `hf download --repo-type dataset OWNER/NAME` made earlier. The Hub route
is tested with the real `huggingface_hub` client against a loopback stand-in, not against the Hub itself.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from agentr.errors import UsageError
from agentr.importers.hub import hub_files
from agentr.importers.layout import folder_files
from agentr.importers.rows import SourceRow, read_rows

HUB_PREFIX = "hf:"
_SELECTION = re.compile(r"(?P<name>.+?)(?::(?P<config>[\w.-]*)(?::(?P<split>[\w.-]+))?)?", re.DOTALL)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.[a-z]{2,8}$", re.IGNORECASE)  # any, so that a mistyped one is still a path


def source_rows(source: str, counts: Counter[str]) -> Iterator[SourceRow]:
    for name, path in source_files(source, counts):
        row = None
        for row in read_rows(path, name):
            yield row
        if row is None:
            counts["skipped: file with no rows"] += 1


def source_files(source: str, counts: Counter[str], split: str | None = None) -> Iterator[tuple[str, Path]]:
    """List the data files, each with the name that an error should give it. A split that `source` names wins."""
    parts = _SELECTION.fullmatch(source.removeprefix(HUB_PREFIX))
    if parts is None:
        raise UsageError("The data source is empty. Give a file, a folder or a Hub dataset id.")
    name, config, split = parts["name"], parts["config"] or None, parts["split"] or split
    whole, folder = (Path(os.path.expanduser(text)) for text in (source, name))  # noqa: PTH111  (never raises)
    if source.startswith(HUB_PREFIX):
        yield from hub_files(name, config, split, counts)
    elif os.path.isfile(whole):  # noqa: PTH113  (Path's method raises on a name that is too long)
        yield source, whole
    elif _is_folder(whole):
        yield from folder_files(whole, None, split, counts)
    elif _is_folder(folder):
        yield from folder_files(folder, config, split, counts)
    elif _HUB_ID.fullmatch(name) and not _FILE_SUFFIX.search(name) and not _is_folder(folder.parent):
        yield from hub_files(name, config, split, counts)
    else:
        raise UsageError(
            f"Cannot read {source}: no such file or folder. For a Hub dataset, write {HUB_PREFIX}OWNER/NAME."
        )


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112
