"""A diagnosis: diagnosis.json, and beside it the folder `diagnosis/` with the episodes that its findings point at."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from agentr.store.damage import Damaged, reading
from agentr.store.migrations import read_stored
from agentr.store.results import Interval, Result, write_result
from agentr.store.transcripts import read_transcripts, write_transcripts
from agentr.trajectory import Trajectory

DIAGNOSIS = "diagnosis.json"
WORK = "diagnosis"
_EPISODES = "episodes.jsonl"
_REMEDY = "Run agentr diagnose again."


class Cause(StrEnum):
    """Why an episode failed."""

    STEP = "step"
    """A step is blamed or suspected. Where a later reply could have made up for a mistake, that one is sometimes
    named."""
    NEVER_SOLVED = "never_solved"
    """No replay did better. Its group names any error that it ended in. A reply that the model hardly ever gives may
    not be found."""
    TURN_LIMIT = "turn_limit"
    """It ran out of turns, and no one step made that happen."""
    CONTEXT = "context"
    """The conversation outgrew the model's context."""
    CRASH = "crash"
    """The agent or the environment raised. The task scores 0, and the next command tries it again."""
    UNCLEAR = "unclear"
    """Other plays succeed but no step stands out, the reward is noisy, or the replay could not go on."""


@dataclass(frozen=True)
class Chance:
    """The measured chance of success after `step` steps of an episode. Step 0 is its start."""

    step: int
    chance: float
    rollouts: int


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What went wrong in one failed episode. `--json` has the main fields in `findings`, and the rest in `details`."""

    env: str
    """The environment's name."""
    task: str
    """The task's id."""
    cause: Cause
    """One of the causes below."""
    step: int | None = None
    """The step to blame, counted from 1, or null."""
    action: str | None = None
    """What that reply did."""
    better: str | None = None
    """What a reply did in its place that led to success."""
    before: float | None = None
    """The mean outcome after the actor's other replies at that state."""
    after: float | None = None
    """The mean outcome after the step."""
    confirmed: bool = False
    """The step is the mistake with a probability of 0.95, and passes a trial. From 0.6 it is named unconfirmed."""
    group: int = 0
    """An index into `groups`."""
    outcome: float | None = None
    """The episode's outcome. It is null after a crash, and in a log without rewards."""
    reward_lost: float = 0.0
    rollouts: int = 0
    """The rollouts behind `before` and `after`."""
    detail: str = ""
    """A sentence for a person: the evidence, or why no step is to blame."""
    reason: str = ""
    """What the environment said beside its reward."""
    chances: list[Chance] = field(default_factory=list)
    """The chance of success along the episode, at the steps that were measured."""
    episode: int | None = None  # an index into `read_episodes`; None after a crash
    better_episode: int | None = None  # likewise: a success
    better_step: int | None = None  # where `better` is in that episode; `step`, except in logs


@dataclass(frozen=True, kw_only=True)
class Group:
    """One kind of mistake."""

    name: str
    key: str  # the same in every diagnosis that finds this kind
    cause: Cause
    tasks: list[str]  # the ids, each once
    episodes: int
    confirmed: int  # how many of its findings are
    reward_lost: float  # summed over its episodes


@dataclass(frozen=True, kw_only=True)
class FieldScore:
    """A row of `--by`: the episodes whose task has this value."""

    value: str
    episodes: int
    failed: int
    score: float | None
    interval: Interval | None


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    field: str
    scores: list[FieldScore]  # the lowest first


class Trend(StrEnum):
    MENDED = "mended"  # it is gone
    FEWER = "fewer"
    SAME = "same"
    MORE = "more"
    NEW = "new"


@dataclass(frozen=True, kw_only=True)
class GroupChange:
    """A row of `--against`: a group's episodes in the other diagnosis and in this one."""

    name: str
    then: int
    now: int
    trend: Trend


@dataclass(frozen=True, kw_only=True)
class Against:
    name: str  # the other folder
    tasks: int  # that both diagnoses played; only these are counted
    groups: list[GroupChange]


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Result):
    episodes: int
    failed: int
    requests: int  # to the model, beyond the first play of each task
    findings: list[Finding]  # one for each failed episode
    groups: list[Group]  # the costliest first
    score: float | None = None  # None for logs without rewards
    replayed: bool = True  # False for logs
    finished: bool = True  # False if the budget ran out first
    actor: str = ""  # the model and its adapter, for a person
    digest: str = ""  # of the actor and its environments
    split: str = ""  # empty for logs
    played: dict[str, list[str]] = field(default_factory=dict)  # the ids of each environment's tasks
    by: Breakdown | None = None
    against: Against | None = None


def has_diagnosis(folder: Path) -> bool:
    return (folder / DIAGNOSIS).is_file()


def write_diagnosis(folder: Path, diagnosis: Diagnosis, episodes: Iterable[Trajectory]) -> None:
    """Store a diagnosis. The old one goes first, so that no finding ever points at another's episodes."""
    (folder / DIAGNOSIS).unlink(missing_ok=True)
    (folder / WORK).mkdir(parents=True, exist_ok=True)
    write_transcripts(folder / WORK / _EPISODES, episodes)
    write_result(folder / DIAGNOSIS, diagnosis)


def read_diagnosis(folder: Path) -> Diagnosis:
    with reading(folder / DIAGNOSIS, _REMEDY):
        diagnosis = Diagnosis.of(read_stored(folder / DIAGNOSIS))
        if any(not 0 <= finding.group < len(diagnosis.groups) for finding in diagnosis.findings):
            raise ValueError("a finding belongs to no group")
    return diagnosis


def read_episodes(folder: Path, diagnosis: Diagnosis) -> list[Trajectory]:
    """Return the failed and the better episodes, which `Finding.episode` and `Finding.better_episode` index."""
    path = folder / WORK / _EPISODES
    episodes = list(read_transcripts(path))
    places = (place for each in diagnosis.findings for place in (each.episode, each.better_episode))
    if any(place is not None and not 0 <= place < len(episodes) for place in places):
        raise Damaged(f"{path} lacks episodes that {DIAGNOSIS} names. {_REMEDY}")
    return episodes
