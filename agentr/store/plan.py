"""plan.json: how a run with `budget.minutes` divides its time. A resumed run keeps to it."""

from pathlib import Path

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from agentr.store.messages import Stored
from agentr.store.run import Run


class Costs(Stored):
    """Seconds, as the pilot forecast them."""

    search: NonNegativeFloat  # to search and splice one task
    train: NonNegativeFloat  # for one epoch on that task's rows
    row: NonNegativeFloat  # for one epoch on one row
    score: NonNegativeFloat  # to evaluate and validate one adapter


class Plan(Stored):
    minutes: PositiveFloat
    iterations: NonNegativeInt
    simulations: PositiveInt
    rollouts: PositiveInt
    eval_tasks: NonNegativeInt
    validation_tasks: NonNegativeInt
    costs: Costs
    tasks: list[NonNegativeInt] = Field(default_factory=list)  # of each iteration that has begun; 0 ended the run
    rows: dict[str, PositiveInt] = Field(default_factory=dict)  # by iteration, where not all could be trained
    seconds_spent: NonNegativeFloat = 0.0  # when the last of those began


def plan_path(run: Run) -> Path:
    return run.folder / "plan.json"


def read_plan(run: Run) -> Plan | None:
    path = plan_path(run)
    return Plan.load(path, "Restore it, or start a new run with another --out.") if path.exists() else None
