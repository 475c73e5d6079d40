"""Time a pilot, and fit a run into `budget.minutes`, or else say how long it will take."""

import logging
import math
import time
from collections.abc import Iterator, Sequence

from agentr.config import Search, scheduled
from agentr.config.specs import PlanSpec
from agentr.runtime.environments import Environments, turn_limit
from agentr.runtime.policy import Model
from agentr.seeds import shuffled
from agentr.stages.pilot import Pilot, run_pilot
from agentr.stages.schedule import FEWEST_TASKS, OVERHEAD, Schedule, row_seconds
from agentr.store.plan import Costs, Plan, plan_path, read_plan
from agentr.store.run import Run
from agentr.types import Task
from agentr.wording import amount

log = logging.getLogger(__name__)
_PILOT_TASKS = 8
_PILOT_SECONDS = 60.0
_PILOT_SHARE = 0.05  # of the budget, at most
_FORECAST_SECONDS = 15.0
_SHORT_RUN = 200  # tasks in all: with no budget, a run of fewer is not worth a pilot
_SCORING_SHARE = 0.35  # of the time, at most
_ROW_IN_EPISODES = 4.0  # what training on a row costs, where no warm start has shown it
_ROWS_OF_A_TASK = 4
_WANTED_TASKS = 32  # like steps of many tasks tell more than a deep search of a few


async def make_schedule(actor: Model, envs: Environments, spec: PlanSpec, run: Run, began: float) -> Schedule:
    """Keep the run's plan if it has one. Otherwise time a pilot, and print a plan or a forecast."""
    tasks = await envs.train_tasks(1)
    scored = (await envs.eval_tasks(), await envs.validation_tasks())
    schedule = Schedule(spec, envs, run, len(tasks), *scored, read_plan(run), began)
    if schedule.plan:
        _resume(schedule, schedule.plan)
    elif spec.minutes:
        pilot = await _pilot(actor, schedule, tasks, min(_PILOT_SECONDS, 60 * spec.minutes * _PILOT_SHARE))
        schedule.plan = _plan(schedule, pilot, spec.minutes)
        schedule.plan.save(plan_path(run))
    elif spec.iters and not run.iteration(1).folder.exists():
        await _forecast(actor, schedule, tasks)
    if schedule.plan:
        schedule.eval_tasks = _some(schedule.eval_tasks, schedule.plan.eval_tasks)
        schedule.validation_tasks = _some(schedule.validation_tasks, schedule.plan.validation_tasks)
    return schedule


def _some(tasks: Sequence[Task], count: int) -> list[Task]:
    kept = set(shuffled(tasks, "plan")[:count])
    return [task for task in tasks if task in kept]


def _resume(schedule: Schedule, plan: Plan) -> None:
    schedule.began -= plan.seconds_spent
    minutes = schedule.spec.minutes
    if minutes and minutes != plan.minutes:  # only the iterations that have not begun can change
        plan.minutes, plan.iterations, plan.tasks = minutes, schedule.spec.iters, list(filter(None, plan.tasks))
    log.info("Keeping to the run's plan of %g minutes, of which %.0f are spent.", plan.minutes, plan.seconds_spent / 60)


async def _pilot(actor: Model, schedule: Schedule, tasks: Sequence[Task], seconds: float) -> Pilot:
    search = schedule.spec.search
    plays = search.model_copy(update={"adaptive": True, "simulations": 1, "rollouts": min(search.rollouts, 4)})
    chosen = shuffled(tasks, "pilot")[:_PILOT_TASKS]
    return await run_pilot(actor, schedule.envs, chosen, plays, seconds)


async def _forecast(actor: Model, schedule: Schedule, tasks: Sequence[Task]) -> None:
    spec = schedule.spec
    work = f"{amount(spec.iters, 'iteration')} of {amount(len(tasks), 'task')}"
    if spec.iters * (len(tasks) + len(schedule.eval_tasks)) >= _SHORT_RUN:
        pilot = await _pilot(actor, schedule, tasks, _FORECAST_SECONDS)
        costs = _costs(schedule, pilot, spec.search, len(schedule.eval_tasks), len(schedule.validation_tasks))
        per_task = sum(_task_cost(spec, costs, number) for number in range(1, spec.iters + 1))
        seconds = (spec.iters + 1) * costs.score + len(tasks) * per_task
        requests = spec.iters * len(tasks) * pilot.calls_per_tree(spec.search)
        work += f", about {requests:,.0f} requests of search, and roughly {_duration(seconds)} in all"
    log.info("Forecast: %s. To fit the run into a given time, pass --minutes N.", work)


def _plan(schedule: Schedule, pilot: Pilot, minutes: float) -> Plan:
    """Take the most iterations and the deepest search that leave enough tasks, or else the smallest run."""
    spec, spent = schedule.spec, time.monotonic() - schedule.began
    left = 60 * minutes - spent
    for plan in _plans(schedule, pilot, minutes, left):
        scoring = (plan.iterations + 1) * plan.costs.score
        per_task = sum(_task_cost(spec, plan.costs, number) for number in range(1, plan.iterations + 1))
        tasks = min(schedule.all_tasks, max(FEWEST_TASKS, int((left - scoring) / max(per_task, 1e-3))))
        if tasks >= min(schedule.all_tasks, _WANTED_TASKS):
            break
    seconds = spent + scoring + tasks * per_task
    log.info(
        "Plan for %g minutes: %s of about %d of the %d tasks, with up to %d simulations each, and more if time is "
        "left. Each adapter is scored on %d tasks and validated on %d. Forecast: %s.",
        *(minutes, amount(plan.iterations, "iteration"), tasks, schedule.all_tasks, plan.simulations),
        *(plan.eval_tasks, plan.validation_tasks, _duration(seconds)),
    )
    if seconds > 60 * minutes * OVERHEAD:
        log.warning("Even the smallest useful run takes longer than --minutes %g, so this one will.", minutes)
    return plan


def _plans(schedule: Schedule, pilot: Pilot, minutes: float, left: float) -> Iterator[Plan]:
    """Yield ever smaller plans."""
    evaluated, validated = len(schedule.eval_tasks), len(schedule.validation_tasks)
    for iterations in range(schedule.spec.iters, 0, -1) or [0]:
        if not schedule.run.iteration(0).evaluation.exists():  # a stored score settles its tasks
            evaluated, validated = _scoring_tasks(schedule, pilot, _SCORING_SHARE * left / (iterations + 1))
        for search in _searches(schedule.spec.search):
            yield Plan(
                minutes=float(minutes),
                iterations=iterations,
                simulations=search.simulations,
                rollouts=search.rollouts,
                eval_tasks=evaluated,
                validation_tasks=validated,
                costs=_costs(schedule, pilot, search, evaluated, validated),
            )


def _searches(search: Search) -> Iterator[Search]:
    """Yield the search that was asked for, and then cheaper ones."""
    yield search
    for simulations, rollouts in ((4, 8), (3, 6), (2, 4)):
        sizes = {"simulations": min(search.simulations, simulations), "rollouts": min(search.rollouts, rollouts)}
        yield search.model_copy(update=sizes)


def _scoring_tasks(schedule: Schedule, pilot: Pilot, seconds: float) -> tuple[int, int]:
    """Cut the evaluation and the validation down alike, until one scoring takes `seconds`."""
    counts = (len(schedule.eval_tasks), len(schedule.validation_tasks))
    share = seconds / max(1e-3, _costs(schedule, pilot, schedule.spec.search, *counts).score)
    evaluated, validated = (min(count, max(2 * FEWEST_TASKS, int(count * share))) for count in counts)
    return evaluated, validated


def _costs(schedule: Schedule, pilot: Pilot, search: Search, evaluated: int, validated: int) -> Costs:
    spec, call = schedule.spec, pilot.seconds_per_call
    limit = max(turn_limit(pool, spec.eval) for pool in schedule.envs.values())
    plain = pilot.calls_per_episode + pilot.capped_share * max(0, limit - search.depth)
    # After a mistake, an actor that has not learned to recover mostly plays on until the turns run out.
    after_mistake = max(plain, limit / 2) if pilot.capped_share else plain
    validation = plain + spec.eval.recovery * after_mistake
    evaluation = validation + spec.eval.from_failure * after_mistake / 2
    row = row_seconds(schedule.run, 1) or _ROW_IN_EPISODES * call * pilot.calls_per_episode
    rows = min(_ROWS_OF_A_TASK, spec.splice.max_pairs + spec.splice.max_good) + spec.splice.verdict_rows
    score = call * (evaluated * evaluation + validated * validation * (spec.eval.split != "validation"))
    return Costs(search=call * pilot.calls_per_tree(search), train=rows * row, row=row, score=score)


def _task_cost(spec: PlanSpec, costs: Costs, number: int) -> float:
    return OVERHEAD * (costs.search + costs.train * scheduled(spec.train.epochs, number))


def _duration(seconds: float) -> str:
    return f"{math.ceil(seconds / 60)} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
