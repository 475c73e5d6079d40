"""The tasks of a diagnosis, and how the replays of training tasks become the first search of a run."""

import logging
from collections.abc import Sequence

from agentr.commands.diagnosed import Question, Subject
from agentr.commands.evaluate import Evaluated, hold_out_as_in
from agentr.commands.runs import searching_run
from agentr.config import Eval, Settings
from agentr.envs.splits import split_tasks
from agentr.runtime.environments import Environments
from agentr.search.tree import Tree
from agentr.store.run import Run
from agentr.store.trees import save_tree
from agentr.types import Task

log = logging.getLogger(__name__)


def training_settings(question: Question, actor: Evaluated) -> Settings | None:
    """For training tasks, return the settings under which `build-trees` would search the same ones."""
    settings = actor.settings
    if settings.eval.split != "train":
        return None
    tasks = settings.tasks
    if tasks is None or question.sets("eval.tasks"):
        tasks = settings.eval.tasks
    evaluation = settings.eval.model_copy(update={"split": Eval().split, "tasks": None})
    adapter = actor.adapter and str(actor.adapter.resolve())
    return settings.model_copy(update={"tasks": tasks, "eval": evaluation, "adapter": adapter})


async def chosen_tasks(
    question: Question, subject: Subject, envs: Environments, training: Settings | None
) -> tuple[list[Task], list[Task]]:
    """Choose the tasks to diagnose, and those of them whose trees may be trained on."""
    actor = subject.actor
    if training is None:
        if subject.earlier.trees and not question.sets("eval.tasks", "eval.split"):
            return list(subject.earlier.trees), []
        if subject.earlier.trees and not question.sets("eval.split") and isinstance(actor.settings.eval.tasks, int):
            return list(subject.earlier.trees)[: actor.settings.eval.tasks], []
        if actor.home and actor.settings.eval.split == "validation":
            await hold_out_as_in(actor.home, envs)
        return await envs.eval_tasks(), []
    await envs.hold_out_validation()
    tasks = await envs.train_tasks(1)
    if training.warm_start.demonstrations or training.warm_start.data:
        log.info("A warm start makes another actor, so training will not start from these replays.")
        return tasks, []
    allowed = set()
    for name, pool in envs.items():  # a file of ids may name tasks of any split
        ids = set(await split_tasks(pool, "train")) - set(await pool.tasks("test"))
        allowed |= {Task(name, id) for id in ids}
    trainable = [task for task in tasks if task in allowed]
    if len(trainable) < len(tasks):
        log.warning(
            "%d of these are no training tasks, so their trees are kept from training.", len(tasks) - len(trainable)
        )
    return tasks, trainable


async def offer_to_training(settings: Settings, trees: Sequence[Tree]) -> int:
    """Make the folder a run whose first search has these trees, unless it is one already. Returns how many it has."""
    iteration = Run(settings.out or "").iteration(1)
    if not iteration.tree_paths():
        async with searching_run(settings, evaluates=False):
            for tree in trees:
                save_tree(tree, iteration.tree_path(tree.env, tree.task))
    elif lacking := sum(not iteration.tree_path(tree.env, tree.task).exists() for tree in trees):
        log.warning("The folder is a run already, so %d new trees are kept out of it. Choose another --out.", lacking)
    return len(iteration.tree_paths())
