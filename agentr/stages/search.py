"""The search stage: build the trees that an iteration still lacks."""

import logging
import shutil
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from agentr.config.specs import SearchSpec
from agentr.errors import TooManyFailures
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model, Policy
from agentr.runtime.tasks import limit_failures
from agentr.search.grow import episodes_at_once
from agentr.stages.tree_job import TreeJob, figures_of
from agentr.stages.values import Trees
from agentr.store.repair import stored_tree
from agentr.store.results import SearchResult
from agentr.store.run import Iteration
from agentr.types import Task

log = logging.getLogger(__name__)
_ALWAYS_REPORTED = ("trees", "nodes", "solved_tasks", "model_calls", "env_steps", "env_retries")
_TRUNCATED_SHARE = 0.05  # of replies, beyond which it is worth a warning
# Runs a job on some tasks, adds the new trees' figures to the totals, and returns what went wrong.
Executor = Callable[[Model, Environments, TreeJob, list[Task], Counter[str]], Awaitable[list[str]]]


async def in_this_process(
    actor: Model, envs: Environments, job: TreeJob, tasks: list[Task], totals: Counter[str]
) -> list[str]:
    policy = await actor.load()
    policy.expect(len(tasks))
    before = envs.repeated_work()
    build = partial(job.build, policy, envs)
    runner = envs.runner.at(job.folder).with_episodes(episodes_at_once(job.spec.search))
    failures = await runner.run("search", tasks, build, totals.update, totals["trees"])
    totals.update(envs.repeated_work() - before)
    return failures


async def search(
    actor: Model, envs: Environments, tasks: Sequence[Task], spec: SearchSpec, folder: Iteration, executor: Executor
) -> Trees:
    """Grow a tree for each task, and stop the run if too many fail. Trees that were trained on stay as they are."""
    if not folder.adapter.exists():
        result = await TreeBuilder(tasks, spec, folder).build_all(actor, envs, executor)
        limit_failures(result.as_json(), len(tasks), envs.runner.max_failed, folder.run)
    return Trees(folder)


class TreeBuilder:
    """Builds the missing trees of `tasks`, or of the share `own` of them, and keeps the figures of all."""

    def __init__(
        self, tasks: Sequence[Task], spec: SearchSpec, folder: Iteration, own: Sequence[Task] | None = None
    ) -> None:
        self.totals: Counter[str] = Counter(dict.fromkeys(_ALWAYS_REPORTED, 0))
        self.missing: list[Task] = []
        self.tasks = tasks
        self.own = tasks if own is None else own
        self.folder = folder
        self._spec = spec
        self._failures: list[str] = []
        self._started = time.monotonic()
        for task in self.own:
            tree = stored_tree(folder, task)
            if tree:
                self.totals.update(figures_of(tree))
            else:
                self.missing.append(task)

    async def build_all(self, actor: Model, envs: Environments, executor: Executor = in_this_process) -> SearchResult:
        """Build and record the trees of a search that has no shards."""
        if self.missing:
            self.record(self.totals)  # so that a splice after a kill knows of the gaps
            await self.build_missing(actor, envs, executor)
        recorded = self.folder.run.metrics_of(self.folder.number, "search")
        if self.missing or recorded is None or recorded.trees != self.totals["trees"]:
            self.record(self.totals)
        return self.finish(self.totals["trees"])

    async def build_missing(self, actor: Model, envs: Environments, executor: Executor) -> None:
        job = TreeJob.prepare(actor, envs, self._spec, self.folder)
        try:
            self._failures = await executor(actor, envs, job, self.missing, self.totals)
        except TooManyFailures as error:
            error.result = {**self.totals, **(error.result or {})}
            raise
        _warn_of_losses(self.totals, actor.policy)

    def record(self, totals: Counter[str]) -> None:
        """Write the line in metrics.jsonl. `totals` are the whole iteration's."""
        outcome = {
            "failed_tasks": len(self._failures),
            "missing_tasks": len(self.tasks) - totals["trees"],
            "seconds": round(time.monotonic() - self._started, 1),
        }
        self.folder.run.record_metrics(self.folder.number, "search", {**totals, **outcome})

    def finish(self, all_trees: int) -> SearchResult:
        """Return the result, and delete the checkpoints once the iteration has all its trees."""
        lacking = len(self.tasks) - all_trees
        if not lacking:
            shutil.rmtree(self.folder.tree_checkpoints, ignore_errors=True)
        return SearchResult(
            **{name: self.totals[name] for name in _ALWAYS_REPORTED},
            counts={name: count for name, count in self.totals.items() if name not in _ALWAYS_REPORTED},
            failed_tasks=len(self._failures),
            missing_tasks=lacking,
            failures=self._failures[:1],
        )


def _warn_of_losses(totals: Counter[str], policy: Policy) -> None:
    warnings = {
        "context_overflows": f"rollouts overflowed the context and have no outcome. {policy.context_remedy}",
        "rollouts_diverged": "rollouts have no outcome, since a replay did not return to their state.",
        "tool_results_cut": f"tool results were too long, and were cut. {policy.context_remedy}",
        "tool_server_errors": "calls failed with an error of the MCP server itself, and count as failed steps.",
        "env_retries": "environment calls failed and were made again on a new instance, by replay.",
    }
    if totals["replies_truncated"] > _TRUNCATED_SHARE * totals["model_calls"]:
        warnings["replies_truncated"] = "replies were cut off, and will not be trained. Raise sampling.max_tokens."
    for name, warning in warnings.items():
        if totals[name]:
            log.warning("%d %s", totals[name], warning)
