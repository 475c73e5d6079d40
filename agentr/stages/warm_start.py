"""Iteration 0: train on demonstrations, so that the search has something to find.

Its rows are stored in `iter-00/samples.jsonl`, and exported only with `--iteration 0`.
"""

import heapq
import logging
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AsyncExitStack
from functools import partial
from operator import attrgetter
from typing import Any, Literal

from agentr.chat.messages import Conversation
from agentr.chat.turns import Turn
from agentr.config import WarmStart
from agentr.config.specs import WarmStartSpec
from agentr.envs.contract import Hooks
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.splits import split_tasks
from agentr.errors import NothingToTrain, UsageError
from agentr.files import json_line, staged
from agentr.revise.guidance import Teacher
from agentr.revise.judges import EndJudge
from agentr.revise.replay import play_again
from agentr.revise.rows import losses, training_rows
from agentr.revise.samples import Sample
from agentr.runtime.environments import Environments, least_good, turn_limit
from agentr.runtime.policy import Model, Policy, open_beside
from agentr.runtime.roles import checked_teacher
from agentr.seeds import derive_seed, shuffled
from agentr.stages.given_rows import given_rows
from agentr.stages.train import TrainingSet, train_adapter
from agentr.store.adapters import whole_adapter
from agentr.store.run import Iteration
from agentr.store.samples import read_samples
from agentr.training.data import Item, item_of
from agentr.types import Task

log = logging.getLogger(__name__)
Play = Callable[[Task, Episode], Coroutine[Any, Any, list[Turn] | None]]
_GIVEN = "warm_start.data"  # in the place of an environment, so that these rows get a share of their own
_GIVEN_ROWS_KEPT = 4096
_UNSOLVED = {"teacher": "tasks that the teacher did not solve", "expert": "demonstrations that earned nothing"}


async def warm_start(actor: Model, envs: Environments, spec: WarmStartSpec, folder: Iteration) -> Model:
    """Train the actor on demonstrations, unless its adapter is stored. With none asked for, return it as it is."""
    warm = spec.warm_start
    if warm.source == "teacher" and not warm.demonstrations:
        raise UsageError("warm_start.source=teacher needs a number of tasks: --set warm_start.demonstrations=100")
    if warm.demonstrations:
        require_demonstrator(envs, warm)
    given = TrainingSet([], Counter())
    if warm.data and not (folder.adapter.exists() and folder.given_rows.exists()):
        given.items = await given_rows(warm.data, spec.training.train, envs, given.dropped)
    if not folder.adapter.exists():
        if not (warm.demonstrations or warm.data):
            return actor
        await train_adapter(actor, await _training_set(actor, envs, spec, folder, given), spec.training, folder)
    if warm.data and not folder.given_rows.exists():
        _keep_given_rows(given.items, folder)
    return actor.with_adapter(whole_adapter(folder.adapter))


def _keep_given_rows(items: Iterable[Item], folder: Iteration) -> None:
    """Store an even draw from `warm_start.data`, which `train.earlier_rows` trains again in later iterations."""
    conversations = (item for item in items if isinstance(item, Conversation))
    rows = (Sample("good", _GIVEN, each.group or str(place), 0, 0, each) for place, each in enumerate(conversations))
    drawn = heapq.nsmallest(_GIVEN_ROWS_KEPT, rows, key=attrgetter("id"))
    with staged(folder.given_rows) as path:
        path.write_bytes(b"".join(json_line(row.as_row()) for row in drawn))


def require_demonstrator(envs: Environments, warm: WarmStart) -> None:
    if not _demonstrated(envs, warm):
        raise UsageError(
            f"warm_start.demonstrations needs a demonstration() method, which {', '.join(envs)} lacks. "
            "Add one, let a stronger model play (warm_start.source=teacher), or give a file: --set warm_start.data=FILE"
        )


def _demonstrated(envs: Environments, warm: WarmStart) -> list[EnvPool]:
    """List the environments in which the teacher, or the environment itself, can demonstrate."""
    return [pool for pool in envs.values() if warm.source == "teacher" or pool.offers(Hooks.demonstration)]


async def _training_set(
    actor: Model, envs: Environments, spec: WarmStartSpec, folder: Iteration, given: TrainingSet
) -> TrainingSet:
    warm = spec.warm_start
    able = _demonstrated(envs, warm)
    lacking = [name for name, pool in envs.items() if pool not in able]
    dropped = Counter({f"{name} has no demonstrations": warm.demonstrations for name in lacking})
    tasks = []
    for pool in able:
        tasks += (await _demonstration_tasks(pool, envs.seed))[: warm.demonstrations]
    samples = await _demonstrate(actor, envs, tasks, spec, folder, dropped=dropped)
    rows = [*map(item_of, samples), *given.items]
    return TrainingSet(rows, dropped + given.dropped, ids=[sample.id for sample in samples])


async def more_demonstrations(
    actor: Model, envs: Environments, spec: WarmStartSpec, folder: Iteration, count: int
) -> None:
    """Store about `count` demonstrations as an iteration's samples. Tasks that no earlier one took come first."""
    able = _demonstrated(envs, spec.warm_start)
    taken = Counter(Task(row.env, row.task) for path in folder.earlier_samples() for row in read_samples(path))
    tasks = []
    for pool in able:
        least_taken = sorted(await _demonstration_tasks(pool, envs.seed), key=taken.__getitem__)
        tasks += least_taken[: math.ceil(count / len(able))]
    dropped: Counter[str] = Counter()
    if not await _demonstrate(actor, envs, tasks, spec, folder, dropped=dropped):
        raise NothingToTrain(f"None of {len(tasks)} demonstrations succeeded, so there is nothing to imitate.")
    for reason, number in (+dropped).items():
        log.warning("Demonstrations: %s (%d).", reason, number)


async def _demonstration_tasks(pool: EnvPool, seed: int) -> list[Task]:
    """List the training tasks that may be demonstrated, in the order in which they are taken."""
    ids = await split_tasks(pool, "train")
    if not pool.offers(Hooks.demonstration_tasks):
        return [Task(pool.name, id) for id in shuffled(ids, seed, "demonstrations")]
    async with pool.borrow() as instance:
        wanted = await instance.call(Hooks.demonstration_tasks)
    if not isinstance(wanted, list | tuple) or not all(isinstance(id, str) for id in wanted):
        raise UsageError(f"{pool.name}.demonstration_tasks() must return a list of task ids.")
    allowed = set(ids)  # never a held-out task
    return [Task(pool.name, id) for id in wanted if id in allowed]


async def _demonstrate(
    actor: Model, envs: Environments, tasks: list[Task], spec: WarmStartSpec, folder: Iteration, dropped: Counter[str]
) -> list[Sample]:
    """Play the tasks' demonstrations, and store those that succeed as the iteration's samples."""
    samples: list[Sample] = []

    async def row(task: Task) -> list[Sample]:
        episode = await envs.start(task, folder.number)
        turns = await play(task, episode)
        if not turns:
            dropped[_UNSOLVED[guide]] += 1
            return []
        opening = episode.opening
        if not episode.pool.repeatable and episode.counts["replays_differed"]:
            again = await play_again(episode, turns)
            if again is None or again.outcome < turns[-1].outcome:
                dropped["demonstrations that failed when played again"] += 1
                return []
            opening, turns = again.as_played()
        rows = training_rows(opening, turns, losses(turns))
        if not rows:
            dropped["demonstrations whose every step was refused"] += 1
        sample = partial(Sample, "good", *task, episode.seed, folder.number, good_reward=turns[-1].outcome)
        return [sample(conversation=each, guide=guide) for each in rows]

    async with AsyncExitStack() as stack:
        play: Play = _by_environment
        guide: Literal["expert", "teacher"] = "expert"
        if spec.warm_start.source == "teacher":
            teacher = await stack.enter_async_context(open_beside(checked_teacher(spec.teacher), actor.policy))
            play, guide = partial(_by_teacher, teacher, envs, spec.alpha), "teacher"
        failures = await envs.runner.at(folder).run("demonstrate", tasks, row, samples.extend)
    dropped["demonstrations that hit a fault"] += len(failures)
    if samples:
        with staged(folder.samples) as path:
            path.write_bytes(b"".join(json_line(sample.as_row()) for sample in samples))
    return samples


async def _by_environment(task: Task, episode: Episode) -> list[Turn] | None:
    try:
        for reply in await episode.demonstration():
            if (await episode.take(reply)).done:
                break
    finally:
        episode.close()
    earned = episode.outcome > least_good(episode.pool, 0.0)
    return episode.turns if earned or episode.pool.traits.format_demonstrations else None


async def _by_teacher(
    teacher: Policy, envs: Environments, alpha: float, task: Task, episode: Episode
) -> list[Turn] | None:
    guide = Teacher(partial(teacher.actor, task), EndJudge(), turn_limit(episode.pool, envs.spec.eval), Counter())
    return await guide.play_on(episode, least_good(episode.pool, alpha), derive_seed(envs.seed, "teacher", *task))
