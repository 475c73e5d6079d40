"""What an RL run's metrics say about the steps behind it."""

from typing import Any

from agentr.config import Rl
from agentr.store.run import Run, read_log


class History:
    """Lines after step `done` are those of a step that was cut off, and will be written again."""

    def __init__(self, run: Run, done: int) -> None:
        lines = sorted(
            (line for line in read_log(run.metrics) if line["iteration"] <= done), key=lambda each: each["iteration"]
        )
        self.steps: list[dict[str, Any]] = [line for line in lines if line["stage"] == "rl"]
        self.validations: dict[int, float] = {
            line["iteration"]: line["score"] for line in lines if line["stage"] == "validation"
        }

    @property
    def best_step(self) -> int | None:
        """The latest of those with the highest validation score."""
        return max(reversed(self.validations), key=self.validations.__getitem__, default=None)

    def stopped(self, rl: Rl) -> str | None:
        """Why the run goes no further, if it is to stop on collapse and has collapsed."""
        reason: str | None = self.steps[-1]["collapse"] if self.steps and rl.stop_on_collapse else None
        return reason
