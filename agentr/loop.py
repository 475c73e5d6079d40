"""The Agent-R algorithm. Each stage returns its stored result if it has one, so resuming needs no branch here."""

import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from agentr.cluster.ray_search import executor_for
from agentr.config import Settings
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model
from agentr.stages.evaluate import evaluate_iteration
from agentr.stages.plan import make_schedule
from agentr.stages.revise import revise
from agentr.stages.search import search
from agentr.stages.train import train
from agentr.stages.validate import validate_iteration
from agentr.stages.warm_start import warm_start
from agentr.store.best import Leaderboard
from agentr.store.results import EvalResult
from agentr.store.run import Iteration, Run


class Scored(NamedTuple):
    """How an iteration's candidate did."""

    folder: Iteration
    evaluation: EvalResult
    validation: EvalResult | None  # only this chooses the next actor


async def self_train(model: Model, envs: Environments, settings: Settings, run: Run) -> AsyncIterator[Scored]:
    """Search, revise, train and score, each time from the best actor so far. Iteration 0 is the warm start."""
    began = time.monotonic()
    executor = executor_for(settings.cluster)
    leaderboard = Leaderboard[Model]()

    async def score(candidate: Model, folder: Iteration) -> Scored:
        evaluation = await evaluate_iteration(
            candidate, envs, settings.eval, folder, starting=start, search=settings.search, tasks=schedule.eval_tasks
        )
        validation = await validate_iteration(candidate, envs, schedule.validation_tasks, settings.eval, folder)
        return Scored(folder, evaluation, validation)

    start = await warm_start(model, envs, settings.warm_start_spec, run.iteration(0))
    schedule = await make_schedule(start, envs, settings.plan_spec, run, began)
    search_spec = settings.search_spec.model_copy(update={"search": schedule.search})
    scores = await score(start, run.iteration(0))
    actor = leaderboard.add(start, scores.validation).best
    yield scores

    for folder in schedule.iterations():
        tasks = await schedule.train_tasks(folder)
        trees = await search(actor, envs, tasks, search_spec, folder, executor)
        samples = await revise(actor, trees, envs, settings.splice_spec, settings.train.objective)
        candidate = await train(actor, samples, settings.train_spec, schedule.most_rows(samples))
        scores = await score(candidate, folder)
        actor = leaderboard.add(candidate, scores.validation).best
        yield scores
