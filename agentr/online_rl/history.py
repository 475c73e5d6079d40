"""What an RL run's metrics say about the steps behind it."""

from agentr.config import Rl
from agentr.store.logs import RlStepLine, ValidationLine, read_log
from agentr.store.run import Run


class History:
    """Lines after step `done` are those of a step that was cut off, and will be written again."""

    def __init__(self, run: Run, done: int) -> None:
        steps = {line.iteration: line for line in read_log(run.metrics, RlStepLine, "rl")}
        scores = {line.iteration: line.score for line in read_log(run.metrics, ValidationLine, "validation")}
        self.steps = [steps[number] for number in sorted(steps) if number <= done]
        self.validations = {number: scores[number] for number in sorted(scores) if number <= done}

    @property
    def best_step(self) -> int | None:
        """The latest of those with the highest validation score."""
        return max(reversed(self.validations), key=self.validations.__getitem__, default=None)

    def stopped(self, rl: Rl) -> str | None:
        """Why the run goes no further, if it is to stop on collapse and has collapsed."""
        return self.steps[-1].collapse if self.steps and rl.stop_on_collapse else None
