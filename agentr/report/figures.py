"""The stored figures that a report shows. Older runs lack many of them, so nearly all are optional."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from agentr.errors import UsageError
from agentr.versions import current, read_stored

Interval = tuple[float, float]


class Figures(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_missing(cls, values: Any) -> Any:
        return {key: each for key, each in values.items() if each is not None} if isinstance(values, dict) else values


class Score(Figures):
    score: float | None = None
    interval: Interval | None = None


class SearchScore(Score):
    model_calls: int | None = None


class Recovery(Score):
    recovery: float | None = None
    recovery_interval: Interval | None = None
    revision_from_failure: float | None = None
    revision_from_failure_interval: Interval | None = None


class Evaluation(Recovery):
    tasks: int | None = None
    split: str = "held-out"
    failed_tasks: int = 0
    revision_from_failure_tasks: int | None = None
    invalid_share: float | None = None
    loops: list[float | None] = []
    reflects_after_wrong: float | None = None
    reflects_after_right: float | None = None
    tokens_per_solved: float | None = None
    measures: dict[str, float | None] = {}
    search: SearchScore = SearchScore()
    envs: dict[str, Recovery] = {}


class RevisionLength(Figures):
    from_start: float | None = None
    from_fork: float | None = None


class Spliced(Figures):
    trees: int = 0
    failed_tasks: int = 0
    alpha: float | None = None
    pairs: int = 0
    revision: int = 0
    good: int = 0
    guided_revision: int = 0
    guided_good: int = 0
    verdict: int = 0
    preference: int = 0
    unfinished_paths: int = 0
    dropped: dict[str, int] = {}
    replay: dict[str, dict[str, int]] = {}
    revision_length: RevisionLength | None = None
    trees_digest: str | None = None


class Trained(Figures):
    rows: int = 0
    loss: float | None = None
    steps: int = 0
    trained_tokens: int = 0
    objective: str = "sft"
    earlier_rows: int = 0
    sources: dict[str, int] = {}
    dropped: dict[str, int] = {}


class Metrics(Score):
    """A line of metrics.jsonl, of any stage."""

    model_config = ConfigDict(extra="allow")
    iteration: int
    stage: str
    failed_tasks: int = 0
    warnings: list[str] = []
    alarms: list[str] = []  # those still ringing; a warning is given only when one begins
    dropped: dict[str, int] = {}

    def number(self, name: str) -> float | None:
        value = (self.model_extra or {}).get(name)
        return value if isinstance(value, int | float) else None


class Failure(Figures):
    iteration: int
    stage: str
    env: str = ""
    task: str = ""
    kind: str = "error"
    error: str = ""


class ArmSeed(Recovery):
    seed: int
    rows: float | None = None
    run: str | None = None


class Arm(Recovery):
    rows: float | None = None
    steps: float | None = None
    seeds: list[ArmSeed] = []


class Difference(Figures):
    arm: str
    baseline: str
    measure: str
    difference: float | None = None
    interval: Interval | None = None
    exceeds_noise: bool = False


class Comparison(Figures):
    seeds: list[int] = []
    split: str = "held-out"
    iters: int | None = None
    tasks: int | None = None
    arms: dict[str, Arm]
    differences: list[Difference] = []
    summary: list[str] = []


class StepClass(Figures):
    steps: int
    flagged_by_values: int
    judged: int
    flagged: int
    cuts: int


class Reference(Figures):
    agreement: float | None = None
    compared: int
    classes: dict[str, StepClass]
    first_error: dict[str, int] = {}


class Cuts(Figures):
    total: int
    found: int
    on_last_step: int
    from_fork: dict[int, int]
    mean_from_start: float | None = None
    mean_from_fork: float | None = None


class Audited(Figures):
    iteration: int
    judge: str
    judge_model: str | None = None
    verdicts: dict[str, int]
    unparsed_share: float | None = None
    cuts: Cuts
    values: Reference
    solver: Reference | None = None
    skipped: dict[str, int] = {}


F = TypeVar("F", bound=Figures)


def checked(kind: type[F], values: Any, place: object) -> F:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        raise UsageError(f"{place} is damaged ({name!r}: {first['msg']}). Correct it or remove it.") from None


def read_figures(kind: type[F], path: Path) -> F | None:
    return checked(kind, read_stored(path), path) if path.exists() else None


def read_lines(kind: type[F], path: Path, notes: list[str]) -> Iterator[F]:
    """A log's lines. One that a kill tore is no reason to refuse a report, but the reader is told."""
    torn = 0
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            place = f"{path}, line {number},"
            try:
                yield checked(kind, current(orjson.loads(line), place), place)
            except orjson.JSONDecodeError:
                torn += 1
    if torn:
        notes.append(f"Lines of {path.name} that are not JSON in UTF-8, and are left out: {torn:,}.")
