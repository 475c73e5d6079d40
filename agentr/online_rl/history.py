"""What an RL run's metrics say about the steps behind it."""

from collections.abc import Mapping
from typing import Any

from agentr.config import Rl
from agentr.store.logs import RlStepLine, read_log
from agentr.store.rl import RlValidationLine, append_metrics
from agentr.store.run import Run


class History:
    """Lines after step `done` are those of a step that was cut off, and will be written again."""

    def __init__(self, run: Run, done: int) -> None:
        self._run = run
        steps = {line.iteration: line for line in read_log(run.metrics, RlStepLine, "rl")}
        checks = {line.iteration: line for line in read_log(run.metrics, RlValidationLine, "validation")}
        self.steps = [steps[number] for number in sorted(steps) if number <= done]
        self.validations = {number: checks[number] for number in sorted(checks) if number <= done}

    def add_step(self, step: int, figures: Mapping[str, Any]) -> None:
        self.steps.append(RlStepLine.model_validate(append_metrics(self._run, step, "rl", figures)))

    def add_validation(self, step: int, figures: Mapping[str, Any]) -> None:
        self.validations[step] = RlValidationLine.model_validate(append_metrics(self._run, step, "validation", figures))

    @property
    def best_step(self) -> int | None:
        """Each validated step takes the lead unless it does worse than the leader. Step 0 is the starting actor."""
        best = None
        for step, line in self.validations.items():
            if best is None or not _is_worse(line, self.validations[best]):
                best = step
        return best

    def stopped(self, rl: Rl) -> str | None:
        """Why the run goes no further, if it is to stop on collapse and has collapsed."""
        return self.steps[-1].collapse if self.steps and rl.stop_on_collapse else None


def _is_worse(new: RlValidationLine, leader: RlValidationLine) -> bool:
    """Score and recovery count alike, but no recovery makes up for a score below the leader's interval."""
    gain = new.score - leader.score
    if new.recovery is not None and leader.recovery is not None:
        gain += new.recovery - leader.recovery
    return round(gain, 9) < 0 or new.score < min(leader.interval, default=0.0)
