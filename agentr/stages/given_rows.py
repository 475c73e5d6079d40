"""The rows of `warm_start.data`, without those of a task that is held out.

A row that names a task of the run is judged by that name. Most rows name none, so one is also left out if it opens as
a scored task does, unless a training task opens so too.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress

from agentr.chat.messages import Conversation
from agentr.config import Train
from agentr.envs.episode import Episode
from agentr.envs.splits import split_tasks
from agentr.errors import AgentRError
from agentr.runtime.environments import Environments
from agentr.seeds import shuffled
from agentr.stages.evaluate import evaluation_seed
from agentr.training.data import Item, read_items
from agentr.types import Task

_TRAINING_TASKS_OPENED = 500
_Opening = tuple[str | None, tuple[str, ...]]  # the instructions, or None for any, and the messages after them


async def given_rows(source: str, train: Train, envs: Environments, dropped: Counter[str]) -> list[Item]:
    """Read the rows that may be trained, and count the others in `dropped`."""
    splits = await _splits(envs)
    named = {name: split for task, split in splits.items() for name in (f"{task.env}/{task.id}", task.id)}
    rows = [(row, row if isinstance(row, Conversation) else row.prompt) for row in read_items(source, train, dropped)]
    held_out = await _held_out_openings(envs, splits, [said for _, said in rows if said.group not in named])
    lengths, kept = {len(texts) for _, texts in held_out}, []
    for row, said in rows:
        alike = (held_out[opening] for opening in _openings(said, lengths) if opening in held_out)
        split = named.get(said.group) or next(alike, "train")
        if split == "train":
            kept.append(row)
        else:
            dropped[f"skipped: row of a {split} task"] += 1
    return kept


async def _splits(envs: Environments) -> dict[Task, str]:
    """Map each task to its split. Held-out ones come last, so they decide for an id that two environments share."""
    train: dict[Task, str] = {}
    test: dict[Task, str] = {}
    for name, pool in envs.items():
        train |= {Task(name, id): "train" for id in await split_tasks(pool, "train")}
        with suppress(AgentRError):  # an environment may have only training tasks
            test |= {Task(name, id): "test" for id in [*await split_tasks(pool, "test"), *pool.evaluated]}
    validation = {Task(name, id): "validation" for name, pool in envs.items() for id in pool.held_out}
    return train | {task: split for task, split in (test | validation).items() if task not in train}


async def _held_out_openings(
    envs: Environments, splits: dict[Task, str], rows: list[Conversation]
) -> dict[_Opening, str]:
    """Map to a split each opening of `rows` that a scored task has, and no training task."""
    if not rows:
        return {}
    scored = await envs.validation_tasks()
    with suppress(AgentRError):
        scored += await envs.eval_tasks()
    found = await _open(envs, [task for task in dict.fromkeys(scored) if splits.get(task, "train") != "train"])
    lengths = {len(texts) for _, texts in found}
    shared = found.keys() & {opening for row in rows for opening in _openings(row, lengths)}
    if shared:
        train = shuffled([task for task, split in splits.items() if split == "train"], "openings")
        shared -= (await _open(envs, train[:_TRAINING_TASKS_OPENED])).keys()
    return {opening: splits[found[opening]] for opening in shared}


async def _open(envs: Environments, tasks: Sequence[Task]) -> dict[_Opening, Task]:
    async def openings(task: Task) -> dict[_Opening, Task]:
        with closing(await Episode.start(envs[task.env], task.id, evaluation_seed(task))) as episode:
            return dict.fromkeys(_openings(episode.opening, {len(episode.opening.messages)}), task)

    found: dict[_Opening, Task] = {}
    await envs.runner.run("open tasks", tasks, openings, found.update)
    return found


def _openings(conversation: Conversation, lengths: set[int]) -> list[_Opening]:
    """List its starts with and without the instructions, which may hold the task, or a date that has since changed."""
    system = "\n".join(each.content.strip() for each in conversation.messages if each.role == "system")
    texts = tuple(each.content.strip() for each in conversation.messages if each.role != "system")
    return [(instructions, texts[:length]) for length in sorted(lengths) for instructions in (system, None)]
