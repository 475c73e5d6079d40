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

from agentr.evaluation.arms import GUIDED, REFERENCE
from agentr.evaluation.measures import Z_95, mean_or_none, wilson_interval

_DRAWS = 4000
_KINDS = {"score": "plain", "recovery": "planted", "revision_from_failure": "from_failure"}
_INTERVALS = {"score": "interval"}
Table = NDArray[np.float64]  # seeds by tasks, with NaN where an episode is missing
Seeds = Sequence[Mapping[str, Any]]


def bootstrap_interval(table: Table) -> list[float]:
    """95%, from drawing both the seeds and the tasks again: training and the choice of tasks each add noise."""
    rng = np.random.default_rng(0)
    seeds, tasks = (rng.multinomial(size, np.full(size, 1 / size), _DRAWS) for size in table.shape)
    totals, counts = (((seeds @ part) * tasks).sum(axis=1) for part in (np.nan_to_num(table), ~np.isnan(table)))
    return [float(end) for end in np.percentile(totals[counts > 0] / counts[counts > 0], [2.5, 97.5])]


def _table(seeds: Seeds, kind: str, tasks: Sequence[tuple[str, str]]) -> Table:
    outcomes = [{(e["env"], e["task"]): e[kind]["outcome"] for e in seed["episodes"] if e.get(kind)} for seed in seeds]
    return np.array([[found.get(task, np.nan) for task in tasks] for found in outcomes])


def _estimate(table: Table) -> tuple[float | None, list[float] | None]:
    return (None, None) if np.isnan(table).all() else (float(np.nanmean(table)), bootstrap_interval(table))


def _level(table: Table) -> tuple[float | None, list[float] | None]:
    """Never narrower than Wilson's interval: drawn again, outcomes that are all alike would show no noise."""
    mean, interval = _estimate(table)
    if mean is None or interval is None:
        return None, None
    low, high = wilson_interval(mean, len(_task_means(table)))
    return mean, [min(low, interval[0]), max(high, interval[1])]


def _difference(table: Table) -> tuple[float | None, list[float] | None]:
    """Never narrower than Bonett and Price's interval, which adds a task won and a task lost.

    Drawn again, the few tasks on which two arms differ would look like proof whenever they agree in sign.
    """
    mean, interval = _estimate(table)
    if mean is None or interval is None:
        return None, None
    padded = np.append(_task_means(table), [1.0, -1.0])
    centre, half = float(padded.mean()), float(Z_95 * padded.std() / np.sqrt(len(padded)))
    return mean, [max(-1.0, min(centre - half, interval[0])), min(1.0, max(centre + half, interval[1]))]


def _task_means(table: Table) -> Table:
    """Seeds play the same tasks, so a task counts once however many seeds there are."""
    return np.asarray(np.nanmean(table[:, ~np.isnan(table).all(axis=0)], axis=0))


def _mean(row: Table) -> float | None:
    return mean_or_none(row[~np.isnan(row)].tolist())


def compare_arms(played: Mapping[str, Seeds]) -> dict[str, Any]:
    """Differences are the lead of `agent-r`, and of `guided`, over the other arms, on the same seeds and tasks."""
    tasks = sorted({(e["env"], e["task"]) for seeds in played.values() for seed in seeds for e in seed["episodes"]})
    tables = {name: {m: _table(seeds, kind, tasks) for m, kind in _KINDS.items()} for name, seeds in played.items()}
    arms: dict[str, dict[str, Any]] = {}
    for name, seeds in played.items():
        arm = arms[name] = {key: mean_or_none(seed[key] for seed in seeds) for key in ("rows", "steps")}
        arm["trained_tokens"] = mean_or_none(seed["trained_tokens"] for seed in seeds if "trained_tokens" in seed)
        for measure, table in tables[name].items():
            arm[measure], arm[_INTERVALS.get(measure, f"{measure}_interval")] = _level(table)
        arm["seeds"] = [
            {key: seed[key] for key in ("seed", "rows", "run")} | {m: _mean(t[row]) for m, t in tables[name].items()}
            for row, seed in enumerate(seeds)
        ]
    leads = [name for name in (REFERENCE, GUIDED) if name in played] or [list(played)[-1]]
    differences = []
    for lead, measure in product(leads, _KINDS):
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


def compare_actors(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Our lead over them, task by task. Each is an evaluation with its episodes."""
    tasks = [(each["env"], each["task"]) for each in ours["episodes"]]
    leads = {kind: _table([ours], kind, tasks) - _table([theirs], kind, tasks) for kind in ("plain", "planted")}
    figures: dict[str, Any] = {"paired_tasks": int((~np.isnan(leads["plain"])).sum())}
    for key, kind in (("difference", "plain"), ("recovery_difference", "planted")):
        figures[key], figures[f"{key}_interval"] = _difference(leads[kind])
    for key, sign in (("won", 1), ("lost", -1)):
        ahead = (task for task, lead in zip(tasks, leads["plain"][0], strict=True) if sign * lead > 0)
        figures[key] = [{"env": env, "task": task} for env, task in ahead]
    return figures


def _sentences(lead: str, differences: Sequence[Mapping[str, Any]]) -> list[str]:
    sentences = []
    for measure in _KINDS:
        sides: dict[str, list[str]] = {"is above": [], "is below": [], "is within the noise of": []}
        for each in (each for each in differences if (each["arm"], each["measure"]) == (lead, measure)):
            side = "is above" if each["difference"] > 0 else "is below"
            sides[side if each["exceeds_noise"] else "is within the noise of"].append(
                f"{each['baseline']} ({100 * each['difference']:+.0f} points)"
            )
        if parts := [f"{side} {', '.join(names)}" for side, names in sides.items() if names]:
            sentences.append(f"In {measure.replace('_', ' ')}, {lead} {'; '.join(parts)}.")
    return sentences
