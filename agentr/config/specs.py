"""What one model or one stage needs of the settings. `Settings` has a property that gathers each."""

# ruff: noqa: RUF012  (pydantic copies a mutable default for each instance)

from typing import Any

from agentr.config.fields import (
    Backend,
    Count,
    NonNegative,
    Section,
    Servers,
    Share,
    Tasks,
)
from agentr.config.method import Eval, Guide, Search, Splice, Train, WarmStart
from agentr.config.running import Budget, Cluster, Engine, Pool, Sampling
from agentr.errors import UsageError


class ModelSpec(Section):
    """One model and how it runs. The actor, the judge and the teacher are each opened from one."""

    model: str | None = None
    backend: Backend = "auto"
    server: Servers = []
    engine: Engine = Engine()
    sampling: Sampling = Sampling()
    concurrency: Count = 256
    train: Train = Train()  # how its adapters are trained, which an engine must leave room for
    shard: str | None = None  # set where other processes share its servers

    def require_model(self) -> str:
        if not self.model:
            raise UsageError("No model is set. Pass --model with a Hub id, a folder or a server's model name.")
        return self.model


class EnvironmentsSpec(Section):
    """A run's environments, and how their tasks are chosen and worked on. Each field is the setting of its name."""

    env: list[str]
    envs: dict[str, dict[str, Any]]
    pool: Pool
    tasks: Tasks
    eval: Eval
    seed: int
    concurrency: Count
    max_failed: Share
    new_tasks: bool
    key_variables: list[str]  # these hold the models' keys, and are kept from a user's program
    actor: ModelSpec  # its base model grades by a rubric, unless there is a judge
    judge: ModelSpec | None
    judge_max_tokens: Count


class SearchSpec(Section):
    """How trees are grown, and where."""

    search: Search
    guide: Guide
    cluster: Cluster
    budget: Budget
    checkpoint_seconds: NonNegative


class PlanSpec(Section):
    """What a run is asked to do, and in how long."""

    minutes: float | None
    iters: int
    search: Search
    splice: Splice
    train: Train
    eval: Eval


class TrainSpec(Section):
    """How an adapter is trained."""

    train: Train
    seed: int
    checkpoint_seconds: NonNegative


class WarmStartSpec(Section):
    """Where demonstrations come from, and how they are trained."""

    warm_start: WarmStart
    training: TrainSpec
    teacher: ModelSpec | None
    alpha: float  # the outcome that a teacher's episode must reach


class SpliceSpec(Section):
    """The `splice` section, with the models and the searches that it may call on."""

    splice: Splice
    judge: ModelSpec | None  # set where another model than the actor gives the verdicts
    guide: Guide
    teacher: ModelSpec | None
    repair: Search
    eval: Eval  # a teacher has the turn limit of evaluation

    @property
    def asks_actor(self) -> bool:
        return (self.splice.judge == "actor" and self.judge is None) or self.splice.replay == "repair"
