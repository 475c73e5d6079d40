"""`agentr compare`: the method beside its baselines. Each arm of each seed is an ordinary run in one folder.

These are held equal:

- The actor. For each seed, the warm start, its evaluation, its failures and the first iteration's trees are made once
  and copied to every arm; only `paper` grows its own, by the paper's search. In later iterations each arm searches
  with its own actor, on the same tasks and budget.
- The training budget. In each iteration every arm sees as many rows, in as many optimiser steps, as `agent-r` has
  (without that arm, the first one listed; or `compare.rows`). An arm with more is cut down, and one with fewer repeats
  them. `rows` in the result counts distinct ones. Rows differ in length. With `compare.equal=tokens`, an arm gets as
  many rows as hold, on average, the same number of trained tokens; `trained_tokens` gives what it really had.
- Room for rows. A baseline may keep as many rows of its own kind for each task as the method may keep of all kinds. An
  arm with no rows at all stops the comparison, rather than lose it.
- The test tasks, the planted mistakes and the seeds.

A new arm in an old folder reuses the rest.
"""

import logging
from pathlib import Path
from typing import Any

from agentr.cluster.ray_search import executor_for
from agentr.commands.arms import IMITATION, START, arm_settings
from agentr.commands.runs import Config, Json, OpenRun, Overrides, quickstart_by_default, run_for, searching_run
from agentr.config import Settings, load_settings, scheduled
from agentr.errors import AgentRError, NothingToTrain, UsageError
from agentr.evaluation.differences import REFERENCE, compare_arms
from agentr.files import copy_whole, write_json
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model
from agentr.runtime.roles import check_guide, check_judge
from agentr.samplers.backends import check_backend
from agentr.stages.evaluate import evaluate_iteration
from agentr.stages.revise import revise
from agentr.stages.search import search
from agentr.stages.train import rows_for_tokens, train
from agentr.stages.values import Samples, Trees
from agentr.stages.warm_start import more_demonstrations, require_demonstrator, warm_start
from agentr.store.failures import FAILURES
from agentr.store.results import TrainResult, read_eval_result, read_train_result
from agentr.store.run import Iteration, Run
from agentr.types import FORMAT
from agentr.wording import amount

log = logging.getLogger(__name__)


async def run_compare(config: Config, overrides: Overrides) -> Json:
    config, run_name = quickstart_by_default(config, overrides)
    settings = load_settings(config, overrides)
    if settings.iters < 1:
        raise UsageError("compare needs --iters 1 or more.")
    arms = arm_settings(settings)
    if IMITATION in arms and not arms.keys() - {START, IMITATION}:
        raise UsageError("The arm imitation trains on as many tokens as another arm. Add agent-r to compare.arms.")
    for own in arms.values():
        check_backend(own.actor, adapters=True)
        check_judge(own.splice_spec)
    home = run_for(settings, run_name, suffix="-compare")
    if home.config.exists():
        raise UsageError(f"--out {home.folder} holds a run, not a comparison. Choose a new folder.")
    seeds = list(range(settings.seed, settings.seed + settings.compare.seeds))
    listed = list(dict.fromkeys(settings.compare.arms))
    played: dict[str, list[dict[str, Any]]] = {name: [] for name in listed}
    with home.locked():
        for seed in seeds:
            for name, figures in (await _run_seed(home.folder, seed, arms)).items():
                played.get(name, []).append(figures)
            done = seeds[: seeds.index(seed) + 1]
            result = {"seeds": done, "split": settings.eval.split, "iters": settings.iters} | compare_arms(played)
            write_json(home.folder / "compare.json", {"format": FORMAT, **result}, indent=True)
    failed = sum(s["failed_tasks"] for each in played.values() for s in each)
    result |= {"run": home.as_typed(), "failed_tasks": failed}
    if failed:
        raise AgentRError(f"{amount(failed, 'task')} failed; see errors.jsonl in each arm's folder.", result)
    return result


async def _run_seed(home: Path, seed: int, settings: dict[str, Settings]) -> dict[str, dict[str, Any]]:
    """Run every arm with one seed. The reference arm goes first, since its rows set the others' training budget."""
    figures: dict[str, dict[str, Any]] = {}
    budgets: dict[int, TrainResult] = {}
    for name in sorted(settings, key=lambda name: (name != START, name != REFERENCE, name == IMITATION)):
        log.info("Seed %d, arm %s.", seed, name)
        out = home / f"seed-{seed}" / name
        # An arm is judged by what its training gives, so it does not fall back on a better adapter.
        placed = {"seed": seed, "out": str(out), "eval.validate": False}
        own = load_settings(overrides=placed, base=settings[name].model_dump())
        async with searching_run(own, evaluates=True) as arm:
            if name == START:
                _check_arms(arm.envs, settings)
                await _start_arm(arm)
            else:
                if not arm.run.iteration(1).adapter.exists():
                    same_search = own.search == settings[START].search
                    _copy_start(Run(out.with_name(START)), arm.run, trees=same_search and name != IMITATION)
                await _train_arm(arm, name, budgets)
        run = arm.run
        last = 0 if name == START else own.iters
        trained = [read_train_result(run.iteration(number)) for number in range(1, last + 1)]
        evaluation = read_eval_result(run.iteration(last))
        figures[name] = {
            "seed": seed,
            "run": out.relative_to(home).as_posix(),
            "rows": sum(each.sources.get("agent_distinct", each.sources["agent"]) for each in trained),
            "trained_tokens": sum(each.trained_tokens for each in trained),
            "steps": sum(each.steps for each in trained),
            "failed_tasks": sum(line.failed_tasks for line in run.read_metrics()),
            "recovery_tasks": evaluation.recovery_tasks,
            "episodes": evaluation.as_json()["episodes"],
        }
    return figures


def _check_arms(envs: Environments, arms: dict[str, Settings]) -> None:
    """Refuse an arm that lacks its guide or its demonstrations, before any work."""
    for arm in arms.values():
        check_guide(envs, arm.splice_spec)
    if IMITATION in arms:
        require_demonstrator(envs, arms[START].warm_start)


async def _start_arm(arm: OpenRun) -> None:
    """Do the work that all arms share: the starting actor, its evaluation and failures, and its trees."""
    settings, run, model, envs = arm
    actor = await warm_start(model, envs, settings.warm_start_spec, run.iteration(0))
    await evaluate_iteration(actor, envs, settings.eval, run.iteration(0), starting=actor, search=settings.search)
    await _search(arm, actor, run.iteration(1))


async def _search(arm: OpenRun, actor: Model, folder: Iteration) -> Trees:
    tasks = await arm.envs.train_tasks(folder.number)
    return await search(actor, arm.envs, tasks, arm.settings.search_spec, folder, executor_for(arm.settings.cluster))


def _copy_start(start: Run, run: Run, *, trees: bool) -> None:
    zero, first = start.iteration(0), start.iteration(1)
    paths = (zero.samples, zero.adapter, zero.train_report, zero.evaluation, start.folder / FAILURES)
    for path in (*paths, *(first.tree_paths() if trees else ())):
        copy = run.folder / path.relative_to(start.folder)
        if path.exists() and not copy.exists():
            copy_whole(path, copy)
    for line in start.read_metrics():
        if trees or not line.iteration:
            run.record_metrics(line.iteration, line.stage, line.figures())


async def _train_arm(arm: OpenRun, name: str, budgets: dict[int, TrainResult]) -> None:
    """Run an arm's iterations, and evaluate the last. `budgets` holds what the first arm trained on in each."""
    settings, run, model, envs = arm
    actor = start = await warm_start(model, envs, settings.warm_start_spec, run.iteration(0))
    for folder in map(run.iteration, range(1, settings.iters + 1)):
        try:
            actor = await _iterate(arm, name, actor, folder, budgets.get(folder.number))
        except NothingToTrain as error:
            raise NothingToTrain(
                f"Arm {name}, iteration {folder.number}: {error} It would lose for lack of rows. Search more, in a "
                "new --out, or leave it out of compare.arms."
            ) from None
        budgets.setdefault(folder.number, read_train_result(folder))
    await evaluate_iteration(actor, envs, settings.eval, folder, starting=start, search=settings.search)


async def _iterate(arm: OpenRun, name: str, actor: Model, folder: Iteration, first: TrainResult | None) -> Model:
    """Train the arm's next actor on as many rows, or tokens, as the `first` arm had in this iteration."""
    settings, envs = arm.settings, arm.envs
    rows = settings.compare.rows
    if first and not rows:
        rows = first.sources["agent"]
    stored = folder.adapter.exists()
    if name == IMITATION and rows:
        if not stored:  # twice the rows, in case demonstrations are short
            await more_demonstrations(actor, envs, settings.warm_start_spec, folder, count=2 * rows)
        samples = Samples(folder, scheduled(settings.splice.alpha, folder.number))
    else:
        trees = await _search(arm, actor, folder)
        samples = await revise(actor, trees, envs, settings.splice_spec, settings.train.objective)
    if first and (name == IMITATION or settings.compare.equal == "tokens"):
        if not stored:
            rows = rows_for_tokens(actor, samples, settings.train_spec, first.trained_tokens)
    elif stored and rows:
        _require_same_budget(folder, rows)
    steps = first.steps // first.epochs if first else None
    return await train(actor, samples, settings.train_spec, rows, steps)


def _require_same_budget(folder: Iteration, rows: int) -> None:
    trained_on = read_train_result(folder).sources["agent"]
    if trained_on != rows:
        raise UsageError(
            f"Cannot resume: {folder.adapter} was trained on {trained_on} rows, and the budget is now {rows}. Restore "
            "compare.rows and compare.arms, or choose another --out."
        )
