"""Make a run's samples from logged episodes, with no environment and no model.

`--json` holds these counts:

- `episodes`, `good`, `revision`, `preference`: the episodes read, and the rows of each kind.
- `masked_steps`, `masked_episodes`: the failed replies in good rows, and the rows that have one.
- `pairs`, `forks`: pairs of a success and a failure of one task; failures that part from a success at a reply.
- `dropped`, `changed`: episodes that gave no row, and changes to the others, by reason.
- `full_score`: the highest reward that the log could hold.
"""

import asyncio
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentr.commands.import_trees import DEFAULT_ENV, claim_run
from agentr.config import Settings, scheduled
from agentr.errors import NothingToTrain, UsageError
from agentr.export.tally import listing
from agentr.files import json_line, sanitize, staged
from agentr.importers.counts import ReadCounts
from agentr.importers.episodes import NO_REWARD, RewardRange, read_episodes
from agentr.revise.logged import ITERATION, logged_rows
from agentr.revise.samples import identity
from agentr.seeds import digest
from agentr.store.origin import IMPORTED_LOGS
from agentr.store.run import Run
from agentr.trajectory import Trajectory
from agentr.types import Task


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
    counts = ReadCounts()
    tasks = _by_task(read_episodes(source, counts, _pattern(errors), reward_range), sanitize(env or "").strip())
    if not tasks and counts.rows[NO_REWARD]:
        raise UsageError(
            f"No episode of {source} has a reward. Give each a `reward` or `success` field, or train on all of them "
            "with agentr train."
        )
    least = scheduled(settings.splice.alpha, ITERATION)
    if settings.train.min_reward is not None:  # no episode that `agentr train` would leave out is good
        least = max(least, (settings.train.min_reward - low) / (high - low))
    rows = asyncio.run(logged_rows(tasks, least, settings.splice, settings.seed))
    kinds, dropped = Counter(sample.kind for sample in rows.samples), rows.dropped + counts.rows
    result: dict[str, Any] = {
        "episodes": sum(map(len, tasks)) + counts.rows.total(),
        "good": kinds["good"],
        "revision": kinds["revision"],
        "preference": len(rows.preferences),
        **{name: rows.counts[name] for name in ("masked_steps", "masked_episodes", "pairs", "forks")},
        "full_score": high,
        "dropped": dict(dropped.most_common()),
        "changed": dict(counts.files + counts.changed),
    }
    if not kinds["good"]:
        raise NothingToTrain(
            f"{source} holds no success to train on ({listing(dropped) or 'it has no rows'}). A success needs a "
            f"reward of {low + least * (high - low):g} or more; see --alpha.",
            result,
        )
    run = Run(out)
    iteration = run.iteration(ITERATION)
    with run.locked():
        claim_run(run, {IMPORTED_LOGS: digest([(row.id, row.good_reward) for row in rows.samples])}, settings)
        for path, own in ((iteration.preferences, rows.preferences), (iteration.samples, rows.samples)):
            if not path.exists():
                with staged(path) as temporary, temporary.open("wb") as stream:
                    stream.writelines(json_line(row.as_row()) for row in own)
        run.record_metrics(ITERATION, "import", result)
    return result | {"run": run.as_typed(), "samples": iteration.run.as_typed(iteration.samples)}


def _pattern(errors: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(errors) if errors else None
    except re.error as error:
        raise UsageError(f"--errors is not a regular expression: {error}.") from None


def _by_task(episodes: Iterable[Trajectory], env: str) -> list[list[Trajectory]]:
    """Group the episodes by task. Those that name none belong together if they open alike."""
    tasks = defaultdict(list)
    for episode in episodes:
        id = episode.task.id or digest(identity(episode.opening))
        if env and episode.task.env not in ("", env):  # two environments may number their tasks alike
            id = f"{episode.task.env}/{id}"
        task = Task(env or episode.task.env or DEFAULT_ENV, id)
        tasks[task].append(replace(episode, task=task))
    return list(tasks.values())
