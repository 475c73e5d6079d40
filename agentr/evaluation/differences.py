"""The arms' means, their paired differences, and a plain account of which exceed the noise.

An interval comes from drawing both the seeds and the tasks again, 4,000 times. It is widened to Bonett and Price's
where that is wider, so that a few tasks prove nothing. With three seeds, the spread between seeds is itself known only
roughly.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentr.evaluation.measures import Z_95, mean_or_none, wilson_interval
from agentr.store.results import EvalResult
from agentr.trajectory import Start
from agentr.types import Task

REFERENCE = "agent-r"  # the arms whose lead is measured
GUIDED = "guided"
_DRAWS = 4000
_STARTS = {"score": Start.PLAIN, "recovery": Start.PLANTED, "revision_from_failure": Start.FROM_FAILURE}
_INTERVALS = {"score": "interval"}
Table = NDArray[np.float64]  # seeds by tasks, with NaN where an episode is missing
Seeds = Sequence[Mapping[str, Any]]


def bootstrap_interval(table: Table) -> list[float]:
    """Draw both the seeds and the tasks again for a 95% interval: training and the choice of tasks each add noise."""
    rng = np.random.default_rng(0)
    seeds, tasks = (rng.multinomial(size, np.full(size, 1 / size), _DRAWS) for size in table.shape)
    totals, counts = (((seeds @ part) * tasks).sum(axis=1) for part in (np.nan_to_num(table), ~np.isnan(table)))
    return [float(end) for end in np.percentile(totals[counts > 0] / counts[counts > 0], [2.5, 97.5])]


def _table(seeds: Seeds, start: Start, tasks: Sequence[Task]) -> Table:
    """Lay out the outcomes from one start. A task that an actor crashed is 0 for it, and so never wins."""
    rows = []
    for seed in seeds:
        own = _start_in(seed, start)
        played = {Task(each["env"], each["task"]): each.get(own) for each in seed["episodes"]}
        outcomes = {task: episode["outcome"] for task, episode in played.items() if episode}
        missing = set(tasks) - played.keys()
        if outcomes and len(missing) <= seed.get("failed_tasks", 0):  # or else it was given other tasks
            outcomes |= dict.fromkeys(missing, 0.0)
        rows.append([outcomes.get(task, np.nan) for task in tasks])
    return np.array(rows)


def _start_in(seed: Mapping[str, Any], start: Start) -> Start:
    """An agent's program has no planted episodes. Its recovery is measured from its real failures."""
    if start is Start.PLANTED and seed.get("recovery_tasks") and not any(each.get(start) for each in seed["episodes"]):
        return Start.FROM_FAILURE
    return start


def _level(table: Table) -> tuple[float | None, list[float] | None]:
    """Estimate the mean. Drawn again, outcomes that are all alike show no noise, so Wilson's interval is the least."""
    if np.isnan(table).all():
        return None, None
    mean = float(np.nanmean(table))
    low, high = bootstrap_interval(table)
    wilson_low, wilson_high = wilson_interval(mean, len(_task_means(table)))
    return mean, [min(low, wilson_low), max(high, wilson_high)]


def _difference(table: Table) -> tuple[float | None, list[float] | None]:
    """Estimate the mean lead. Bonett and Price's interval, which adds a task won and a task lost, is the least.

    Drawn again, the few tasks on which two arms differ would look like proof whenever they agree in sign.
    """
    if np.isnan(table).all():
        return None, None
    low, high = bootstrap_interval(table)
    padded = np.append(_task_means(table), [1.0, -1.0])
    centre, half = float(padded.mean()), float(Z_95 * padded.std() / np.sqrt(len(padded)))
    return float(np.nanmean(table)), [max(-1.0, min(centre - half, low)), min(1.0, max(centre + half, high))]


def _task_means(table: Table) -> Table:
    """Average over the seeds. They play the same tasks, so a task counts once however many there are."""
    return np.asarray(np.nanmean(table[:, ~np.isnan(table).all(axis=0)], axis=0))


def _arm(seeds: Seeds, tables: Mapping[str, Table]) -> dict[str, Any]:
    arm: dict[str, Any] = {
        key: mean_or_none(seed[key] for seed in seeds if key in seed) for key in ("rows", "steps", "trained_tokens")
    }
    arm["seeds"] = [{key: seed[key] for key in ("seed", "rows", "run")} for seed in seeds]
    for measure, table in tables.items():
        arm[measure], arm[_INTERVALS.get(measure, f"{measure}_interval")] = _level(table)
        for seed, row in zip(arm["seeds"], table, strict=True):
            seed[measure] = mean_or_none(row[~np.isnan(row)].tolist())
    return arm


def compare_arms(played: Mapping[str, Seeds]) -> dict[str, Any]:
    """Measure the lead of `agent-r`, and of `guided`, over the other arms, on the same seeds and tasks."""
    episodes = (each for seeds in played.values() for seed in seeds for each in seed["episodes"])
    tasks = sorted({Task(each["env"], each["task"]) for each in episodes})
    tables = {
        name: {measure: _table(seeds, start, tasks) for measure, start in _STARTS.items()}
        for name, seeds in played.items()
    }
    arms = {name: _arm(seeds, tables[name]) for name, seeds in played.items()}
    leads = [name for name in (REFERENCE, GUIDED) if name in played] or [list(played)[-1]]
    differences = []
    for lead, measure in product(leads, _STARTS):
        for other in (name for name in played if name not in leads[leads.index(lead) :]):
            mean, interval = _difference(tables[lead][measure] - tables[other][measure])
            if interval is not None:
                clear = interval[0] > 0 or interval[1] < 0
                pair = {"arm": lead, "baseline": other, "measure": measure}
                differences.append(pair | {"difference": mean, "interval": interval, "exceeds_noise": clear})
    summary = [sentence for lead in leads for sentence in _sentences(lead, differences)]
    if len(played[leads[0]]) == 1:
        summary.append("With one seed, the intervals leave out how much training varies from run to run.")
    return {"tasks": len(tasks), "arms": arms, "differences": differences, "summary": summary}


def compare_actors(ours: EvalResult, theirs: EvalResult, tasks: Sequence[Task]) -> dict[str, Any]:
    """Measure our lead over them, task by task."""
    own, other = [ours.as_json()], [theirs.as_json()]
    plain = _table(own, Start.PLAIN, tasks) - _table(other, Start.PLAIN, tasks)
    planted = _table(own, Start.PLANTED, tasks) - _table(other, Start.PLANTED, tasks)
    figures: dict[str, Any] = {"paired_tasks": int((~np.isnan(plain)).sum())}
    figures["difference"], figures["difference_interval"] = _difference(plain)
    figures["recovery_difference"], figures["recovery_difference_interval"] = _difference(planted)
    leads = dict(zip(tasks, plain[0], strict=True))
    figures["won"] = [{"env": task.env, "task": task.id} for task in tasks if leads[task] > 0]
    figures["lost"] = [{"env": task.env, "task": task.id} for task in tasks if leads[task] < 0]
    return figures


def _side(low: float, high: float) -> str:
    if low > 0:
        return "is above"
    if high < 0:
        return "is below"
    return "is within the noise of"


def _sentences(lead: str, differences: Sequence[Mapping[str, Any]]) -> list[str]:
    sentences = []
    for measure in _STARTS:
        sides: dict[str, list[str]] = {"is above": [], "is below": [], "is within the noise of": []}
        for each in (each for each in differences if (each["arm"], each["measure"]) == (lead, measure)):
            sides[_side(*each["interval"])].append(f"{each['baseline']} ({100 * each['difference']:+.0f} points)")
        parts = [f"{side} {', '.join(names)}" for side, names in sides.items() if names]
        if parts:
            sentences.append(f"In {measure.replace('_', ' ')}, {lead} {'; '.join(parts)}.")
    return sentences
