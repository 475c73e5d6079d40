"""Build the trees that an iteration still lacks."""

import logging
import shutil
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from agentr.config import Settings
from agentr.errors import TooManyFailures
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Policy
from agentr.stages.tree_job import TreeJob, figures_of
from agentr.store.repair import stored_tree
from agentr.store.results import SearchResult
from agentr.store.run import Iteration
from agentr.types import Task

log = logging.getLogger(__name__)
_ALWAYS_REPORTED = ("trees", "nodes", "solved_tasks", "model_calls", "env_steps", "env_retries")
# Runs a job on some tasks, adds the new trees' figures to the totals, and returns what went wrong.
Executor = Callable[[Policy, Environments, TreeJob, list[Task], Counter[str]], Awaitable[list[str]]]


async def in_this_process(
    policy: Policy, pools: Environments, job: TreeJob, tasks: list[Task], totals: Counter[str]
) -> list[str]:
    await policy.use(job.adapter)
    policy.expect(len(tasks))
    before = pools.repeated_work()
    failures = await pools.runner.at(job.iteration).run(
        "search", tasks, partial(job.build, policy, pools), totals.update, totals["trees"]
    )
    totals.update(pools.repeated_work() - before)
    return failures


async def search(
    policy: Policy,
    pools: Environments,
    tasks: Sequence[Task],
    settings: Settings,
    iteration: Iteration,
    executor: Executor = in_this_process,
) -> SearchResult:
    progress = SearchProgress(iteration, tasks, len(tasks))
    if progress.missing:
        progress.record(progress.totals)  # so that a splice after a kill knows of the gaps
        await progress.build_missing(policy, pools, settings, executor)
    recorded = iteration.run.metrics_of(iteration.number, "search")
    if progress.missing or recorded is None or recorded.trees != progress.totals["trees"]:
        progress.record(progress.totals)
    return progress.finish(progress.totals["trees"])


class SearchProgress:
    """The trees of `tasks`, which are all of the iteration's `all_tasks` or one shard's part of them."""

    def __init__(self, iteration: Iteration, tasks: Sequence[Task], all_tasks: int) -> None:
        self.totals: Counter[str] = Counter(dict.fromkeys(_ALWAYS_REPORTED, 0))
        self.missing: list[Task] = []
        self._iteration = iteration
        self._all_tasks = all_tasks
        self._failures: list[str] = []
        self._started = time.monotonic()
        for task in tasks:
            if tree := stored_tree(iteration, task):
                self.totals.update(figures_of(tree))
            else:
                self.missing.append(task)

    async def build_missing(self, policy: Policy, pools: Environments, settings: Settings, executor: Executor) -> None:
        job = TreeJob.prepare(settings, self._iteration)
        try:
            self._failures = await executor(policy, pools, job, self.missing, self.totals)
        except TooManyFailures as error:
            error.result = {**self.totals, **(error.result or {})}
            raise
        _warn_of_losses(self.totals, policy)

    def record(self, totals: Counter[str]) -> None:
        """Write the line in metrics.jsonl. `totals` are the whole iteration's."""
        outcome = {
            "failed_tasks": len(self._failures),
            "missing_tasks": self._all_tasks - totals["trees"],
            "seconds": round(time.monotonic() - self._started, 1),
        }
        self._iteration.run.record_metrics(self._iteration.number, "search", {**totals, **outcome})

    def finish(self, all_trees: int) -> SearchResult:
        lacking = self._all_tasks - all_trees
        if not lacking:
            shutil.rmtree(self._iteration.tree_checkpoints, ignore_errors=True)
        outcome = {"failed_tasks": len(self._failures), "missing_tasks": lacking, "failures": self._failures[:1]}
        return SearchResult.of({**self.totals, **outcome})


def _warn_of_losses(totals: Counter[str], policy: Policy) -> None:
    if overflows := totals["context_overflows"]:
        log.warning("%d rollouts overflowed the context and have no outcome. %s", overflows, policy.context_remedy)
    if (truncated := totals["replies_truncated"]) > 0.05 * totals["model_calls"]:
        log.warning("%d replies were cut off, and will not be trained. Raise sampling.max_tokens.", truncated)
    if diverged := totals["rollouts_diverged"]:
        log.warning("%d rollouts have no outcome, since a replay did not return to their state.", diverged)
    if retries := totals["env_retries"]:
        log.warning("%d environment calls failed and were made again on a new instance, by replay.", retries)
