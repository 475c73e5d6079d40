"""config.json: how a run was made."""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import reduce
from importlib.metadata import PackageNotFoundError, version
from operator import getitem
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StrictBool, TypeAdapter

from agentr.config import Settings, flatten, load_settings
from agentr.config.loading import KeyPath
from agentr.errors import UsageError
from agentr.files import exists, file_part
from agentr.masking import HIDDEN
from agentr.store.damage import reading
from agentr.store.messages import Stored
from agentr.store.migrations import migrate_record, read_stored, write_stored
from agentr.store.private import approve_pairings, is_stub, keep_command, kept_command, unapproved_pairings
from agentr.store.run import Run
from agentr.store.secrets import is_command, is_hidden, remember_command, without_secrets

# Environment options that say where or how fast it runs, not what it does.
PLACEMENT_OPTIONS = {"url", "timeout", "jvms", "handles"}


def _versions() -> dict[str, str]:
    found = {}
    for package in ("agent-r", "torch", "transformers", "peft", "vllm"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


@dataclass
class Record:
    settings: Settings
    today: Annotated[date, Field(alias="date")] = field(default_factory=date.today)  # some chat templates print it
    inputs: dict[str, str] = field(default_factory=dict)  # digests of what settings only point at
    credits: dict[str, str] = field(default_factory=dict)  # environment name to its origin and terms
    versions: dict[str, str] = field(default_factory=_versions)
    imported: StrictBool = False  # the trees came from elsewhere, so no environment can replay them
    sources: dict[str, str] = field(default_factory=dict)  # environment name to a digest of its files
    searched_by: str = ""  # in a copy for another model: the model that grew the trees
    earlier_defaults: list[str] = field(default_factory=list)  # settings whose value is an older release's default
    withheld: dict[KeyPath, Any] = field(default_factory=dict)  # stored settings that a run does not pass on


_RECORD = TypeAdapter(Record)


class _StoredSettings(Stored):
    settings: dict[str, Any]
    folder: str = ""  # where the run was, so that its paths can be read as relative to it


def public_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings as they may be written down: with no secret, and with a stub for each command."""
    values = settings.model_dump(mode="json", exclude={"out"})
    values["envs"] = {name: without_secrets(options) for name, options in values["envs"].items()}
    values["engine"]["vllm"] = without_secrets(values["engine"]["vllm"])
    return values


def read_record(run: Run) -> Record:
    if not run.config.is_file():
        raise UsageError(f"{run.folder} is not a run: it has no config.json. Make one with agentr build-trees --out.")
    with reading(run.config, "Correct or restore the file, or start a new run with another --out."):
        stored = read_stored(run.config)
        old_folder = _StoredSettings.model_validate(stored).folder
        migrate_record(stored)
        # Anyone may have made the run, so it cannot ask for trust in a model's code, or for one of this user's keys.
        unapproved = unapproved_pairings(stored["settings"])
        _restore_commands(stored["settings"])
        withheld = {
            path: value
            for path, value in flatten(stored["settings"])
            if path in unapproved or is_hidden(value) or is_stub(value) or (value and _is_trust(path[-1]))
        }
        settings = load_settings(base=_without(stored["settings"], set(withheld)))
        if old_folder not in ("", str(run.folder.resolve())):
            settings = load_settings(base=_moved_along(settings.model_dump(exclude_unset=True), old_folder, run))
        return _RECORD.validate_python(stored | {"settings": settings, "withheld": withheld})


def write_record(run: Run, record: Record) -> None:
    settings = public_settings(record.settings)
    approve_pairings(settings)
    for path, value in flatten(record.settings.envs):
        if is_command(path[-1], value):
            keep_command(value)
    for (*tables, key), value in record.withheld.items():  # so that the next command also knows what this one lacked
        if not _is_trust(key):
            with suppress(KeyError, TypeError, AttributeError):  # this command's options have no such table
                table = reduce(getitem, tables, settings)
                if table.get(key) is None:
                    table[key] = HIDDEN if is_hidden(value) else value
    stored = _RECORD.dump_python(record, mode="json", by_alias=True, exclude={"settings", "withheld"})
    write_stored(run.config, {"settings": settings, **stored, "folder": str(run.folder.resolve())}, indent=True)


def _restore_commands(settings: dict[str, Any]) -> None:
    """Put back each command that this user has kept. An older release stored them whole."""
    for (*tables, key), value in list(flatten(settings)):
        if tables[:1] == ["envs"] and is_command(key, value):
            command = kept_command(value) if is_stub(value) else value
            if command is not None:
                remember_command(command)
                reduce(getitem, tables, settings)[key] = command


def _is_trust(key: str) -> bool:
    return key.lower().replace("-", "_") == "trust_remote_code"


def _without(values: Mapping[str, Any], paths: set[KeyPath], at: KeyPath = ()) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if (*at, key) not in paths}
    return kept | {key: _without(value, paths, (*at, key)) for key, value in kept.items() if isinstance(value, Mapping)}


def _moved_along(value: Any, old_folder: str, run: Run) -> Any:
    """Read each path that is gone as relative to the run's folder. A run that moved alone keeps its paths."""
    if isinstance(value, Mapping):
        return {key: _moved_along(item, old_folder, run) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved_along(item, old_folder, run) for item in value]
    if not isinstance(value, str):
        return value

    def moved(reference: str) -> str | None:
        old = file_part(reference)
        if not Path(old).is_absolute() or exists(old):
            return None
        new = os.path.normpath(run.folder.resolve() / os.path.relpath(old, old_folder))
        return new + reference.removeprefix(old) if exists(new) else None

    def in_command_line(word: re.Match[str]) -> str:
        new = moved(word[0])
        return shlex.quote(new) if new else word[0]

    return moved(value) or re.sub(r"\S+", in_command_line, value)
