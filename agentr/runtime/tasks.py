"""Work on many tasks at once. A fault fails its own task and is recorded, and too many faults stop the stage."""

import logging
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from agentr import activity
from agentr.concurrency import for_each
from agentr.config import Settings
from agentr.errors import AgentRError, EnvironmentFault, RequestFault, TooManyFailures
from agentr.files import sanitize
from agentr.runtime.progress import TaskProgress
from agentr.store.run import Run
from agentr.types import Task

log = logging.getLogger(__name__)
T = TypeVar("T")
TASK_FAULTS = (EnvironmentFault, RequestFault)  # these fail one task, not the command
_FAILURES_SHOWN = 3
_FEW_FAILURES = 10  # whatever their share, so few do not stop a stage before its end
_RETRY_OR_ALLOW = "Run it again to retry them, or raise max_failed to go on without them."


class TaskRunner:
    """One stage's pass over its tasks. With a `run`, faults go to its errors.jsonl under `iteration`."""

    def __init__(self, stage: str, settings: Settings, run: Run | None = None, iteration: int = 0) -> None:
        self._stage = stage
        self._concurrency = settings.concurrency
        self._max_failed = settings.max_failed
        self._run = run
        self._iteration = iteration
        self._failures: dict[Task, str] = {}

    @property
    def failures(self) -> list[str]:
        return list(self._failures.values())

    async def run(
        self,
        tasks: Sequence[Task],
        work: Callable[[Task], Coroutine[Any, Any, T]],
        collect: Callable[[T], None] = lambda _: None,
        done_before: int = 0,
    ) -> list[str]:
        """Work on every task, collect the results in the tasks' order, and return what went wrong."""

        async def guarded(task: Task) -> list[T]:
            try:
                with activity.part(1.0, of=self._progress):
                    result = await work(task)
            except TASK_FAULTS as fault:
                self.failed(task, fault)
                return []
            self.done(task)
            return [result]

        def collect_result(results: list[T]) -> None:
            for result in results:
                collect(result)

        if tasks:
            with self.counting(len(tasks), done_before):
                await for_each(tasks, guarded, collect_result, self._concurrency)
        return self.failures

    @contextmanager
    def counting(self, tasks: int, done_before: int = 0) -> Iterator[None]:
        """Within this block, `done` and `failed` take the tasks' ends, wherever the work runs.

        Failures beyond the share `max_failed` of these tasks and those `done_before` raise `TooManyFailures`.
        """
        self._allowed = max(_FEW_FAILURES, self._max_failed * (tasks + done_before))
        label = f"{self._stage} {self._iteration}" if self._run else self._stage
        with closing(TaskProgress(label, tasks)) as self._progress:
            yield

    def done(self, task: Task) -> None:
        if self._failures.pop(task, None) is None:  # a worker that took over may succeed where a lost one failed
            self._progress.finished()

    def failed(self, task: Task, fault: Exception) -> None:
        if len(self._failures) > self._allowed:  # the stage is stopping, and this one was just as far
            return
        self.done(task)
        self._failures[task] = sanitize(f"{task.env} task {task.id!r}: {fault}")
        count = len(self._failures)
        if count <= _FAILURES_SHOWN:
            log.warning("%s", self._failures[task])
        if self._run:
            self._run.record_error(self._iteration, self._stage, *task, fault)
        if count > self._allowed:
            first = self.failures[0]
            raise TooManyFailures(
                f"Stopped the {self._stage} stage: {count} tasks failed, such as {first}{_listed_in(self._run)} "
                f"{_RETRY_OR_ALLOW}",
                {"failed_tasks": count, "failures": [first]},
            )


def _listed_in(run: Run | None) -> str:
    return f" All are listed in {run.errors}." if run else ""


def require_no_failures(figures: dict[str, Any], run: Run | None, remedy: str = "Run it again to retry them.") -> None:
    """`figures` are a result as `--json` prints it, and the error carries them."""
    count = figures["failed_tasks"]
    if count:
        tasks = "1 task" if count == 1 else f"{count} tasks"
        raise AgentRError(f"{tasks} failed, such as {figures['failures'][0]}{_listed_in(run)} {remedy}", figures)


def limit_failures(figures: dict[str, Any], tasks: int, max_failed: float, run: Run) -> None:
    """A run goes on without its failed tasks, unless they are all of them or more than the share `max_failed`."""
    failed = figures["failed_tasks"]
    if failed == tasks:  # no `max_failed` would help
        require_no_failures(figures, run, "Mend the cause, and run it again.")
    if failed > max_failed * tasks:
        require_no_failures(figures, run, _RETRY_OR_ALLOW)
