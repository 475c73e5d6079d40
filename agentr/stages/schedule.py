"""What each iteration works on. Under a plan, its tasks are fixed as it begins, by the time that is left."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from agentr.config import Search, scheduled
from agentr.config.specs import PlanSpec
from agentr.runtime.environments import Environments
from agentr.seeds import shuffled
from agentr.stages.values import Samples
from agentr.store.digests import lines_of
from agentr.store.plan import Plan, plan_path
from agentr.store.results import read_train_result
from agentr.store.run import Iteration, Run
from agentr.types import Task
from agentr.wording import amount

log = logging.getLogger(__name__)
_FIRST_SHARE = 0.8  # the first iteration rests on the pilot alone, so it takes less than its part
OVERHEAD = 1.1  # loading models and writing files
FEWEST_TASKS = 4
_LEAST_TRAINING = 0.05  # of the budget, even if it is spent: a search without training is wasted


@dataclass
class Schedule:
    """What the loop works on. Without a plan, that is all that the settings ask for."""

    spec: PlanSpec
    envs: Environments
    run: Run
    all_tasks: int  # the training tasks that the settings give an iteration
    eval_tasks: Sequence[Task]
    validation_tasks: Sequence[Task]
    plan: Plan | None = None
    began: float = 0.0  # on the monotonic clock, as if the run had never stopped

    @property
    def search(self) -> Search:
        if self.plan is None:
            return self.spec.search
        return self.spec.search.model_copy(
            update={"simulations": self.plan.simulations, "rollouts": self.plan.rollouts}
        )

    def iterations(self) -> Iterator[Iteration]:
        """Yield the iterations' folders, for as long as there is time for another."""
        for number in range(1, self.spec.iters + 1):
            if self.plan and not self._task_count(self.plan, number):
                return
            yield self.run.iteration(number)

    async def train_tasks(self, folder: Iteration) -> list[Task]:
        """Return an iteration's tasks. Where only some fit, each iteration takes the next ones."""
        tasks = await self.envs.train_tasks(folder.number)
        if self.plan is None or self.plan.tasks[folder.number - 1] >= len(tasks):
            return tasks
        order, first = shuffled(tasks, self.envs.seed, "plan"), sum(self.plan.tasks[: folder.number - 1])
        return [order[(first + index) % len(order)] for index in range(self.plan.tasks[folder.number - 1])]

    def most_rows(self, samples: Samples) -> int | None:
        """Return how many rows there is time to train on, if that is not all."""
        plan, folder = self.plan, samples.folder
        if plan is None:
            return None
        if not (folder.adapter.exists() or folder.checkpoint.exists()):
            seconds = row_seconds(self.run, folder.number) or plan.costs.row
            left = max(self._left(plan) - self._score_seconds(plan), _LEAST_TRAINING * 60 * plan.minutes)
            rows = math.ceil(left / max(1e-6, seconds * scheduled(self.spec.train.epochs, folder.number)))
            if rows < lines_of(folder.samples)[0]:
                plan.rows[str(folder.number)] = rows
                plan.save(plan_path(self.run))
        return plan.rows.get(str(folder.number))

    def _left(self, plan: Plan) -> float:
        return 60 * plan.minutes - (time.monotonic() - self.began)

    def _task_count(self, plan: Plan, number: int) -> int:
        if number > len(plan.tasks):
            plan.tasks.append(self._affordable_tasks(plan, number))
            plan.seconds_spent = time.monotonic() - self.began
            plan.save(plan_path(self.run))
            left = amount(round(max(0.0, self._left(plan) / 60)), "minute")
            if plan.tasks[-1]:
                log.info("Iteration %d searches %s, with %s left.", number, amount(plan.tasks[-1], "task"), left)
            else:
                log.info("With %s left, there is no time for iteration %d.", left, number)
        return plan.tasks[number - 1]

    def _affordable_tasks(self, plan: Plan, number: int) -> int:
        if self.run.iteration(number).tree_paths():  # it began before there was a budget
            return self.all_tasks
        share = self._left(plan) / max(1, plan.iterations - number + 1) - self._score_seconds(plan)
        count = int(share / self._task_seconds(plan, number) * (_FIRST_SHARE if number == 1 else 1))
        if count < FEWEST_TASKS and number > 1:
            count = int((self._left(plan) - self._score_seconds(plan)) / self._task_seconds(plan, number))
            return min(count, self.all_tasks) if count >= FEWEST_TASKS else 0
        return min(max(count, FEWEST_TASKS), self.all_tasks)

    def _task_seconds(self, plan: Plan, number: int) -> float:
        """Return what searching, splicing and training take for one task: as last measured, or else as forecast."""
        epochs = self.spec.train.epochs
        search, train = plan.costs.search, plan.costs.train
        if number > 1:
            tasks = plan.tasks[number - 2]
            search = _seconds(self.run, number - 1, "search", "splice") / tasks
            train = _seconds(self.run, number - 1, "train") / tasks / scheduled(epochs, number - 1)
        return max(1e-3, OVERHEAD * (search + train * scheduled(epochs, number)))

    def _score_seconds(self, plan: Plan) -> float:
        measured = (_seconds(self.run, each.number, "eval", "validation") for each in reversed(self.run.iterations()))
        return OVERHEAD * next(filter(None, measured), plan.costs.score)


def _seconds(run: Run, number: int, *stages: str) -> float:
    lines = (line for line in run.read_metrics() if line.iteration == number and line.stage in stages)
    return sum(line.number("seconds") or 0.0 for line in lines)


def row_seconds(run: Run, before: int) -> float | None:
    """Return what one row took in the latest training, if there was one."""
    trained = [each for each in run.iterations() if each.number < before and each.train_report.exists()]
    if not trained:
        return None
    result = read_train_result(trained[-1])
    return result.seconds / (result.rows * result.epochs) or None
