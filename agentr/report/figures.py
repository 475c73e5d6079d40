"""compare.json and audit.json, which only a report reads back. The store has readers for the other files."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from agentr.errors import UsageError
from agentr.store.migrations import read_stored
from agentr.store.results import Interval as Interval


class Figures(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_missing(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: each for key, each in values.items() if each is not None}


class Recovery(Figures):
    score: float | None = None
    interval: Interval | None = None
    recovery: float | None = None
    recovery_interval: Interval | None = None
    revision_from_failure: float | None = None
    revision_from_failure_interval: Interval | None = None


class RevisionLength(Figures):
    from_start: float | None = None
    from_fork: float | None = None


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
