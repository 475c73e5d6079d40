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

    def stopped(self, rl: Rl) -> str | None:
        """Say why the run goes no further, if it is to stop on collapse and has collapsed."""
        if self.steps and rl.stop_on_collapse:
            return self.steps[-1].collapse
        return None
