"""The folder that `agentr eval --out` writes. It holds one actor's result, which no other actor's may replace."""

import logging
from pathlib import Path
from typing import Any

from pydantic import Field

from agentr.config import Settings, flatten
from agentr.errors import UsageError
from agentr.seeds import digest
from agentr.store.adapters import weights_digest
from agentr.store.damage import reading
from agentr.store.failures import FAILURES
from agentr.store.messages import Stored
from agentr.store.migrations import ACTOR_DIGEST_PREFIX, read_stored, write_stored
from agentr.store.record import PLACEMENT_OPTIONS, public_settings, read_record
from agentr.store.results import EvalResult
from agentr.store.run import Run

log = logging.getLogger(__name__)
EVALUATION = "eval.json"


class Conditions(Stored):
    """What an evaluation was played under. All but the settings are by environment."""

    settings: dict[str, Any]
    turns: dict[str, int] = Field(default_factory=dict)
    contents: dict[str, dict[str, str]] = Field(default_factory=dict)  # a digest for each task
    files: dict[str, str] = Field(default_factory=dict)


def write_evaluation(path: Path, result: EvalResult, conditions: Conditions) -> None:
    write_stored(path, result.as_json() | {"conditions": conditions.model_dump()})


def read_conditions(path: Path) -> Conditions | None:
    """Read an evaluation's conditions, which older releases did not store."""
    with reading(path, "Delete it, and evaluate again."):
        stored = read_stored(path).get("conditions")
        return Conditions.model_validate(stored) if stored else None


def actor_digest(settings: Settings, adapter: Path | None) -> str:
    """Hash who played, and in which world."""
    public = public_settings(settings)
    options = sorted(item for item in flatten(public["envs"]) if item[0][-1] not in PLACEMENT_OPTIONS)
    actor = [adapter and weights_digest(adapter), settings.model, public["sampling"], settings.engine.int8]
    return ACTOR_DIGEST_PREFIX + digest(actor, settings.env, options, settings.seed, settings.eval.split)


def actor_run(folder: Path) -> Run:
    """Return where a folder keeps the record of its actor. A config.json at its top would make it a run."""
    return Run(folder / ".actor")


def read_evaluation(path: Path) -> EvalResult:
    with reading(path, "Delete it, and evaluate again."):
        return EvalResult.of(read_stored(path))


def require_room(out: Run, settings: Settings, adapter: Path | None) -> None:
    """Refuse a folder that belongs to another actor."""
    path, remedy = out.folder / EVALUATION, "Choose another --out. To compare two actors, use --against."
    if Run(out.folder.resolve().parent).config.exists() and out.folder.resolve().name.startswith("iter-"):
        raise UsageError(f"--out {out.folder} is an iteration of a run, which has its own evaluation. {remedy}")
    if out.config.exists():
        model = read_record(out).settings.model
        if model != settings.model:
            raise UsageError(f"--out {out.folder} is a run of the model {model}, not of {settings.model}. {remedy}")
    if not path.exists():
        return
    stored = read_evaluation(path).actor
    if not stored.startswith(ACTOR_DIGEST_PREFIX):  # an older release's, which cannot be compared
        stale = [path]
        if not out.config.exists():
            stale += out.folder.glob(FAILURES)
        kept = [each.replace(each.with_stem(f"{each.stem}-earlier")).name for each in stale]
        log.warning("%s is from an older release and may be another actor's, so it is kept as %s.", path, kept[0])
    elif stored != actor_digest(settings, adapter):
        raise UsageError(f"{path} holds the result of another model, adapter, environment or seed. {remedy}")
