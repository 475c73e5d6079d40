"""The one rule for a run's best adapter, in self-training and in RL, and which iterations fell behind."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Generic, NamedTuple, Self, TypeVar

from agentr.errors import UsageError
from agentr.store.record import read_record
from agentr.store.results import EvalResult, read_rl_train_result, read_validation
from agentr.store.resume import STARTING_ADAPTER
from agentr.store.rl import RlFolder
from agentr.store.run import Iteration, Run
from agentr.trajectory import Start

log = logging.getLogger(__name__)
BEST, LAST = "best", "last"  # as values of --iteration
_DIGITS = 9  # means that differ by rounding alone are a tie
Candidate = TypeVar("Candidate", bound=Hashable)


class Score(NamedTuple):
    """An adapter's means over the tasks that all candidates were given."""

    score: float
    recovery: float | None

    def __str__(self) -> str:
        if self.recovery is None:
            return f"score {self.score:.2f}"
        return f"score {self.score:.2f} and recovery {self.recovery:.2f}"

    @property
    def rank(self) -> tuple[float, float]:
        """Recovery only breaks a tie, so it never pays for lost score."""
        return round(self.score, _DIGITS), round(self.recovery or 0.0, _DIGITS)


class Leaderboard(Generic[Candidate]):
    """The best candidate has the highest score so far. A tie goes to the better recovery, and then to the newer."""

    best: Candidate  # once one was added

    def __init__(self) -> None:
        self._validations: dict[Candidate, EvalResult] = {}

    def add(self, candidate: Candidate, validation: EvalResult | None) -> Self:
        """Rank a candidate. In a run that does not validate, the newest is taken to be the best."""
        if validation is None:
            self.best = candidate
            return self
        self._validations[candidate] = validation
        scores = self.scores()
        self.best = max(reversed(scores), key=lambda each: scores[each].rank)
        return self

    def scores(self) -> dict[Candidate, Score]:
        """Score all candidates on the same tasks."""
        validations = list(self._validations.values())
        plain, planted = _paired_means(validations, Start.PLAIN), _paired_means(validations, Start.PLANTED)
        return {
            candidate: Score(score or 0.0, recovery)
            for candidate, score, recovery in zip(self._validations, plain, planted, strict=True)
        }


def _paired_means(validations: Sequence[EvalResult], start: Start) -> list[float | None]:
    """Average each one's outcomes over the tasks that all were given. A task that one of them crashed is 0 for it."""
    outcomes = [validation.outcomes(start) for validation in validations]
    tasks = {task for own in outcomes for task in own}
    for validation, own in zip(validations, outcomes, strict=True):
        if not validation.failed_tasks:  # so it was never given a task that it lacks
            tasks &= own.keys()
    if not tasks:
        return [None] * len(validations)
    return [fmean(own.get(task, 0.0) for task in tasks) for own in outcomes]


@dataclass
class Standings:
    """A stored run's leaderboard, by the iterations' numbers."""

    best: int | None = None  # None if nothing was validated
    validations: dict[int, EvalResult] = field(default_factory=dict)
    harm: dict[int, str] = field(default_factory=dict)  # a sentence for each iteration that fell behind the best


def standings(run: Run, before: int | None = None) -> Standings:
    """Rank the validated iterations, or those `before` a number."""
    found, leaderboard = Standings(), Leaderboard[int]()
    for iteration in run.iterations():
        number = iteration.number
        if before is not None and number >= before:
            break
        has_actor = number == 0 or iteration.adapter.exists()
        if not (has_actor and iteration.validation.exists()):
            continue
        found.validations[number] = read_validation(iteration)
        found.best = leaderboard.add(number, found.validations[number]).best
        if found.best != number:
            scores = leaderboard.scores()
            found.harm[number] = (
                f"Iteration {number} fell behind: on validation tasks it has {scores[number]}, "
                f"against {scores[found.best]} in iteration {found.best}."
            )
    return found


def named_iteration(run: Run, name: str | None = None) -> Iteration:
    """Find what `--iteration best` or `last` names, or else the run's name alone: its best, if it has one.

    Iteration 0 has no adapter unless the run had a warm start.
    """
    newest = run.iteration(max((each.number for each in run.iterations() if each.adapter.exists()), default=0))
    if name == LAST:
        return newest
    best = _best_step(run) if RlFolder(run).steps() else _best_iteration(run, newest)
    if best:
        return best
    if name == BEST:
        raise UsageError(f"{run.folder} has no best iteration, since none was validated. Leave out --iteration.")
    if newest.adapter.exists():
        log.info("%s was not validated, so its newest adapter is taken, of iteration %d.", run.folder, newest.number)
    return newest


def _best_iteration(run: Run, newest: Iteration) -> Iteration | None:
    found = standings(run)
    if found.best is None:
        return None
    if newest.number not in found.validations:
        log.info("Iteration %d of %s is not validated yet. --iteration last gives it.", newest.number, run.folder)
    return run.iteration(found.best)


def _best_step(run: Run) -> Iteration | None:
    step = RlFolder(run).best_step()
    if step and step.step == 0 and STARTING_ADAPTER not in read_record(run).inputs:
        return run.iteration(0)
    if step and step.step == _resulting_step(run):
        return run.iteration(1)
    return step


def _resulting_step(run: Run) -> int | None:
    """Return the step of an RL run that iteration 1 holds."""
    last = run.iteration(1)
    if last.train_report.exists() and last.adapter.exists():
        return read_rl_train_result(last).step
    return None
