"""config.json: how a run was made. Settings that shaped stored work may not change."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import Field

from agentr.config import Settings, flatten, load_settings
from agentr.config.loading import KeyPath
from agentr.errors import UsageError
from agentr.files import write_json
from agentr.masking import HIDDEN as HIDDEN
from agentr.store.damage import reading
from agentr.store.digests import content_digest as content_digest
from agentr.store.messages import Stored
from agentr.store.migrations import read_stored
from agentr.store.moves import relocated, same_but_moved
from agentr.store.rl import RlFolder
from agentr.store.run import Run
from agentr.store.secrets import is_hidden, without_secrets
from agentr.store.tool_protocol import run_protocol, with_protocol
from agentr.types import FORMAT

log = logging.getLogger(__name__)
# Environment options that say where or how fast it runs, not what it does.
PLACEMENT_OPTIONS = {"url", "timeout", "jvms", "handles"}
TRAINING_TASKS, EVALUATION_TASKS = "list of training tasks", "list of evaluation tasks"  # in a record's `inputs`
_CHOSEN_BY: dict[tuple[str, ...], str] = {("inputs", TRAINING_TASKS): "tasks", ("inputs", EVALUATION_TASKS): "eval"}
_FREE = {
    *(("rl", key) for key in ("steps", "max_logprob_gap", "stop_on_collapse", "probe_every")),
    *(("train", key) for key in ("batch_tokens", "gradient_checkpointing")),
}
_ACTOR = ("model", "adapter", "seed", "env", "envs", "sampling", "inputs", "eval.validate", "engine.int8")
# A run that was stored before one of these settings existed behaved as if it had this value.
_VALUES_BEFORE = {
    ("eval", "validate"): False,
    ("train", "earlier_rows"): 0,
    ("rl", "after_mistake"): 0.0,
    ("sampling", "reasoning_max_tokens"): 256,
}


@dataclass
class Record:
    settings: Settings
    today: date = field(default_factory=date.today)  # pinned, since some chat templates print it
    inputs: dict[str, Any] = field(default_factory=dict)  # digests of what settings only point at
    credits: dict[str, str] = field(default_factory=dict)  # environment name to its origin and terms
    versions: dict[str, str] = field(default_factory=lambda: _versions())
    imported: bool = False  # the trees came from elsewhere, so no environment can replay them
    sources: dict[str, str] = field(default_factory=dict)  # environment name to a digest of its files
    searched_by: str = ""  # in a copy for another model: the model that grew the trees
    withheld: set[KeyPath] = field(default_factory=set)  # settings that a run does not pass on: secrets and trust


class _StoredRecord(Stored):
    date: Annotated[date, Field(strict=False)]
    settings: dict[str, Any]
    inputs: dict[str, str]
    credits: dict[str, str]
    versions: dict[str, str]
    imported: bool
    sources: dict[str, str] = Field(default_factory=dict)
    searched_by: str = ""
    folder: str = ""  # where the run was, so that paths can follow it when it moves


def _versions() -> dict[str, str]:
    found = {}
    for package in ("agent-r", "torch", "transformers", "peft", "vllm"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def public_settings(settings: Settings) -> dict[str, Any]:
    """The settings as they may be written down: an option that is named like a key is hidden."""
    values = settings.model_dump(mode="json", exclude={"out"})
    values["envs"] = {name: without_secrets(options) for name, options in values["envs"].items()}
    values["engine"]["vllm"] = without_secrets(values["engine"]["vllm"])
    return values


def acting_settings(settings: Settings) -> list[Any]:
    """Those that shape what an actor does in an episode, in a form to be digested."""
    public = public_settings(settings)
    options = sorted(item for item in flatten(public["envs"]) if item[0][-1] not in PLACEMENT_OPTIONS)
    rounded = ["int8"] if settings.engine.int8 else []  # absent otherwise, so that stored digests still match
    return [options, *(public[key] for key in ("model", "seed", "sampling")), *rounded]


def read_record(run: Run) -> Record:
    if not run.config.is_file():
        raise UsageError(f"{run.folder} is not a run: it has no config.json. Make one with agentr build-trees --out.")
    with reading(run.config, "Correct or restore the file, or start a new run with another --out."):
        stored = _StoredRecord.model_validate(read_stored(run.config))
        # Anyone may have made the run, so it cannot ask for a model's code to be trusted.
        withheld = {path for path, value in flatten(stored.settings) if is_hidden(value) or _is_trust(path, value)}
        settings = load_settings(base=_without(stored.settings, withheld))
        if stored.folder not in ("", str(run.folder.resolve())):
            moved = relocated(settings.model_dump(exclude_unset=True), stored.folder, run.folder.resolve())
            settings = load_settings(base=moved)
    for (section, key), value in _VALUES_BEFORE.items():
        if key not in getattr(settings, section).model_fields_set:
            settings = with_setting(settings, section, key, value)
    kept = stored.model_dump(include={"inputs", "credits", "versions", "imported", "sources", "searched_by"})
    return Record(settings, stored.date, withheld=withheld, **kept)


def _is_trust(path: KeyPath, value: Any) -> bool:
    return path[-1].lower().replace("-", "_") == "trust_remote_code" and bool(value)


def with_setting(settings: Settings, section: str, key: str, value: Any) -> Settings:
    return settings.model_copy(update={section: getattr(settings, section).model_copy(update={key: value})})


def as_begun(settings: Settings, run: Run) -> Settings:
    """A run that has worked without a newer feature goes on without it, although the feature is on by default."""
    if not run.config.exists():
        return settings
    stored = read_record(run)
    settled = _settled(run, stored)
    for (section, key), before in _VALUES_BEFORE.items():
        had, asked, default = (getattr(getattr(each, section), key) for each in (stored.settings, settings, Settings()))
        if had == before and asked == default and settled & {section, f"{section}.{key}"}:
            log.info("%s began with %s.%s = %s, and goes on so.", run.folder, section, key, str(before).lower())
            settings = with_setting(settings, section, key, before)
    return settings


def _without(values: Mapping[str, Any], paths: set[KeyPath], at: KeyPath = ()) -> dict[str, Any]:
    return {
        key: _without(value, paths, (*at, key)) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if (*at, key) not in paths
    }


def write_record(run: Run, record: Record) -> None:
    settings = public_settings(record.settings)
    for *tables, key in record.withheld:  # so that the next command also knows of a secret that this one was not given
        if tables[:1] == ["envs"] and not _is_trust((key,), True):
            table: Any = settings
            for name in tables:
                table = table.get(name) if isinstance(table, dict) else None
            if isinstance(table, dict):
                table.setdefault(key, HIDDEN)
    stored = {
        "format": FORMAT,
        "date": record.today.isoformat(),
        "settings": settings,
        "inputs": record.inputs,
        "credits": record.credits,
        "versions": record.versions,
        "imported": record.imported,
        "sources": record.sources,
        "searched_by": record.searched_by,
        "folder": str(run.folder.resolve()),
    }
    write_json(run.config, stored, indent=True)


def checked_record(run: Run, wanted: Record, free: str | None = None) -> Record:
    """The record with which a run starts, or carries on. Nothing is written.

    A change to anything that stored work depends on is refused, except in the section `free`.
    """
    if not run.config.exists():
        if any(run.iterations()):
            raise UsageError(f"{run.folder} holds iterations but no config.json. Choose another --out.")
        return wanted
    stored = read_record(run)
    asked, settings = stored.settings.sampling.tools, wanted.settings
    if asked == "auto" != settings.sampling.tools and settings.sampling.tools == run_protocol(run):
        settings = with_protocol(settings, asked)  # so that its rows can still be trained in any model's own form
    merged = replace(stored, settings=settings, inputs=stored.inputs | wanted.inputs)
    merged.credits, merged.sources = stored.credits | wanted.credits, stored.sources | wanted.sources
    refuse_changes(run, stored, merged, _settled(run, stored) - {free})
    return merged


def update_record(run: Run, wanted: Record, free: str | None = None) -> Record:
    record = checked_record(run, wanted, free)
    write_record(run, record)
    return record


def _settled(run: Run, record: Record) -> set[str]:
    """The sections of the settings, and the single settings, on which something stored in the run depends."""
    sections: set[str] = set()
    for iteration in run.iterations():
        if iteration.tree_paths() and not record.imported:
            sections.update(_ACTOR, ("tasks", "search", "warm_start"))
        if iteration.evaluation.exists() or iteration.validation.exists():
            sections.update(_ACTOR, ("eval", "warm_start"))
        if iteration.adapter.exists():
            sections.update(_ACTOR, ("train", *(("splice", "guide") if iteration.number else ("warm_start",))))
    if RlFolder(run).steps():
        sections.update(_ACTOR, ("tasks", "rl", "train", "warm_start"))
    return sections


def _without_folders(references: Any) -> list[str]:
    return [PurePath(str(each)).name for each in (references if isinstance(references, list) else [references])]


def refuse_changes(
    run: Run,
    stored: Record,
    wanted: Record,
    sections: set[str],
    remedy: str = "Restore it, or start a new run with another --out.",
) -> None:
    before, after = (dict(flatten(public_settings(r.settings) | {"inputs": r.inputs})) for r in (stored, wanted))
    changed = {path[0] for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
    for path in sorted(before.keys() | after.keys(), key=lambda path: (path[0] == "inputs", path)):
        old, new = before.get(path), after.get(path)
        unknown = is_hidden(old) or is_hidden(new) or any(path[: len(each)] == each for each in stored.withheld)
        free = (path[0] == "envs" and path[-1] in PLACEMENT_OPTIONS) or unknown or path in _FREE
        free = free or same_but_moved(old, new) or _CHOSEN_BY.get(path, "") in changed - sections
        if path[0] == "env" or path[-1] == "use":  # a file may move; its stored episodes are replayed
            free = _without_folders(old) == _without_folders(new)
        settled = path[0] in sections or ".".join(path) in sections
        if not settled or old == new or free or (path[0] == "inputs" and old is None):
            continue
        if path[0] == "inputs":
            change = f"the {path[-1]} changed since {run.folder} was made"
        else:
            change = f"{run.folder} was made with {'.'.join(path)} = {old!r}, not {new!r}"
        raise UsageError(f"Cannot resume: {change}. {remedy}")
