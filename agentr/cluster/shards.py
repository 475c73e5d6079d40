"""`--shard I/N`: the jobs of an array each search a share of the tasks, into one run folder.

Shard `I/N` takes every Nth task, and `N/N` is the same as `0/N`. `missing_tasks` counts the trees that the whole run
lacks.

The first shard to arrive trains the warm start, if there is one, while the others wait. A shard is refused while the
same shard, one of another N or any other command is writing, or if its settings differ from its fellows'. These locks
need a file system on which `flock` works between machines, such as NFSv4, or Lustre mounted with `flock`.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

from filelock import Timeout

from agentr.config import Settings
from agentr.errors import UsageError
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Policy
from agentr.stages.search import Executor, SearchProgress
from agentr.stages.tree_job import figures_of
from agentr.store.results import SearchResult
from agentr.store.run import Iteration, Run
from agentr.store.trees import whole_tree
from agentr.types import Task

log = logging.getLogger(__name__)
T = TypeVar("T")
_POLL_SECONDS, _QUIET_POLLS = 0.1, 50


class Shard(NamedTuple):
    number: int  # from 0
    of: int

    def share(self, items: Sequence[T]) -> list[T]:
        return list(items[self.number :: self.of])


def shard_of(settings: Settings) -> Shard | None:
    """N/N is the same shard as 0/N, so an array may count from 0 or from 1."""
    if (text := settings.cluster.shard) is None:
        return None
    found = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not found or int(found[1]) > int(found[2]) or int(found[2]) < 1:
        raise UsageError(f"--shard {text}: write it as I/N, such as 3/8, with I from 0 to N-1 or from 1 to N.")
    return Shard(int(found[1]) % int(found[2]), int(found[2]))


async def search_shard(
    policy: Policy,
    pools: Environments,
    tasks: Sequence[Task],
    settings: Settings,
    iteration: Iteration,
    executor: Executor,
    shard: Shard,
) -> SearchResult:
    """The search stage for one shard. Its result covers the shard's tasks, and the run's metrics cover all."""
    own = shard.share(tasks)
    progress = SearchProgress(iteration, own, len(tasks))
    if progress.missing:
        if not iteration.run.metrics_of(iteration.number, "search"):
            progress.record(progress.totals)  # so that a splice after a kill knows of the gaps
        await progress.build_missing(policy, pools, settings, executor)
    totals = progress.totals.copy()
    async with in_turn(iteration.run):
        for task in set(tasks) - set(own):
            if tree := whole_tree(iteration.tree_path(*task)):
                totals.update(figures_of(tree))
        progress.record(totals)
    return progress.finish(totals["trees"])


@asynccontextmanager
async def in_turn(run: Run) -> AsyncIterator[None]:
    """For what all shards share: the record, the warm start, the figures. The wait has no limit, and hears Ctrl-C."""
    run.create()
    lock, polls = run.lock("turn"), 0
    while True:
        try:
            lock.acquire(timeout=0)
            break
        except Timeout:
            if (polls := polls + 1) == _QUIET_POLLS:
                log.info("Waiting for another shard, which may be training the warm start.")
            await asyncio.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()
