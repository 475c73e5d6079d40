"""Score an actor on held-out tasks, from the start and after two planted mistakes."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from agentr.concurrency import gather
from agentr.envs.episode import Episode
from agentr.errors import EnvironmentFault
from agentr.loops.session import Session, Task
from agentr.rollout import Actor, play_out
from agentr.seeds import derive_seed, shuffled
from agentr.types import Ending

log = logging.getLogger(__name__)
DEFAULT_MAX_TURNS = 100
PLANTED_STEPS = 2
_STRAY_ACTIONS = ["do something else", "try the other way"]  # for an environment that names no wrong actions
_Z = 1.959964


def wilson_interval(mean: float, count: int) -> list[float]:
    """95%. It is conservative for partial outcomes, whose variance is below that of wins and losses."""
    shrink = 1 + _Z**2 / count
    centre = (mean + _Z**2 / (2 * count)) / shrink
    half = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / shrink
    return [min(mean, max(0.0, centre - half)), max(mean, min(1.0, centre + half))]


async def plant_mistakes(episode: Episode) -> bool:
    """Play wrong steps chosen by the task alone. False if there are none, or they end the episode."""
    own = episode.pool.offers("wrong_actions")
    offered = await episode.ask("wrong_actions") if own else _STRAY_ACTIONS
    drawn = (shuffled(range(len(offered)), "planted", episode.task) * PLANTED_STEPS)[:PLANTED_STEPS]
    try:
        for index in sorted(drawn):  # in the order offered: one mistake may set up the next
            if (await episode.act(offered[index])).done:
                return False
    except EnvironmentFault:
        if own:
            raise
        return False  # our own stray action must not cost the task its score
    return bool(offered)


async def _play(session: Session, actor: Actor, task: Task, *, planted: bool) -> dict[str, Any] | None:
    settings, pool = session.settings, session.pools[task.env]
    episode = await Episode.start(pool, task.id, derive_seed("evaluation", *task))
    try:
        if planted and not await plant_mistakes(episode):
            return None
        max_turns = settings.eval.max_turns or pool.max_turns or DEFAULT_MAX_TURNS
        ending = await play_out(actor, episode, max_turns, derive_seed(settings.seed, "evaluation", planted, *task))
    finally:
        episode.close()
    return {"outcome": episode.outcome, "ending": ending, "actions": [turn.action for turn in episode.turns]}


def _summary(episodes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    summary: dict[str, Any] = {"tasks": len(episodes)}
    for kind, mean_key, interval_key in (("plain", "score", "interval"), ("planted", "recovery", "recovery_interval")):
        outcomes = [episode[kind]["outcome"] for episode in episodes if episode[kind]]
        summary[mean_key] = fmean(outcomes) if outcomes else None
        summary[interval_key] = wilson_interval(fmean(outcomes), len(outcomes)) if outcomes else None
    return summary | {"recovery_tasks": sum(bool(episode["planted"]) for episode in episodes)}


async def evaluate_actor(session: Session, adapter: Path | None, iteration: int = 0) -> dict[str, Any]:
    """A task that hit a fault is left out of the means and counted, never scored as 0."""
    settings, started = session.settings, time.monotonic()
    tasks = await session.eval_tasks()
    sampling = settings.sampling.model_copy(update={"temperature": settings.eval.temperature})
    counts: Counter[str] = Counter()
    episodes: list[dict[str, Any]] = []

    async def play_both(task: Task) -> dict[str, Any]:
        actor = session.actor(task, sampling)
        kinds = (False, True) if settings.eval.recovery else (False,)
        plain, *planted = await gather(_play(session, actor, task, planted=kind) for kind in kinds)
        counts.update(actor.counts)
        return {"env": task.env, "task": task.id, "plain": plain, "planted": planted[0] if planted else None}

    await session.use(adapter)
    failures = await session.for_tasks("eval", iteration, tasks, play_both, episodes.append)
    report = _summary(episodes)
    endings = Counter(episode["plain"]["ending"].value for episode in episodes)
    if overflows := counts["context_overflows"]:
        log.warning("%d episodes ended as %r, and keep the outcome they had.", overflows, Ending.CONTEXT.value)
    if settings.eval.recovery and (skipped := report["tasks"] - report["recovery_tasks"]):
        log.warning(
            "Recovery leaves out %d tasks where no two mistakes could be planted; see wrong_actions().", skipped
        )
    if (mute := counts["replies_without_action"]) > counts["model_calls"] / 5:
        log.warning("%d of %d replies held no action.", mute, counts["model_calls"])
    return report | {
        "split": settings.eval.split,
        "envs": {name: _summary([episode for episode in episodes if episode["env"] == name]) for name in session.pools},
        "endings": dict(endings),
        **counts,
        "failed_tasks": len(failures),
        "failures": failures[:1],
        "seconds": round(time.monotonic() - started, 1),
        "episodes": episodes,
    }
