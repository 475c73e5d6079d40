"""Work on many tasks at once. A fault fails its own task and is recorded, and too many faults stop the stage."""

import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from agentr import activity
from agentr.concurrency import for_each
from agentr.errors import AgentRError, EnvironmentFault, RequestFault, TooManyFailures
from agentr.files import sanitize
from agentr.runtime.progress import TaskProgress
from agentr.store.run import Iteration, Run
from agentr.types import Task
from agentr.wording import amount

log = logging.getLogger(__name__)
T = TypeVar("T")
TASK_FAULTS = (EnvironmentFault, RequestFault)  # these fail one task, not the command
_FAILURES_SHOWN = 3
_FEW_FAILURES = 10  # whatever their share, so few do not stop a stage before its end
_RETRY_OR_ALLOW = "Run it again to retry them, or raise max_failed to go on without them."


@dataclass(frozen=True)
class TaskRunner:
    """How many tasks are open at once, what share may fail, and the iteration under which faults are recorded."""

    concurrency: int
    max_failed: float
    folder: Iteration | None = None
    programs: int | None = None  # how many runs of an agent's program can be alive at once

    def at(self, folder: Iteration | None) -> Self:
        return replace(self, folder=folder)

    def with_episodes(self, episodes: int) -> Self:
        """Make room for tasks that each have so many episodes under way."""
        return replace(self, programs=self.programs and max(1, self.programs // episodes))

    async def run(
        self,
        stage: str,
        tasks: Sequence[Task],
        work: Callable[[Task], Coroutine[Any, Any, T]],
        collect: Callable[[T], None] = lambda _: None,
        done_before: int = 0,
    ) -> list[str]:
        """Work on every task, collect the results in the tasks' order, and return what went wrong."""
        if not tasks:
            return []

        async def guarded(task: Task) -> list[T]:
            try:
                with activity.part(1.0, of=tally.progress):
                    result = await work(task)
            except TASK_FAULTS as fault:
                tally.failed(task, fault)
                return []
            tally.done(task)
            return [result]

        def collect_result(results: list[T]) -> None:
            for result in results:
                collect(result)

        with closing(Tally(self, stage, len(tasks), done_before)) as tally:
            # A program that lost its place to another would have to start again, and replay, at every turn.
            await for_each(tasks, guarded, collect_result, min(self.concurrency, self.programs or self.concurrency))
        return tally.failures


class Tally:
    """Counts the ends of a stage's tasks, wherever the work runs.

    Failures beyond the share `max_failed` of these tasks and those `done_before` raise `TooManyFailures`.
    """

    def __init__(self, runner: TaskRunner, stage: str, tasks: int, done_before: int = 0) -> None:
        self._stage = stage
        self._folder = runner.folder
        self._allowed = max(_FEW_FAILURES, runner.max_failed * (tasks + done_before))
        self._failures: dict[Task, str] = {}
        self.progress = TaskProgress(f"{stage} {runner.folder.number}" if runner.folder else stage, tasks)

    @property
    def failures(self) -> list[str]:
        return list(self._failures.values())

    def done(self, task: Task) -> None:
        if self._failures.pop(task, None) is None:  # a worker that took over may succeed where a lost one failed
            self.progress.finished()

    def failed(self, task: Task, fault: Exception) -> None:
        if len(self._failures) > self._allowed:  # the stage is stopping, and this one was just as far
            return
        self.done(task)
        self._failures[task] = sanitize(f"{task.env} task {task.id!r}: {fault}")
        count = len(self._failures)
        if count <= _FAILURES_SHOWN:
            log.warning("%s", self._failures[task])
        run = None
        if self._folder:
            run = self._folder.run
            run.record_error(self._folder.number, self._stage, *task, fault)
        if count > self._allowed:
            first = self.failures[0]
            raise TooManyFailures(
                f"Stopped the {self._stage} stage: {count} tasks failed, such as {first}{_listed_in(run)} "
                f"{_RETRY_OR_ALLOW}",
                {"failed_tasks": count, "failures": [first]},
            )

    def close(self) -> None:
        self.progress.close()


def _listed_in(run: Run | None) -> str:
    return f" All are listed in {run.errors}." if run else ""


def require_no_failures(figures: dict[str, Any], run: Run | None, remedy: str = "Run it again to retry them.") -> None:
    """`figures` are a result as `--json` prints it, and the error carries them."""
    count = figures["failed_tasks"]
    if count:
        tasks = amount(count, "task")
        raise AgentRError(f"{tasks} failed, such as {figures['failures'][0]}{_listed_in(run)} {remedy}", figures)


def limit_failures(figures: dict[str, Any], tasks: int, max_failed: float, run: Run) -> None:
    """A run goes on without its failed tasks, unless they are all of them or more than the share `max_failed`."""
    failed = figures["failed_tasks"]
    if failed == tasks:  # no `max_failed` would help
        require_no_failures(figures, run, "Mend the cause, and run it again.")
    if failed > max_failed * tasks:
        require_no_failures(figures, run, _RETRY_OR_ALLOW)
