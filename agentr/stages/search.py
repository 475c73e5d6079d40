"""Grow the trees that an iteration still lacks."""

import logging
import shutil
import time
from collections import Counter
from functools import partial
from typing import Any

from agentr.cluster.ray_search import grow_on_ray
from agentr.cluster.shards import in_turn, shard_of
from agentr.errors import TooManyFailures
from agentr.runtime.session import Session
from agentr.stages.tree_job import Grower, figures_of
from agentr.store.repair import stored_tree, whole_tree
from agentr.store.run import Iteration, Run
from agentr.types import Task

log = logging.getLogger(__name__)
_ALWAYS_REPORTED = ("trees", "nodes", "solved_tasks", "model_calls", "env_steps", "env_retries")


async def search_iteration(session: Session, iteration: Iteration) -> dict[str, Any]:
    """The figures cover all of the iteration's trees, or the shard's, those of an earlier attempt included."""
    run, number, started = session.run, iteration.number, time.monotonic()
    every, shard = await session.train_tasks(number), shard_of(session.settings)
    tasks = shard.share(every) if shard else every
    totals: Counter[str] = Counter(dict.fromkeys(_ALWAYS_REPORTED, 0))
    missing = []
    for task in tasks:
        if tree := stored_tree(iteration, task):
            totals.update(figures_of(tree))
        else:
            missing.append(task)
    failures: list[str] = []
    if missing:
        if run and not (shard and run.metrics_of(number, "search")):
            _record(run, number, totals, len(every))  # so that a splice after a kill knows of the gaps
        try:
            failures = await _grow(session, iteration, missing, totals)
        except TooManyFailures as error:
            error.result = {**totals, **(error.result or {})}
            raise
        _warn_of_losses(totals)
    whole = totals.copy()
    outcome = {"failed_tasks": len(failures), "seconds": round(time.monotonic() - started, 1)}
    if run and shard:
        async with in_turn(run):
            for task in set(every) - set(tasks):
                if tree := whole_tree(iteration.tree_path(*task)):
                    whole.update(figures_of(tree))
            _record(run, number, whole, len(every), **outcome)
    elif run and (missing or run.metrics_of(number, "search").get("trees") != totals["trees"]):
        _record(run, number, whole, len(every), **outcome)
    if whole["trees"] == len(every):
        shutil.rmtree(iteration.growing, ignore_errors=True)
    lacking = len(every) - whole["trees"]
    return {**totals, "failed_tasks": len(failures), "missing_tasks": lacking, "failures": failures[:1]}


async def _grow(session: Session, iteration: Iteration, missing: list[Task], totals: Counter[str]) -> list[str]:
    grower = Grower.prepare(session, iteration)
    if session.settings.cluster.ray:
        return await grow_on_ray(session, grower, missing, totals)
    await session.use(grower.adapter)
    before, work = session.repeats(), partial(grower.grow, session)
    failures = await session.for_tasks("search", iteration.number, missing, work, totals.update, totals["trees"])
    totals.update(session.repeats() - before)
    return failures


def _record(run: Run, number: int, totals: Counter[str], tasks: int, **outcome: float) -> None:
    line = {**totals, "failed_tasks": 0, "missing_tasks": tasks - totals["trees"], "seconds": 0.0}
    run.record_metrics(number, "search", line | outcome)


def _warn_of_losses(totals: Counter[str]) -> None:
    if overflows := totals["context_overflows"]:
        log.warning("%d rollouts overflowed the context and have no outcome. See sampling.context.", overflows)
    if (truncated := totals["replies_truncated"]) > 0.05 * totals["model_calls"]:
        log.warning("%d replies reached sampling.max_tokens before they held an action.", truncated)
    if retries := totals["env_retries"]:
        log.warning("%d environment calls failed and were made again on a new instance, by replay.", retries)
