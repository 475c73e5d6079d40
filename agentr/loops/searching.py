"""Grow the trees that an iteration still lacks."""

import logging
import time
from collections import Counter
from typing import Any

from agentr.envs.episode import Episode
from agentr.loops.session import Session, Task
from agentr.search.mcts import grow_tree
from agentr.search.tree import Tree
from agentr.seeds import derive_seed
from agentr.store.run import Iteration
from agentr.store.trees import load_tree, save_tree

log = logging.getLogger(__name__)
_ALWAYS_REPORTED = ("trees", "nodes", "solved_tasks", "model_calls", "env_steps")


def _figures(tree: Tree) -> dict[str, int]:
    return {**tree.counts, "trees": 1, "nodes": len(tree.nodes), "solved_tasks": int(tree.best_outcome == 1)}


async def search_iteration(session: Session, iteration: Iteration) -> dict[str, Any]:
    """The figures cover all of the iteration's trees, those of an earlier attempt included."""
    settings, number, started = session.settings, iteration.number, time.monotonic()
    totals: Counter[str] = Counter(dict.fromkeys(_ALWAYS_REPORTED, 0))
    missing = []
    for task in await session.train_tasks(number):
        if (path := iteration.tree_path(*task)).exists():
            totals.update(_figures(load_tree(path)))
        else:
            missing.append(task)

    async def grow(task: Task) -> dict[str, int]:
        start = await Episode.start(session.pools[task.env], task.id, session.env_seed(number, task))
        seed = derive_seed(settings.seed, "search", number, *task)
        tree = await grow_tree(session.actor(task), start, settings.search, seed)
        save_tree(tree, iteration.tree_path(*task))
        return _figures(tree)

    if missing:
        await session.use(session.actor_before(number))
    before = _pool_counts(session)
    failures = await session.for_tasks("search", number, missing, grow, totals.update)
    extra = _pool_counts(session) - before
    totals.update(env_steps=extra["repeated_steps"], env_retries=extra["env_retries"])
    report = {**totals, "failed_tasks": len(failures)}
    if missing and session.run:
        session.run.record_metrics(number, "search", report | {"seconds": round(time.monotonic() - started, 1)})
        _warn_of_losses(totals)
    return report | {"failures": failures[:1]}


def _pool_counts(session: Session) -> Counter[str]:
    return sum((pool.counts for pool in session.pools.values()), Counter())


def _warn_of_losses(totals: Counter[str]) -> None:
    if overflows := totals["context_overflows"]:
        log.warning("%d rollouts overflowed the context and have no outcome. See sampling.context.", overflows)
    if (truncated := totals["replies_truncated"]) > 0.05 * totals["model_calls"]:
        log.warning("%d replies reached sampling.max_tokens before they held an action.", truncated)
    if retries := totals["env_retries"]:
        log.warning("%d environment calls failed and were made again on a new instance, by replay.", retries)
