"""Iteration 0: train on demonstrations, so that the search has something to find.

Its rows are stored in `iter-00/samples.jsonl`, and exported only with `--iteration 0`.
"""

import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from agentr.chat.messages import Conversation
from agentr.chat.turns import Turn
from agentr.config import Settings, WarmStart
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.splits import split_tasks
from agentr.errors import NothingToTrain, UsageError
from agentr.files import json_line, staged
from agentr.revise.guidance import Teacher
from agentr.revise.judges import EndJudge
from agentr.revise.replay import play_again
from agentr.revise.samples import Sample
from agentr.revise.splice import losses, training_rows
from agentr.runtime.environments import Environments, turn_limit
from agentr.runtime.policy import Policy, open_beside
from agentr.runtime.roles import checked_teacher
from agentr.seeds import derive_seed, shuffled
from agentr.stages.train import train_adapter
from agentr.store.results import TrainResult
from agentr.store.run import Iteration
from agentr.store.samples import read_samples
from agentr.training.data import Item, read_items
from agentr.types import Task

log = logging.getLogger(__name__)
Play = Callable[[Task, Episode], Coroutine[Any, Any, list[Turn] | None]]


def wants_warm_start(pools: Environments, warm: WarmStart) -> bool:
    if warm.source == "teacher":
        if not warm.demonstrations:
            raise UsageError("warm_start.source=teacher needs a number of tasks: --set warm_start.demonstrations=100")
    elif warm.demonstrations and not any(pool.offers("demonstration") for pool in pools.values()):
        raise UsageError(
            f"warm_start.demonstrations needs a demonstration() method, which {', '.join(pools)} lacks. "
            "Add one, let a stronger model play (warm_start.source=teacher), or give a file: --set warm_start.data=FILE"
        )
    return bool(warm.demonstrations or warm.data)


async def warm_start(policy: Policy, pools: Environments, settings: Settings, iteration: Iteration) -> TrainResult:
    warm = settings.warm_start
    own = {"batch_rows": warm.batch_rows, "learning_rate": warm.learning_rate or settings.train.learning_rate}
    train = settings.train.model_copy(update={"objective": "sft", "general_data": None, **own})
    rows: list[Item] = []
    dropped: Counter[str] = Counter()
    if not iteration.adapter.exists():
        tasks = []
        for name, pool in pools.items():
            if warm.source == "teacher" or pool.offers("demonstration"):
                tasks += (await demonstration_tasks(pool, settings))[: warm.demonstrations]
            else:
                dropped[f"{name} has no demonstrations"] += warm.demonstrations
        samples = await demonstrate(policy, pools, tasks, settings, iteration, dropped)
        rows += (replace(sample.conversation, group=f"{sample.env}/{sample.task}") for sample in samples)
        rows += _not_held_out(read_items(warm.data, train, dropped), pools, dropped) if warm.data else []
    settings = settings.model_copy(update={"train": train})
    return await train_adapter(policy, iteration, rows, settings, warm.epochs, dropped)


async def more_demonstrations(
    policy: Policy, pools: Environments, settings: Settings, iteration: Iteration, count: int
) -> None:
    """Store about `count` demonstrations as an iteration's samples. Tasks that no earlier one took come first."""
    able = [pool for pool in pools.values() if settings.warm_start.source == "teacher" or pool.offers("demonstration")]
    taken = Counter(Task(row.env, row.task) for path in iteration.earlier_samples() for row in read_samples(path))
    tasks = []
    for pool in able:
        tasks += sorted(await demonstration_tasks(pool, settings), key=taken.__getitem__)[: -(-count // len(able))]
    dropped: Counter[str] = Counter()
    if not await demonstrate(policy, pools, tasks, settings, iteration, dropped):
        raise NothingToTrain(f"None of {len(tasks)} demonstrations succeeded, so there is nothing to imitate.")
    for reason, number in (+dropped).items():
        log.warning("Demonstrations: %s (%d).", reason, number)


def _not_held_out(rows: Iterable[Item], pools: Environments, dropped: Counter[str]) -> Iterator[Item]:
    """A row is known by the task that it names, with or without the environment."""
    held = {group for name, pool in pools.items() for task in pool.held_out for group in (f"{name}/{task}", task)}
    for row in rows:
        if isinstance(row, Conversation) and row.group in held:
            dropped["skipped: row of a validation task"] += 1
        else:
            yield row


async def demonstration_tasks(pool: EnvPool, settings: Settings) -> list[Task]:
    """All the training tasks that may be demonstrated, in the order in which they are taken."""
    ids = await split_tasks(pool, "train")
    if not pool.offers("demonstration_tasks"):
        return [Task(pool.name, id) for id in shuffled(ids, settings.seed, "demonstrations")]
    async with pool.borrow() as instance:
        wanted = await instance.call("demonstration_tasks")
    if not isinstance(wanted, list | tuple) or not all(isinstance(id, str) for id in wanted):
        raise UsageError(f"{pool.name}.demonstration_tasks() must return a list of task ids.")
    allowed = set(ids)  # never a held-out task
    return [Task(pool.name, id) for id in wanted if id in allowed]


async def demonstrate(
    policy: Policy,
    pools: Environments,
    tasks: list[Task],
    settings: Settings,
    iteration: Iteration,
    dropped: Counter[str],
) -> list[Sample]:
    """Play the tasks' demonstrations, and store those that succeed as the iteration's samples."""
    by_teacher = settings.warm_start.source == "teacher"
    samples: list[Sample] = []

    async def row(play: Play, task: Task) -> list[Sample]:
        episode = await pools.start(task, iteration.number)
        turns = await play(task, episode)
        if not turns:
            dropped["tasks that the teacher did not solve" if by_teacher else "demonstrations that earned nothing"] += 1
            return []
        opening = episode.opening
        if not episode.pool.repeatable and episode.counts["replays_differed"]:
            again = await play_again(episode, turns)
            if again is None or again.outcome < turns[-1].outcome:
                dropped["demonstrations that failed when played again"] += 1
                return []
            opening, turns = again.as_played()
        rows = training_rows(opening, turns, losses(turns))
        dropped.update(["demonstrations whose every step was refused"] * (not rows))
        sample = partial(Sample, "good", *task, episode.seed, iteration.number, good_reward=turns[-1].outcome)
        return [sample(conversation=each, guide="teacher" if by_teacher else "expert") for each in rows]

    async with open_beside(checked_teacher(settings.teacher_spec), policy) if by_teacher else nullcontext() as teacher:
        play: Play = partial(_by_teacher, teacher, settings) if teacher else _by_environment
        failures = await pools.runner.at(iteration).run("demonstrate", tasks, partial(row, play), samples.extend)
    dropped["demonstrations that hit a fault"] += len(failures)
    if samples:
        with staged(iteration.samples) as path:
            path.write_bytes(b"".join(json_line(sample.as_row()) for sample in samples))
    return samples


async def _by_environment(task: Task, episode: Episode) -> list[Turn] | None:
    try:
        for reply in await episode.demonstration():
            if (await episode.take(reply)).done:
                break
    finally:
        episode.close()
    return episode.turns if episode.outcome > 0 or episode.pool.format_demonstrations else None


async def _by_teacher(teacher: Policy, settings: Settings, task: Task, episode: Episode) -> list[Turn] | None:
    guide = Teacher(partial(teacher.actor, task), EndJudge(), turn_limit(episode.pool, settings.eval), Counter())
    return await guide.play_on(episode, settings.splice.alpha[0], derive_seed(settings.seed, "teacher", *task))
