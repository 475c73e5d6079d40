"""`agentr compare`: the method beside its baselines. Each arm of each seed is an ordinary run in one folder."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentr.commands.method import Config, Overrides, Result
from agentr.commands.runs import run_for, searching_run
from agentr.commands.self_train import gather_samples
from agentr.config import QUICKSTART, Settings, load_settings
from agentr.errors import AgentRError, NothingToTrain, UsageError
from agentr.evaluation.arms import REFERENCE, START, arm_settings
from agentr.evaluation.differences import compare_arms
from agentr.files import copy_whole, write_json
from agentr.runtime.session import Session
from agentr.samplers.backends import check_backend
from agentr.stages.evaluate import evaluate_iteration, limit_failures
from agentr.stages.search import search_iteration
from agentr.stages.splice import judge_settings
from agentr.stages.train import train_iteration
from agentr.stages.warm_start import wants_warm_start, warm_start
from agentr.store.failures import FAILURES
from agentr.store.run import Iteration, Run, read_log
from agentr.versions import FORMAT, read_stored

log = logging.getLogger(__name__)


@dataclass
class _Arm:
    name: str
    session: Session
    run: Run


async def compare(config: Config, overrides: Overrides) -> Result:
    if config is None and not {"env", "model"} & overrides.keys():
        config = QUICKSTART
        log.info("No --config, --env or --model: comparing on the quickstart's settings.")
    settings = load_settings(config, overrides)
    if settings.iters < 1:
        raise UsageError("compare needs --iters 1 or more.")
    arms = arm_settings(settings)
    for own in arms.values():
        check_backend(own, adapters=True)
        judge_settings(own)
    stem = run_for(settings.model_copy(update={"out": None}), QUICKSTART if config == QUICKSTART else None).folder
    home = Run(settings.out or f"{stem}-compare")
    if home.config.exists():
        raise UsageError(f"--out {home.folder} holds a run, not a comparison. Choose a new folder.")
    seeds = list(range(settings.seed, settings.seed + settings.compare.seeds))
    listed = list(dict.fromkeys(settings.compare.arms))
    played: dict[str, list[dict[str, Any]]] = {name: [] for name in listed}
    with home.locked():
        for seed in seeds:
            for name, figures in (await _play_seed(home.folder, seed, arms)).items():
                played.get(name, []).append(figures)
            done = seeds[: seeds.index(seed) + 1]
            result = {"seeds": done, "split": settings.eval.split, "iters": settings.iters} | compare_arms(played)
            write_json(home.folder / "compare.json", {"format": FORMAT, **result}, indent=True)
    result |= {
        "run": str(home.folder),
        "failed_tasks": sum(s["failed_tasks"] for each in played.values() for s in each),
    }
    if result["failed_tasks"]:
        raise AgentRError(f"{result['failed_tasks']} tasks failed; see errors.jsonl in each arm's folder.", result)
    return result


async def _play_seed(home: Path, seed: int, settings: dict[str, Settings]) -> dict[str, dict[str, Any]]:
    """The reference arm goes first, since its rows set the others' training budget."""
    figures: dict[str, dict[str, Any]] = {}
    budgets: dict[int, int] = {}
    for name in sorted(settings, key=lambda name: (name != START, name != REFERENCE)):
        log.info("Seed %d, arm %s.", seed, name)
        out = home / f"seed-{seed}" / name
        own = settings[name].model_copy(update={"seed": seed, "out": str(out)})
        async with searching_run(own, evaluates=True) as (session, run):
            arm = _Arm(name, session, run)
            last = await (_begin(arm) if name == START else _improve(arm, Run(out.with_name(START)), budgets))
        trained = [read_stored(it.train_report) for it in arm.run.iterations() if 0 < it.number <= last.number]
        evaluation = read_stored(last.evaluation)
        figures[name] = {
            "seed": seed,
            "run": out.relative_to(home).as_posix(),
            "rows": sum(report["sources"]["agent_distinct"] for report in trained),
            "steps": sum(report["steps"] for report in trained),
            "failed_tasks": sum(line.get("failed_tasks", 0) for line in read_log(arm.run.metrics)),
            "episodes": evaluation["episodes"],
        }
    return figures


async def _begin(arm: _Arm) -> Iteration:
    """The work that all arms share: the starting actor, its evaluation and failures, and its trees."""
    session, run = arm.session, arm.run
    if wants_warm_start(session):
        await warm_start(session, run.iteration(0))
    await evaluate_iteration(session, run, run.iteration(0))
    searched = await search_iteration(session, run.iteration(1))
    limit_failures(session, run, searched, searched["trees"] + searched["failed_tasks"])
    return run.iteration(0)


def _share(start: Run, run: Run) -> None:
    zero, first = start.iteration(0), start.iteration(1)
    paths = (zero.adapter, zero.train_report, zero.evaluation, start.folder / FAILURES)
    for path in (*paths, *first.tree_paths()):
        copy = run.folder / path.relative_to(start.folder)
        if path.exists() and not copy.exists():
            copy_whole(path, copy)
    for line in read_log(start.metrics):
        values = {key: value for key, value in line.items() if key not in ("format", "iteration", "stage")}
        run.record_metrics(line["iteration"], line["stage"], values)


async def _improve(arm: _Arm, start: Run, budgets: dict[int, int]) -> Iteration:
    session, run, settings = arm.session, arm.run, arm.session.settings
    if not run.iteration(1).adapter.exists():
        _share(start, run)
    for number in range(1, settings.iters + 1):
        iteration, budget = run.iteration(number), settings.compare.rows or budgets.get(number)
        if not iteration.adapter.exists():
            await gather_samples(session, run, iteration)
            try:
                await train_iteration(session, iteration, rows=budget)
            except NothingToTrain as error:
                raise NothingToTrain(
                    f"Arm {arm.name}, iteration {number}: {error} It would lose for lack of rows. Search more, in a "
                    "new --out, or leave it out of compare.arms."
                ) from None
        rows = read_stored(iteration.train_report)["sources"]["agent"]
        if rows != budgets.setdefault(number, budget or rows):
            raise UsageError(
                f"Cannot resume: {iteration.adapter} was trained on {rows} rows, and the budget is now {budget}. "
                "Restore compare.rows and compare.arms, or choose another --out."
            )
    await evaluate_iteration(session, run, iteration)
    return iteration
