"""`agentr compare`: the method beside its baselines. Each arm of each seed is an ordinary run in one folder.

These are held equal:

- The actor. For each seed, the warm start, its evaluation, its failures and the first iteration's trees are made once
  and copied to every arm. In later iterations each arm searches with its own actor, on the same tasks and budget.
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

from agentr.commands.runs import Config, Json, Overrides, run_for, searching_run
from agentr.commands.self_train import collect_samples, collect_trees
from agentr.config import QUICKSTART, Settings, load_settings
from agentr.errors import AgentRError, NothingToTrain, UsageError
from agentr.evaluation.arms import IMITATION, REFERENCE, START, arm_settings
from agentr.evaluation.differences import compare_arms
from agentr.files import copy_whole, write_json
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Policy
from agentr.runtime.roles import check_guide
from agentr.samplers.backends import check_backend
from agentr.stages.evaluate import evaluate_iteration
from agentr.stages.splice import judge_settings
from agentr.stages.train import rows_for_tokens, train
from agentr.stages.warm_start import more_demonstrations, wants_warm_start, warm_start
from agentr.store.failures import FAILURES
from agentr.store.record import with_setting
from agentr.store.results import TrainResult, read_eval_result, read_train_result
from agentr.store.run import Run
from agentr.versions import FORMAT

log = logging.getLogger(__name__)


async def run_compare(config: Config, overrides: Overrides) -> Json:
    if config is None and not {"env", "model"} & overrides.keys():
        config = QUICKSTART
        log.info("No --config, --env or --model: comparing on the quickstart's settings.")
    settings = load_settings(config, overrides)
    if settings.iters < 1:
        raise UsageError("compare needs --iters 1 or more.")
    arms = arm_settings(settings)
    if IMITATION in arms and not arms.keys() - {START, IMITATION}:
        raise UsageError("The arm imitation trains on as many tokens as another arm. Add agent-r to compare.arms.")
    for own in arms.values():
        check_backend(own.actor, adapters=True)
        judge_settings(own)
    stem = run_for(settings.model_copy(update={"out": None}), QUICKSTART if config == QUICKSTART else None).as_typed()
    home = Run(settings.out or f"{stem}-compare")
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
    result |= {
        "run": home.as_typed(),
        "failed_tasks": sum(s["failed_tasks"] for each in played.values() for s in each),
    }
    if result["failed_tasks"]:
        raise AgentRError(f"{result['failed_tasks']} tasks failed; see errors.jsonl in each arm's folder.", result)
    return result


async def _run_seed(home: Path, seed: int, settings: dict[str, Settings]) -> dict[str, dict[str, Any]]:
    """The reference arm goes first, since its rows set the others' training budget."""
    figures: dict[str, dict[str, Any]] = {}
    budgets: dict[int, TrainResult] = {}
    for name in sorted(settings, key=lambda name: (name != START, name != REFERENCE, name == IMITATION)):
        log.info("Seed %d, arm %s.", seed, name)
        out = home / f"seed-{seed}" / name
        own = settings[name].model_copy(update={"seed": seed, "out": str(out)})
        own = with_setting(own, "eval", "validate", False)  # an arm is judged by what its training gives
        async with searching_run(own, evaluates=True) as (own, run, policy, pools):
            if name == START:
                for arm in settings.values():
                    check_guide(pools, arm.guide, arm.splice, arm.teacher_spec)
                if IMITATION in settings:  # this says so now if nothing can demonstrate
                    wants_warm_start(pools, own.warm_start.model_copy(update={"demonstrations": 1}))
                await _start_arm(policy, pools, own, run)
            else:
                if not run.iteration(1).adapter.exists():
                    _copy_start(Run(out.with_name(START)), run, trees=name != IMITATION)
                await _train_arm(policy, pools, own, run, name, budgets)
        last = 0 if name == START else own.iters
        trained = [read_train_result(run.iteration(number)) for number in range(1, last + 1)]
        figures[name] = {
            "seed": seed,
            "run": out.relative_to(home).as_posix(),
            "rows": sum(each.sources.get("agent_distinct", each.sources["agent"]) for each in trained),
            "trained_tokens": sum(each.trained_tokens for each in trained),
            "steps": sum(each.steps for each in trained),
            "failed_tasks": sum(line.failed_tasks for line in run.read_metrics()),
            "episodes": read_eval_result(run.iteration(last)).as_json()["episodes"],
        }
    return figures


async def _start_arm(policy: Policy, pools: Environments, settings: Settings, run: Run) -> None:
    """The work that all arms share: the starting actor, its evaluation and failures, and its trees."""
    if wants_warm_start(pools, settings.warm_start):
        await warm_start(policy, pools, settings, run.iteration(0))
    await evaluate_iteration(policy, pools, settings, run.iteration(0))
    await collect_trees(policy, pools, settings, run.iteration(1))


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


async def _train_arm(
    policy: Policy, pools: Environments, settings: Settings, run: Run, name: str, budgets: dict[int, TrainResult]
) -> None:
    """`budgets` holds what the first arm trained on in each iteration."""
    for number in range(1, settings.iters + 1):
        iteration, first = run.iteration(number), budgets.get(number)
        by_tokens = first is not None and (name == IMITATION or settings.compare.equal == "tokens")
        rows = settings.compare.rows or (first.sources["agent"] if first else None)
        if not iteration.adapter.exists():
            if name == IMITATION and rows:  # twice the rows, in case demonstrations are short
                await more_demonstrations(policy, pools, settings, iteration, 2 * rows)
            else:
                await collect_trees(policy, pools, settings, iteration)
                await collect_samples(policy, pools, settings, iteration)
            try:
                if first and by_tokens:
                    rows = rows_for_tokens(policy, settings, iteration, first.trained_tokens)
                await train(policy, settings, iteration, rows=rows)
            except NothingToTrain as error:
                raise NothingToTrain(
                    f"Arm {name}, iteration {number}: {error} It would lose for lack of rows. Search more, in a "
                    "new --out, or leave it out of compare.arms."
                ) from None
        trained = read_train_result(iteration)
        budgets.setdefault(number, trained)
        if rows and not by_tokens and trained.sources["agent"] != rows:
            raise UsageError(
                f"Cannot resume: {iteration.adapter} was trained on {trained.sources['agent']} rows, and the budget is "
                f"now {rows}. Restore compare.rows and compare.arms, or choose another --out."
            )
    await evaluate_iteration(policy, pools, settings, iteration)
