"""Which of a run's actors is the best on validation tasks, and which iterations did harm."""

import logging
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from agentr.errors import UsageError
from agentr.store.results import EvalResult, read_rl_train_result, read_validation
from agentr.store.rl import RlFolder
from agentr.store.run import Iteration, Run

log = logging.getLogger(__name__)
BEST = "best"  # as a value of --iteration
_ROUNDING = 1e-9


class Merit(NamedTuple):
    score: float
    recovery: float | None

    def __str__(self) -> str:
        return f"score {self.score:.2f}" + ("" if self.recovery is None else f" and recovery {self.recovery:.2f}")


@dataclass
class Standings:
    best: int | None = None  # None if nothing was validated
    validations: dict[int, EvalResult] = field(default_factory=dict)
    harm: dict[int, str] = field(default_factory=dict)  # a sentence for each iteration that fell behind the best


def standings(run: Run, before: int | None = None) -> Standings:
    """Each validated iteration, or each one `before` a number, takes the lead unless it does worse than the leader."""
    found = Standings()
    for iteration in run.iterations():
        number = iteration.number
        has_actor = number == 0 or iteration.adapter.exists()
        if (before is not None and number >= before) or not (has_actor and iteration.validation.exists()):
            continue
        found.validations[number] = result = read_validation(iteration)
        if found.best is not None and (why := _why_worse(result, found.validations[found.best])):
            found.harm[number] = (
                f"Iteration {number} did harm: on validation tasks it has {why} in iteration {found.best}."
            )
        else:
            found.best = number
    return found


def _why_worse(new: EvalResult, leader: EvalResult) -> str | None:
    """Score and recovery count alike, but no recovery makes up for a score below the leader's interval."""
    ours, theirs = _merit(new, leader), _merit(leader, new)
    if ours is None or theirs is None:
        return None
    noise = leader.score - leader.interval[0] if leader.interval and leader.score else 0.0
    gain = ours.score - theirs.score
    if gain >= -noise - _ROUNDING and gain + (ours.recovery or 0) - (theirs.recovery or 0) >= -_ROUNDING:
        return None
    return f"{ours}, against {theirs}"


def _merit(result: EvalResult, other: EvalResult) -> Merit | None:
    """Over the episodes that both have, since a fault may have cost either of them a task."""
    others = {(each.env, each.task): each for each in other.episodes}
    pairs = [(each, others[each.env, each.task]) for each in result.episodes if (each.env, each.task) in others]
    recovered = [own.planted.outcome for own, theirs in pairs if own.planted and theirs.planted]
    if not pairs:
        return None
    return Merit(fmean(own.plain.outcome for own, _ in pairs), fmean(recovered) if recovered else None)


def best_iteration(run: Run) -> Iteration:
    """What `--iteration best` names. Iteration 0 has no adapter unless the run had a warm start."""
    rl = RlFolder(run)
    if rl.steps():
        step = rl.best_step()
        if step is None:
            raise UsageError(f"{run.folder} has no best step, since none was validated. Give --iteration a number.")
        return run.iteration(1) if step.step == _resulting_step(run) else step
    best = standings(run).best
    if best is None:
        raise UsageError(
            f"{run.folder} has no best iteration, since self-train has validated none. Give --iteration a number."
        )
    return run.iteration(best)


def _resulting_step(run: Run) -> int | None:
    """The step of an RL run that iteration 1 holds."""
    last = run.iteration(1)
    return read_rl_train_result(last).step if last.train_report.exists() and last.adapter.exists() else None


def warn_unless_best(run: Run) -> None:
    """For a command that is about to take the run's newest adapter."""
    step = RlFolder(run).best_step()
    if step and step.step != _resulting_step(run):
        log.warning(
            "The newest adapter of %s is not its best. For the best, of RL step %d, use --iteration best or %s.",
            *(run.folder, step.step, step.adapter),
        )
    trained = [iteration.number for iteration in run.iterations() if iteration.adapter.exists()]
    found = standings(run)
    if trained and found.best is not None and trained[-1] in found.harm:
        adapter = run.iteration(found.best).adapter
        log.warning(
            "The newest adapter of %s is not its best. %s For the best, use %s.",
            *(run.folder, found.harm[trained[-1]]),
            f"--iteration best or {adapter}" if adapter.exists() else "the model that the run started from",
        )
