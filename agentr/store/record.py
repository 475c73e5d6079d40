"""config.json: how a run was made. Settings that shaped stored work may not change."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from hashlib import blake2b, file_digest
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PurePath
from typing import Annotated, Any

from pydantic import Field

from agentr.config import Settings, flatten, load_settings
from agentr.config.loading import MAX_CONFIG_DEPTH
from agentr.errors import UsageError
from agentr.files import write_json
from agentr.seeds import digest
from agentr.store.damage import reading
from agentr.store.messages import Stored
from agentr.store.rl import RlFolder
from agentr.store.run import Run
from agentr.store.tool_protocol import run_protocol, with_protocol
from agentr.versions import FORMAT, read_stored

_SECRET_WORDS = {"apikey", "password", "passwd", "secret", "authorization", "credentials", "headers"}
_SECRET_ENDINGS = ("api_key", "_token", "access_key", "private_key")
# These also name harmless options, such as sort_key, so the value decides: 16 characters or more, with a digit.
_DOUBTFUL_WORDS = {"key", "keys", "auth", "bearer", "tokens"}
_CREDENTIAL = re.compile(r"(?<!\S)(?=\S*\d)\S{16}")
HIDDEN = "<not stored>"
# Environment options that say where or how fast it runs, not what it does.
PLACEMENT_OPTIONS = {"url", "timeout", "jvms", "handles"}
_FREE = {
    *(("rl", key) for key in ("steps", "max_logprob_gap", "stop_on_collapse", "probe_every")),
    *(("train", key) for key in ("batch_tokens", "gradient_checkpointing")),
}
_ACTOR = ("model", "adapter", "seed", "env", "envs", "sampling", "inputs")


@dataclass
class Record:
    settings: Settings
    today: date = field(default_factory=date.today)  # pinned, since some chat templates print it
    inputs: dict[str, Any] = field(default_factory=dict)  # digests of what settings only point at
    credits: dict[str, str] = field(default_factory=dict)  # environment name to its origin and terms
    versions: dict[str, str] = field(default_factory=lambda: _versions())
    imported: bool = False  # the trees came from elsewhere, so no environment can replay them


class _StoredRecord(Stored):
    date: Annotated[date, Field(strict=False)]
    settings: dict[str, Any]
    inputs: dict[str, str]
    credits: dict[str, str]
    versions: dict[str, str]
    imported: bool


def _versions() -> dict[str, str]:
    found = {}
    for package in ("agent-r", "torch", "transformers", "peft", "vllm"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def content_digest(source: str | Path) -> str:
    """Of a file's bytes; for a folder or a Hub id, of its name."""
    if not Path(source).is_file():
        return digest(str(source))
    with Path(source).open("rb") as stream:
        return file_digest(stream, lambda: blake2b(digest_size=8)).hexdigest()


def _is_secret(key: str, value: Any) -> bool:
    """A list is hidden whole: one with a hole in it would reach the environment as if it were complete."""
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", key).lower().replace("-", "_")
    words = name.split("_")
    if name == "token" or name.endswith(_SECRET_ENDINGS) or _SECRET_WORDS.intersection(words):
        return True
    if isinstance(value, list):
        return any(
            _is_secret(key, item) or (isinstance(item, Mapping) and _without_secrets(item) != item) for item in value
        )
    return words[-1] in _DOUBTFUL_WORDS and isinstance(value, str) and bool(_CREDENTIAL.search(value))


def _without_secrets(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: HIDDEN if _is_secret(key, value) else _without_secrets(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
    }


def public_settings(settings: Settings) -> dict[str, Any]:
    """The settings as they may be written down: an option that is named like a key is hidden."""
    values = settings.model_dump(mode="json", exclude={"out"})
    values["envs"] = {name: _without_secrets(options) for name, options in values["envs"].items()}
    values["engine"]["vllm"] = _without_secrets(values["engine"]["vllm"])
    return values


def read_record(run: Run) -> Record:
    if not run.config.is_file():
        raise UsageError(f"{run.folder} is not a run: it has no config.json. Make one with agentr build-trees --out.")
    with reading(run.config, "Correct or restore the file, or start a new run with another --out."):
        stored = _StoredRecord.model_validate(read_stored(run.config))
        settings = load_settings(base=_without_hidden(stored.settings))
    return Record(settings, stored.date, stored.inputs, stored.credits, stored.versions, stored.imported)


def _without_hidden(values: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """What nests deeper than the limit is left for `load_settings` to refuse."""
    return {
        key: _without_hidden(value, depth + 1) if isinstance(value, Mapping) and depth <= MAX_CONFIG_DEPTH else value
        for key, value in values.items()
        if value != HIDDEN
    }


def write_record(run: Run, record: Record) -> None:
    stored = {
        "format": FORMAT,
        "date": record.today.isoformat(),
        "settings": public_settings(record.settings),
        "inputs": record.inputs,
        "credits": record.credits,
        "versions": record.versions,
        "imported": record.imported,
    }
    write_json(run.config, stored, indent=True)


def update_record(run: Run, wanted: Record, free: str | None = None) -> Record:
    """Start a run's record, or carry it on.

    A change to anything that stored work depends on is refused, except in the section `free`.
    """
    if run.config.exists():
        stored = read_record(run)
        asked, settings = stored.settings.sampling.tools, wanted.settings
        if asked == "auto" != settings.sampling.tools and settings.sampling.tools == run_protocol(run):
            settings = with_protocol(settings, asked)  # so that its rows can still be trained in any model's own form
        wanted = Record(
            settings,
            stored.today,
            stored.inputs | wanted.inputs,
            stored.credits | wanted.credits,
            stored.versions,
            stored.imported,
        )
        refuse_changes(run, stored, wanted, _settled(run, stored) - {free})
    elif any(run.iterations()):
        raise UsageError(f"{run.folder} holds iterations but no config.json. Choose another --out.")
    write_record(run, wanted)
    return wanted


def _settled(run: Run, record: Record) -> set[str]:
    """The sections of the settings on which something stored in the run depends."""
    sections: set[str] = set()
    for iteration in run.iterations():
        if iteration.tree_paths() and not record.imported:
            sections.update(_ACTOR, ("tasks", "search", "warm_start"))
        if iteration.evaluation.exists():
            sections.update(_ACTOR, ("eval", "warm_start"))
        if iteration.adapter.exists():
            sections.update(_ACTOR, ("train", "splice" if iteration.number else "warm_start"))
    if RlFolder(run).steps():
        sections.update(_ACTOR, ("tasks", "rl", "train", "warm_start"))
    return sections


def _without_folders(references: Any) -> list[str]:
    return [PurePath(str(each)).name for each in (references if isinstance(references, list) else [references])]


def refuse_changes(run: Run, stored: Record, wanted: Record, sections: set[str]) -> None:
    before, after = (dict(flatten(public_settings(r.settings) | {"inputs": r.inputs})) for r in (stored, wanted))
    for path in sorted(before.keys() | after.keys(), key=lambda path: (path[0] == "inputs", path)):
        old, new = before.get(path), after.get(path)
        free = (path[0] == "envs" and path[-1] in PLACEMENT_OPTIONS) or HIDDEN in (old, new) or path in _FREE
        if path[0] == "env" or path[-1] == "use":  # a file may move; its instructions and openings are compared
            free = _without_folders(old) == _without_folders(new)
        if path[0] not in sections or old == new or free or (path[0] == "inputs" and old is None):
            continue
        if path[0] == "inputs":
            change = f"the {path[-1]} changed since {run.folder} was made"
        else:
            change = f"{run.folder} was made with {'.'.join(path)} = {old!r}, not {new!r}"
        raise UsageError(f"Cannot resume: {change}. Restore it, or start a new run with another --out.")
