"""`--shard I/N`: the jobs of an array each search a share of the tasks, into one run folder.

Shard `I/N` takes every Nth task, and `N/N` is the same as `0/N`. `missing_tasks` counts the trees that the whole run
lacks.

The first shard to arrive trains the warm start, if there is one, while the others wait. A shard is refused while the
same shard, one of another N or any other command is writing, or if its settings differ from its fellows'. These locks
need a file system on which `flock` works between machines, such as NFSv4, or Lustre mounted with `flock`.
"""

import asyncio
import itertools
import logging
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, TypeVar

from filelock import Timeout

from agentr.config import Cluster
from agentr.errors import UsageError
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model
from agentr.stages.search import Executor, TreeBuilder
from agentr.stages.tree_job import figures_of
from agentr.store.results import SearchResult
from agentr.store.run import Run
from agentr.store.trees import whole_tree

log = logging.getLogger(__name__)
T = TypeVar("T")
_POLL_SECONDS, _QUIET_POLLS = 0.1, 50


class Shard(NamedTuple):
    number: int  # from 0
    of: int

    def share(self, items: Sequence[T]) -> list[T]:
        return list(items[self.number :: self.of])


def shard_of(cluster: Cluster) -> Shard | None:
    """Parse `--shard`. N/N is the same shard as 0/N, so an array may count from 0 or from 1."""
    text = cluster.shard
    if text is None:
        return None
    found = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not found or int(found[1]) > int(found[2]) or int(found[2]) < 1:
        raise UsageError(f"--shard {text}: write it as I/N, such as 3/8, with I from 0 to N-1 or from 1 to N.")
    return Shard(int(found[1]) % int(found[2]), int(found[2]))


async def search_shard(builder: TreeBuilder, actor: Model, envs: Environments, executor: Executor) -> SearchResult:
    """Build one shard's trees. The result covers the shard's tasks, and the run's metrics cover all."""
    folder = builder.folder
    if builder.missing:
        if not folder.run.metrics_of(folder.number, "search"):
            builder.record(builder.totals)  # so that a splice after a kill knows of the gaps
        await builder.build_missing(actor, envs, executor)
    totals = builder.totals.copy()
    async with in_turn(folder.run):
        others = (whole_tree(folder.tree_path(*task)) for task in set(builder.tasks) - set(builder.own))
        for tree in filter(None, others):
            totals.update(figures_of(tree))
        builder.record(totals)
    return builder.finish(totals["trees"])


@asynccontextmanager
async def in_turn(run: Run) -> AsyncIterator[None]:
    """Lock what all shards share: the record, the warm start, the figures. The wait has no limit, and hears Ctrl-C."""
    run.create()
    lock = run.lock("turn")
    for polls in itertools.count(1):
        with suppress(Timeout):
            lock.acquire(timeout=0)
            break
        if polls == _QUIET_POLLS:
            log.info("Waiting for another shard, which may be training the warm start.")
        await asyncio.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()
