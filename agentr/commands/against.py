"""A stored result as the other side of `eval --against`."""

import filecmp
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from agentr.config import Eval
from agentr.errors import UsageError
from agentr.runtime.conditions import first_change, scoring_settings
from agentr.store.evaluations import EVALUATION, Conditions, read_conditions, read_evaluation
from agentr.store.failures import FAILURES
from agentr.store.record import read_record
from agentr.store.results import EvalResult
from agentr.store.run import Run
from agentr.trajectory import Start
from agentr.types import Task

log = logging.getLogger(__name__)
_REMEDY = "Restore that, or name the other model or adapter in --against, so that both play now."


@dataclass(frozen=True)
class StoredResult:
    name: str
    path: Path
    result: EvalResult

    @classmethod
    def named(cls, name: str) -> Self | None:
        """Read the eval.json that `name` is or holds. A run's name stands for its adapter instead."""
        given = Path(name).expanduser().absolute()
        for path in (given, given / EVALUATION):
            if path.is_file() and not Run(given).iterations():
                return cls(name, path, read_evaluation(path))
        return None

    @property
    def _run(self) -> Run | None:
        """The run in one of whose iterations it lies."""
        run = Run(self.path.parent.parent)
        return run if run.config.exists() and self.path.parent.name.startswith("iter-") else None

    def shared_failures(self, chosen: str | None) -> str | None:
        """Name the file of the failures that it played on from, and refuse others that the user has `chosen`."""
        folder = self.path.parent
        if self._run or folder.name == "against":
            folder = folder.parent
        elif Run(folder).config.exists():  # that file is the run's, not this result's
            return None
        theirs = folder / FAILURES
        if not theirs.is_file():
            return None
        if chosen and Path(chosen).expanduser().is_file() and not filecmp.cmp(theirs, Path(chosen).expanduser(), False):
            raise UsageError(f"Cannot compare: {self.name} played on from other failures than eval.failures. {_REMEDY}")
        return chosen or str(theirs)

    def comparable(self, now: Conditions, tasks: Sequence[Task], settings: Eval) -> EvalResult:
        """Return the result, unless it was played under other conditions than these."""
        if self.result.outcomes(Start.PLAIN).keys().isdisjoint(tasks):
            raise UsageError(f"--against {self.name} holds none of these tasks. Evaluate both on the same ones.")
        then = read_conditions(self.path)
        if then is None:
            log.warning("An older release stored %s without its tasks' content, so that cannot be checked.", self.name)
        if then is None and self._run:
            then = Conditions(settings=scoring_settings(read_record(self._run).settings.environments))
            if not then.settings["eval.temperature"] and settings.temperature is None:  # 0 was its default
                then.settings["eval.temperature"] = None
        change = then and first_change(then, now)
        if change:
            raise UsageError(f"Cannot compare with {self.name}: since it was played, {change}. {_REMEDY}")
        if not settings.from_failure or self.shared_failures(None):
            return self.result
        # Its failures are not known, so whatever it scored after them says nothing of ours.
        episodes = [replace(each, from_failure=None) for each in self.result.episodes]
        return replace(self.result, episodes=episodes, revision_from_failure=None, revision_from_failure_interval=None)
