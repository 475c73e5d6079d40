"""The folder that `agentr eval --out` writes. It holds one actor's result, which no other actor's may replace."""

import logging
from pathlib import Path

from agentr.config import Settings
from agentr.errors import UsageError
from agentr.seeds import digest
from agentr.store.adapters import weights_digest
from agentr.store.damage import reading
from agentr.store.failures import FAILURES
from agentr.store.migrations import read_stored
from agentr.store.record import acting_settings, read_record
from agentr.store.results import EvalResult
from agentr.store.run import Run

log = logging.getLogger(__name__)
EVALUATION = "eval.json"


def actor_digest(settings: Settings, adapter: Path | None) -> str:
    """Of who played, and in which world."""
    return digest(adapter and weights_digest(adapter), acting_settings(settings), settings.env, settings.eval.split)


def read_evaluation(path: Path) -> EvalResult:
    with reading(path, "Delete it, and evaluate again."):
        return EvalResult.of(read_stored(path))


def require_room(out: Run, settings: Settings, adapter: Path | None) -> None:
    """Refuse a folder that belongs to another actor."""
    path, remedy = out.folder / EVALUATION, "Choose another --out. To compare two actors, use --against."
    if Run(out.folder.resolve().parent).config.exists() and out.folder.resolve().name.startswith("iter-"):
        raise UsageError(f"--out {out.folder} is an iteration of a run, which has its own evaluation. {remedy}")
    if out.config.exists() and (model := read_record(out).settings.model) != settings.model:
        raise UsageError(f"--out {out.folder} is a run of the model {model}, not of {settings.model}. {remedy}")
    if not path.exists():
        return
    stored = read_evaluation(path).actor
    if not stored:  # the first release did not record it
        stale = [path, *([] if out.config.exists() else out.folder.glob(FAILURES))]
        kept = [each.replace(each.with_stem(f"{each.stem}-earlier")).name for each in stale]
        log.warning("%s does not say whose result it is, so it is kept as %s.", path, kept[0])
    elif stored != actor_digest(settings, adapter):
        raise UsageError(f"{path} holds the result of another model, adapter, environment or seed. {remedy}")
