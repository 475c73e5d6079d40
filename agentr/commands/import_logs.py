"""Make a run from logged episodes: a transcript of each, and samples, with no environment and no model.

`--json` holds these counts:

- `episodes`, `good`, `revision`, `preference`: the episodes read, and the rows of each kind.
- `tasks`, `unrewarded`: the distinct tasks, and the episodes that have no reward.
- `masked_steps`, `masked_episodes`: the failed replies in good rows, and the rows that have one.
- `pairs`, `forks`: pairs of a success and a failure of one task; failures that part from a success at a reply.
- `dropped`, `changed`: episodes that gave no row, and changes to the others, by reason.
- `full_score`: the highest reward that the log could hold.
"""

import asyncio
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentr.commands.import_trees import DEFAULT_ENV, claim_run, imported_record
from agentr.config import Settings, scheduled
from agentr.errors import NothingToTrain, UsageError
from agentr.export.tally import listing
from agentr.files import sanitize
from agentr.importers.counts import ReadCounts
from agentr.importers.episodes import RewardRange, read_episodes
from agentr.revise.logged import ITERATION, NO_REWARD, LoggedRows
from agentr.revise.samples import identity
from agentr.seeds import digest
from agentr.store.imported import ImportedFiles, imported_files
from agentr.store.origin import IMPORTED_LOGS
from agentr.store.record import read_record, write_record
from agentr.store.run import Run
from agentr.trajectory import Trajectory
from agentr.types import Task

_COUNTS = ("good", "revision", "preference", "masked_steps", "masked_episodes", "pairs", "forks")


def import_logs(
    source: str,
    out: str | Path,
    settings: Settings,
    env: str | None = None,
    errors: str | None = None,
    reward_range: RewardRange = (0.0, 1.0),
) -> dict[str, Any]:
    """Write iteration 1 of `out`. A bad row stops it before any write. `errors` matches more failed results."""
    low, high = reward_range
    if not 0 < high - low < math.inf:
        raise UsageError(f"--reward-range takes two finite numbers, low and then high, not {low:g} {high:g}.")
    if settings.splice.style == "turn":
        raise UsageError("A log's agent has no action for a reflection turn. Leave splice.style at auto or inline.")
    least = scheduled(settings.splice.alpha, ITERATION)
    if settings.train.min_reward is not None:  # no episode that `agentr train` would leave out is good
        least = max(least, (settings.train.min_reward - low) / (high - low))
    run, counts, label = Run(out), ReadCounts(), sanitize(env or "").strip()
    with imported_files(run.folder) as files:
        for episode in read_episodes(source, counts, _pattern(errors), reward_range):
            files.add(_with_task(episode, label))
        rows = LoggedRows(files.load, files.write, least, settings.splice, settings.seed)
        tasks = asyncio.run(_add_tasks(rows, files))
        dropped = rows.dropped + counts.rows
        result: dict[str, Any] = {
            "episodes": files.episodes + counts.rows.total(),
            "tasks": tasks,
            **{name: rows.counts[name] for name in _COUNTS},
            "unrewarded": dropped[NO_REWARD],
            "full_score": high,
            "dropped": dict(dropped.most_common()),
            "changed": dict(counts.files + counts.changed),
        }
        if not files.episodes:
            raise NothingToTrain(
                f"{source} holds no episode to import ({listing(dropped) or 'it has no rows'}).", result
            )
        _store(run, files, settings, result)
    result |= {"run": run.as_typed(), "samples": None}
    if result["good"]:
        return result | {"samples": run.as_typed(run.iteration(ITERATION).samples)}
    if result["unrewarded"] == files.episodes:
        return result
    remedy = ""
    if not rows.counts["successes"]:
        remedy = f" A success needs a reward of {low + least * (high - low):g} or more; see --alpha."
    raise NothingToTrain(
        f"{source} holds no success to train on ({listing(dropped)}).{remedy} Its episodes are stored in "
        f"{run.as_typed()}, for show, report and diagnose.",
        result,
    )


async def _add_tasks(rows: LoggedRows, files: ImportedFiles) -> int:
    tasks = 0
    for entries in files.tasks():
        await rows.add_task(entries)
        tasks += 1
    return tasks


def _store(run: Run, files: ImportedFiles, settings: Settings, result: dict[str, Any]) -> None:
    """Fill the run. An import of the same episodes that gave no rows is replaced, so that a reward can be added."""
    said, whole = files.fingerprint
    fingerprint, iteration = {IMPORTED_LOGS: f"{said}:{whole}"}, run.iteration(ITERATION)
    with run.locked():
        if run.config.exists() and not iteration.samples.exists():
            record = read_record(run)
            if str(record.inputs.get(IMPORTED_LOGS)).startswith(f"{said}:"):
                write_record(run, imported_record(fingerprint, settings))
        claim_run(run, fingerprint, settings)
        if not iteration.samples.exists():
            files.move_to(iteration)
        run.record_metrics(ITERATION, "import", result)


def _pattern(errors: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(errors) if errors else None
    except re.error as error:
        raise UsageError(f"--errors is not a regular expression: {error}.") from None


def _with_task(episode: Trajectory, env: str) -> Trajectory:
    """Name an episode's task. Those that name none belong together if they open alike."""
    id = episode.task.id or digest(identity(episode.opening))
    if env and episode.task.env not in ("", env):  # two environments may number their tasks alike
        id = f"{episode.task.env}/{id}"
    return replace(episode, task=Task(env or episode.task.env or DEFAULT_ENV, id))
