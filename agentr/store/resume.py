"""The rules for resuming a run: a setting that shaped stored work may not change."""

import logging
from dataclasses import replace
from operator import attrgetter
from pathlib import Path, PurePath
from typing import Any

from agentr.config import Settings, flatten, load_settings
from agentr.config.loading import KeyPath
from agentr.errors import UsageError
from agentr.files import exists
from agentr.store.migrations import EARLIER_DEFAULTS
from agentr.store.record import PLACEMENT_OPTIONS, Record, public_settings, read_record, write_record
from agentr.store.rl import RlFolder
from agentr.store.run import Run
from agentr.store.secrets import is_hidden
from agentr.store.trees import whole_tree

log = logging.getLogger(__name__)
TRAINING_TASKS, EVALUATION_TASKS = "list of training tasks", "list of evaluation tasks"  # in a record's `inputs`
STARTING_ADAPTER = "starting adapter"
_CHOSEN_BY: dict[KeyPath, str] = {("inputs", TRAINING_TASKS): "tasks", ("inputs", EVALUATION_TASKS): "eval"}
_FREE = {
    *(("rl", key) for key in ("steps", "max_logprob_gap", "stop_on_collapse", "probe_every")),
    *(("train", key) for key in ("batch_tokens", "gradient_checkpointing")),
}
_ACTOR = ("model", "adapter", "seed", "env", "envs", "sampling", "inputs", "eval.validate", "engine.int8")
_VALIDATE = "eval.validate"


def tool_protocol(run: Run) -> str | None:
    """Return the protocol that the run's trees were grown in, if any has tools. One tree an environment is read."""
    found: dict[str, str] = {}
    for path in (path for iteration in run.iterations() for path in iteration.tree_paths()):
        env = path.name.partition("-")[0]
        if env not in found and (tree := whole_tree(path)):
            found[env] = tree.tool_protocol
    return min(filter(None, found.values()), default=None)


def resumed(settings: Settings, run: Run) -> Settings:
    """Return the settings under which a search goes on: in its trees' tool protocol, and with its splits."""
    if not run.config.exists():
        return settings
    changes: dict[str, Any] = {}
    if settings.sampling.tools == "auto":
        changes["sampling"] = settings.sampling.model_copy(update={"tools": tool_protocol(run) or "auto"})
    stored = read_record(run)
    if settings.eval.validate and _VALIDATE in stored.earlier_defaults and _settled(run, stored):
        log.info("%s held out no tasks and may have trained on any, so it is not validated.", run.folder)
        changes["eval"] = settings.eval.model_copy(update={"validate": False})
    return settings.model_copy(update=changes)


def keeping_text_calls(settings: Settings, run: Run) -> Settings:
    """Keep a model that searched with calls as text to that protocol. Native calls can also be read as text."""
    if settings.sampling.tools != "auto" or tool_protocol(run) != "text":
        return settings
    return settings.model_copy(update={"sampling": settings.sampling.model_copy(update={"tools": "text"})})


def checked_record(run: Run, wanted: Record, free: str | None = None) -> Record:
    """Return the record with which a run starts, or carries on. Nothing is written.

    A change to anything that stored work depends on is refused, except in the section `free`.
    """
    if not run.config.exists():
        if run.iterations():
            raise UsageError(f"{run.folder} holds iterations but no config.json. Choose another --out.")
        return wanted
    stored = read_record(run)
    merged = replace(stored, settings=wanted.settings, inputs=stored.inputs | wanted.inputs)
    merged.credits, merged.sources = stored.credits | wanted.credits, stored.sources | wanted.sources
    merged.earlier_defaults = [name for name in stored.earlier_defaults if _has_earlier_default(wanted, name)]
    renewed = _renewed_defaults(stored, wanted)
    accepted, sampling = dict(renewed), wanted.settings.sampling
    if stored.settings.sampling.tools == "auto" != sampling.tools and sampling.tools == tool_protocol(run):
        accepted["sampling.tools"] = sampling.tools
        if free != "train":  # until an adapter is trained in it, the rows can be exported in any model's own form
            merged.settings = load_settings(overrides={"sampling.tools": "auto"}, base=wanted.settings.model_dump())
    before = replace(stored, settings=load_settings(overrides=accepted, base=stored.settings.model_dump()))
    refuse_changes(run, before, replace(merged, settings=wanted.settings), _settled(run, stored) - {free})
    if renewed:
        defaults = ", ".join(f"{name} = {value}" for name, value in renewed.items())
        log.info("An older release began %s. What is stored stays, and new work follows %s.", run.folder, defaults)
    return merged


def update_record(run: Run, wanted: Record, free: str | None = None) -> Record:
    record = checked_record(run, wanted, free)
    write_record(run, record)
    return record


def _has_earlier_default(record: Record, name: str) -> bool:
    return name in EARLIER_DEFAULTS and attrgetter(name)(record.settings) == EARLIER_DEFAULTS[name]


def _renewed_defaults(stored: Record, wanted: Record) -> dict[str, Any]:
    """Return the settings that differ only because their default has changed, with today's values."""
    names = [name for name in stored.earlier_defaults if name != _VALIDATE and _has_earlier_default(stored, name)]
    defaults = {name: attrgetter(name)(Settings()) for name in names}
    return {name: value for name, value in defaults.items() if value == attrgetter(name)(wanted.settings)}


def has_results(run: Run) -> bool:
    """Whether the run stores any work that depends on its settings."""
    return run.config.exists() and bool(_settled(run, read_record(run)))


def _settled(run: Run, record: Record) -> set[str]:
    """Return the sections of the settings, and the single settings, on which something stored in the run depends."""
    sections: set[str] = set()
    for iteration in run.iterations():
        if iteration.tree_paths() and not record.imported:
            sections.update(_ACTOR, ("tasks", "search", "warm_start"))
        if iteration.evaluation.exists() or iteration.validation.exists():
            sections.update(_ACTOR, ("eval", "warm_start"))
        if iteration.adapter.exists() and iteration.number == 0:
            sections.update(_ACTOR, ("train", "warm_start"))
        elif iteration.adapter.exists():
            sections.update(_ACTOR, ("train", "splice", "guide"))
    if RlFolder(run).steps():
        sections.update(_ACTOR, ("tasks", "rl", "train", "warm_start"))
    return sections


def refuse_changes(
    run: Run,
    stored: Record,
    wanted: Record,
    sections: set[str],
    remedy: str = "Restore it, or start a new run with another --out.",
) -> None:
    """Refuse the first difference between two records that lies in one of `sections`."""
    before, after = (dict(flatten(public_settings(r.settings) | {"inputs": r.inputs})) for r in (stored, wanted))
    changed = [path for path in before.keys() | after.keys() if before.get(path) != after.get(path)]
    freely_changed = {path[0] for path in changed} - sections
    for path in sorted(changed, key=lambda path: (path[0] == "inputs", path)):
        old, new = before.get(path), after.get(path)
        settled = path[0] in sections or ".".join(path) in sections
        withheld = any(path[: len(each)] == each for each in stored.withheld)
        if not settled or withheld or _CHOSEN_BY.get(path) in freely_changed or _may_change(path, old, new):
            continue
        if path[0] == "inputs":
            raise UsageError(f"Cannot resume: the {path[-1]} changed since {run.folder} was made. {remedy}")
        raise UsageError(f"Cannot resume: {run.folder} was made with {'.'.join(path)} = {old!r}, not {new!r}. {remedy}")


def _may_change(path: KeyPath, old: Any, new: Any) -> bool:
    if path[0] == "inputs":
        return old is None
    if path[0] == "env":  # its file may move, since its stored episodes are replayed
        return list(map(_file_name, old)) == list(map(_file_name, new))
    if path[-1] == "use":
        return _file_name(old) == _file_name(new)
    is_placement = path[0] == "envs" and path[-1] in PLACEMENT_OPTIONS
    return is_placement or path in _FREE or is_hidden(old) or is_hidden(new) or same_file(old, new)


def same_file(old: Any, new: Any) -> bool:
    """Whether a setting is as it was, or names the same file by another path. Digests compare the contents."""
    if old == new:
        return True
    if not (isinstance(old, str) and isinstance(new, str) and exists(new)):
        return False
    if exists(old):
        return Path(old).expanduser().samefile(Path(new).expanduser())
    return PurePath(old).is_absolute() and _file_name(old) == _file_name(new)  # it moved, and the user says where


def _file_name(reference: Any) -> str:
    return PurePath(str(reference)).name
