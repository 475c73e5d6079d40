"""Iteration 0: teach the reply format from a few demonstrations, so that the search has something to find."""

from collections import Counter
from dataclasses import replace
from functools import partial

from agentr.chat.messages import Conversation
from agentr.config import Settings, WarmStart
from agentr.critique.splice import losses, training_row
from agentr.envs.pool import EnvPool
from agentr.envs.splits import split_tasks
from agentr.errors import UsageError
from agentr.runtime.environments import Pools, start_training_episode
from agentr.runtime.policy import Policy
from agentr.runtime.tasks import TaskRunner
from agentr.seeds import shuffled
from agentr.stages.train import train_adapter
from agentr.store.results import TrainResult
from agentr.store.run import Iteration
from agentr.training.data import Item, read_items
from agentr.types import Task


def wants_warm_start(pools: Pools, warm: WarmStart) -> bool:
    if warm.demonstrations and not any(pool.offers("demonstration") for pool in pools.values()):
        raise UsageError(
            f"warm_start.demonstrations needs a demonstration() method, which {', '.join(pools)} lacks. "
            "Add one, or give a file: --set warm_start.data=FILE"
        )
    return bool(warm.demonstrations or warm.data)


async def warm_start(policy: Policy, pools: Pools, settings: Settings, iteration: Iteration) -> TrainResult:
    warm = settings.warm_start
    train = settings.train.model_copy(update={"objective": "sft", "batch_rows": warm.batch_rows, "general_data": None})
    rows: list[Item] = []
    dropped: Counter[str] = Counter()
    if not iteration.adapter.exists():
        tasks = []
        for name, pool in pools.items():
            if pool.offers("demonstration"):
                ids = await split_tasks(pool, "train", validating=settings.eval.split == "validation")
                tasks += [Task(name, id) for id in (await _in_order(pool, ids, settings.seed))[: warm.demonstrations]]
            else:
                dropped[f"{name} has no demonstrations"] += warm.demonstrations
        runner = TaskRunner("demonstrate", settings, iteration.run)
        failures = await runner.run(tasks, partial(_rows, pools, settings.seed, dropped), rows.extend)
        dropped["demonstrations that hit a fault"] += len(failures)
        rows += read_items(warm.data, train, dropped) if warm.data else []
    settings = settings.model_copy(update={"train": train})
    return await train_adapter(policy, iteration, rows, settings, warm.epochs, dropped)


async def _in_order(pool: EnvPool, ids: list[str], seed: int) -> list[str]:
    if not pool.offers("demonstration_tasks"):
        return shuffled(ids, seed, "demonstrations")
    async with pool.borrow() as instance:
        wanted = await instance.call("demonstration_tasks")
    if not isinstance(wanted, list | tuple) or not all(isinstance(id, str) for id in wanted):
        raise UsageError(f"{pool.name}.demonstration_tasks() must return a list of task ids.")
    allowed = set(ids)  # never a held-out task
    return [id for id in wanted if id in allowed]


async def _rows(pools: Pools, seed: int, dropped: Counter[str], task: Task) -> list[Conversation]:
    """A demonstration as it really plays out, or nothing if it fails."""
    episode = await start_training_episode(pools, task, seed, 0)
    try:
        for action in await episode.ask("demonstration"):
            if (await episode.act(action)).done:
                break
    finally:
        episode.close()
    if not episode.turns or (episode.outcome == 0 and not episode.pool.format_demonstrations):
        dropped["demonstrations that earned nothing"] += 1
        return []
    row = training_row(episode.opening, episode.turns, losses(episode.turns))
    return [replace(row, group=f"{task.env}/{task.id}")]
