"""RUN/rl: the newest step's adapter and training state, and the best adapter on validation.

The two newest `step-NNNNNN` are kept, so that a damaged one falls back on the step before. The newest `best-NNNNNN` is
the best. Of `rl.*`, only `steps`, `max_logprob_gap`, `stop_on_collapse` and `probe_every` may change on resuming.
"""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from agentr.files import staged
from agentr.store.logs import MetricsLine, append_line, whole_lines, write_log
from agentr.store.run import InFolder, Iteration, Run

STATE = "state.safetensors"


class RlValidationLine(MetricsLine):
    score: float
    interval: list[float] = Field(default_factory=list)
    recovery: float | None = None


@dataclass(frozen=True)
class RlStep(Iteration):
    """A step's adapter in the place of the run's result. It has no scores on test tasks."""

    step: int
    adapter = InFolder(".")


class RlFolder:
    """Each step's adapter has a folder of its own, so that no engine can mistake it for an older one."""

    def __init__(self, run: Run) -> None:
        self.folder = run.folder / "rl"
        self._run = run

    def step(self, number: int) -> Path:
        return self.folder / f"step-{number:06d}"

    def best(self, number: int) -> Path:
        return self.folder / f"best-{number:06d}"

    def _numbers(self, kind: str, holding: str) -> list[int]:
        names = (re.fullmatch(rf"{kind}-(\d+)", path.parent.name) for path in self.folder.glob(f"*/{holding}"))
        return sorted(int(name[1]) for name in names if name)

    def steps(self) -> list[int]:
        """Return the steps that are done: the state is written last."""
        return self._numbers("step", STATE)

    def newest(self) -> int:
        return max(self.steps(), default=0)

    def best_step(self) -> "RlStep | None":
        """Return the newest step that was kept as the best, or None if no step that is done has been validated."""
        done = [number for number in self._numbers("best", "*.json") if number <= self.newest()]
        return RlStep(1, self.best(done[-1]), self._run, done[-1]) if done else None

    def forget_after(self, step: int) -> None:
        """Remove what an attempt that was cut off left of later steps, so that the log can be appended to."""
        for number in self._numbers("best", "*.json"):
            if number > step:
                discard(self.best(number))
        lines = (line for _, line in whole_lines(self._run.metrics))
        kept = [line for line in lines if line["stage"] not in ("rl", "validation") or line["iteration"] <= step]
        write_log(self._run.metrics, kept)

    def prune(self) -> None:
        """Keep two of each, in case the newest step turns out damaged."""
        for folder in (*map(self.step, self.steps()[:-2]), *map(self.best, self._numbers("best", "*.json")[:-2])):
            discard(folder)


def append_metrics(run: Run, step: int, stage: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Add a line and return it. It reaches the disk before the state that marks its step as done."""
    line = append_line(run.metrics, {"iteration": step, "stage": stage, **values})
    if run.on_metrics:
        run.on_metrics(step, stage, values)
    return line


def discard(folder: Path) -> None:
    """Delete a folder. Its name goes first, so that a kill never leaves half a folder under it."""
    if folder.exists():
        going = folder.with_name(f".{folder.name}.old")
        shutil.rmtree(going, ignore_errors=True)
        shutil.rmtree(folder.rename(going))


def copy_adapter(source: Path, target: Path) -> None:
    if not target.exists():
        with staged(target) as temporary:
            shutil.copytree(source, temporary, ignore=shutil.ignore_patterns(STATE))
