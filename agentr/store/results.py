"""What each stage returns, and the files that keep it: splice.json, train.json and eval.json."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter, ValidationError

from agentr.config import Splice
from agentr.errors import UsageError
from agentr.files import json_bytes
from agentr.store.damage import reading
from agentr.store.migrations import read_stored, retire_settings, write_stored
from agentr.store.run import Iteration
from agentr.trajectory import Start, Trajectory
from agentr.types import Task

Interval = tuple[float, float]  # 95%
DIGESTS = ("rows_digest", "weights_digest", "row_fates")  # in train.json, and no figures
TRAINED = "trained"


@dataclass(frozen=True, kw_only=True)
class Result:
    """In JSON, each of a result's `counts` is a key of its own, beside the named fields."""

    counts: dict[str, int] = field(default_factory=dict)  # those that only some runs have, such as replies_truncated

    @classmethod
    def of(cls, figures: dict[str, Any]) -> Self:
        """The inverse of `as_json`. No value is converted to fit its type: a `ValidationError` names the misfit."""
        named = {each.name for each in fields(cls)} - {"counts"}
        values = {key: value for key, value in figures.items() if key in named}
        others = {key: value for key, value in figures.items() if key not in named and key != "format"}
        values["counts"] = {key: value for key, value in others.items() if isinstance(value, int)}
        result: Self = _validator(cls).validate_json(json_bytes(values), strict=True)
        return result

    def as_json(self, *left_out: str) -> dict[str, Any]:
        figures = _validator(type(self)).dump_python(self, mode="json", exclude={"counts", *left_out})
        return {**figures, **self.counts}


_validator: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass(frozen=True, kw_only=True)
class SearchResult(Result):
    """The trees of an iteration, or of one shard of it, those of an earlier attempt included."""

    trees: int
    nodes: int
    solved_tasks: int
    model_calls: int
    env_steps: int
    env_retries: int
    failed_tasks: int
    missing_tasks: int  # of the whole iteration: failed, or left to other shards
    failures: list[str]  # the first; errors.jsonl has them all


@dataclass(frozen=True, kw_only=True)
class SpliceResult(Result):
    revision: int  # rows of each kind
    good: int
    verdict: int
    correction: int = 0
    preference: int
    guided_revision: int = 0  # those of the revisions and good rows that a guide played
    guided_good: int = 0
    hindsight: int = 0  # those of the good rows that are relabelled failures
    grafts: int = 0  # and those that are grafts
    pairs: int
    cuts_found: int
    cuts_by_value: int = 0
    judge_calls: int
    unfinished_paths: int
    dropped: dict[str, int]  # by reason
    replay: dict[str, dict[str, int]]  # by environment: revisions that were possible, repaired or dropped
    verdicts: dict[str, int]  # by label
    revision_length: dict[str, float] | None = None  # mean steps before the cut, from_start and from_fork
    trees: int
    alpha: float
    best_outcome: float
    share_without_action: float
    failed_tasks: int
    failures: list[str]
    settings: Splice  # these three say what the rows were made from
    trees_digest: str
    inputs_digest: str


@dataclass(frozen=True, kw_only=True)
class TrainResult(Result):
    rows: int
    trained_tokens: int
    loss: float  # the mean of the last epoch
    first_loss: float
    steps: int
    epochs: int
    packed: bool
    row_tokens: int
    computed_tokens: int  # fewer than row_tokens where packed rows share a prefix
    seconds: float
    objective: str
    sources: dict[str, int]  # agent and general rows, and how many of each are distinct
    dropped: dict[str, int]  # by reason
    earlier_rows: int = 0  # the good rows of earlier iterations that were offered beside this one's own
    rows_digest: str = ""  # of the iteration's rows and the general data, if it trained on its own
    weights_digest: str = ""
    row_fates: dict[str, str] | None = None  # by a stored row's id: TRAINED, or the reason in `dropped`

    def __post_init__(self) -> None:
        if not {"agent", "general"} <= self.sources.keys():
            raise ValueError("sources must count the agent rows and the general rows")


@dataclass(frozen=True, kw_only=True)
class RlTrainResult(Result):
    """The train.json of an RL run says which step its final adapter is from."""

    algorithm: str
    step: int


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A measure is null where no episode gave it. The first three have 95% Wilson intervals."""

    tasks: int
    score: float | None
    """The mean outcome."""
    interval: Interval | None
    recovery: float | None
    """The same after two planted wrong steps, with the turn limit starting afresh. For your own agent nothing is
    planted, and this is the next measure."""
    recovery_interval: Interval | None
    revision_from_failure: float | None = None
    """The same after part of an episode that the starting actor failed, with up to 50 more turns, as in the paper."""
    revision_from_failure_interval: Interval | None = None
    recovery_tasks: int
    revision_from_failure_tasks: int = 0
    invalid_share: float | None = None
    """The share of steps that were refused."""
    loops: list[float] | None = None
    """How often a block of 1 to 5 actions repeats back to back, in unsolved episodes."""
    tokens_per_solved: float | None = None
    """All generated tokens, over the number of tasks solved."""
    measures: dict[str, float] = field(default_factory=dict)
    """The means of the environment's own measures."""
    reflects_after_wrong: float | None = None
    """How often a reflection turn follows a wrong step. Inline reflections are not counted."""
    reflects_after_right: float | None = None
    """How often one follows a right step."""


@dataclass(frozen=True)
class SearchScore:
    """With a tree search at test time."""

    score: float | None
    interval: Interval | None
    model_calls: int


@dataclass(frozen=True)
class EpisodeSummary:
    """What eval.json keeps of a trajectory. The whole of it is in transcripts.jsonl."""

    outcome: float
    ending: str
    actions: list[str | None]


@dataclass(frozen=True)
class TaskEpisodes:
    env: str
    task: str
    plain: EpisodeSummary
    planted: EpisodeSummary | None = None
    from_failure: EpisodeSummary | None = None

    @classmethod
    def of(cls, task: Task, trajectories: Iterable[Trajectory]) -> Self:
        summaries = {
            each.start.value: EpisodeSummary(each.outcome or 0.0, str(each.ending), each.actions)
            for each in trajectories
        }
        return cls(task.env, task.id, **summaries)


@dataclass(frozen=True, kw_only=True)
class EvalResult(Result, Scores):
    search: SearchScore | None = None
    split: str
    envs: dict[str, Scores]
    endings: dict[str, int]
    failed_tasks: int
    failures: list[str]
    seconds: float
    episodes: list[TaskEpisodes]
    actor: str = ""  # from `agentr eval --out`: a digest of who played, and where

    def outcomes(self, start: Start) -> dict[Task, float]:
        """Return the outcome of each task that was played from this start."""
        episodes = {Task(each.env, each.task): getattr(each, start) for each in self.episodes}
        return {task: episode.outcome for task, episode in episodes.items() if episode}

    @property
    def headline(self) -> str:
        """Such as `score 0.80, recovery 0.50`."""
        figures = {"score": self.score, "recovery": self.recovery}
        return ", ".join(f"{name} {value:.2f}" for name, value in figures.items() if value is not None)


@dataclass(frozen=True, kw_only=True)
class HeadlineScores(Result):
    """The part of eval.json that a card quotes."""

    tasks: int | None = None
    score: float | None = None
    recovery: float | None = None


R = TypeVar("R", bound=Result)


def write_result(path: Path, result: Result, *, indent: bool = True) -> None:
    write_stored(path, result.as_json(), indent=indent)


def _read(kind: type[R], path: Path, remedy: str) -> R:
    with reading(path, remedy):
        return kind.of(read_stored(path))


def _splice_remedy(iteration: Iteration) -> str:
    where = " with --out NEW_RUN" if iteration.adapter.exists() else ""
    return f"Restore it, or run agentr splice again{where}."


def _stored_splice(iteration: Iteration) -> dict[str, Any]:
    stored = read_stored(iteration.splice_report)
    retire_settings("splice", stored.get("settings"))
    return stored


def read_splice_result(iteration: Iteration) -> SpliceResult:
    with reading(iteration.splice_report, _splice_remedy(iteration)):
        return SpliceResult.of(_stored_splice(iteration))


def read_partial_splice_result(iteration: Iteration) -> dict[str, Any]:
    """Read splice.json to describe a run: a key may be missing, but one that is there has its field's type."""
    with reading(iteration.splice_report, _splice_remedy(iteration)):
        stored = _stored_splice(iteration)
        try:
            SpliceResult.of(stored)
        except ValidationError as error:
            wrong = [problem for problem in error.errors() if problem["type"] != "missing"]
            if wrong:
                raise UsageError(f"Bad {'.'.join(map(str, wrong[0]['loc']))} ({wrong[0]['msg']}).") from None
    return stored


def read_train_result(iteration: Iteration) -> TrainResult:
    return _read(TrainResult, iteration.train_report, f"Restore it, or delete {iteration.adapter} to train again.")


def read_rl_train_result(iteration: Iteration) -> RlTrainResult:
    remedy = f"Delete {iteration.folder}, and the same command makes it again from the stored steps."
    return _read(RlTrainResult, iteration.train_report, remedy)


def read_eval_result(iteration: Iteration) -> EvalResult:
    return _read(EvalResult, iteration.evaluation, "Delete it, and the same command evaluates again.")


def read_headline_scores(iteration: Iteration) -> HeadlineScores:
    return _read(HeadlineScores, iteration.evaluation, "Restore it, or delete it to leave its scores out.")


def read_validation(iteration: Iteration) -> EvalResult:
    return _read(EvalResult, iteration.validation, "Run the self-train command again, which validates anew.")
