"""Make a run's samples from logged episodes, with no environment and no model.

`--json` holds these counts:

- `episodes`, `good`, `revision`, `preference`: the episodes read, and the rows of each kind.
- `masked_steps`, `masked_episodes`: the failed replies in good rows, and the rows that have one.
- `pairs`, `forks`: pairs of a success and a failure of one task; failures that part from a success at a reply.
- `dropped`, `changed`: episodes that gave no row, and changes to the others, by reason.
- `full_score`: what the rewards were divided by.

tau-bench's 200 GPT-4o airline episodes give 84 good rows, in 9 of which 13 failed calls are masked, and no revision,
because the simulated user words each episode differently. On one core of an AMD EPYC, importing them takes 1.5 s and 67
MB. Ten copies of them (33 MB) take 6.5 s and 114 MB, and `agentr show --json` on that file takes 16 s and 466 MB with
SmolLM2's tokenizer.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentr.commands.import_trees import DEFAULT_ENV, claim_run
from agentr.config import Settings, scheduled
from agentr.errors import NothingToTrain, UsageError
from agentr.export.tally import listing
from agentr.files import json_line, sanitize, staged
from agentr.importers.counts import ReadCounts
from agentr.importers.episodes import NO_REWARD, LoggedEpisode, read_episodes
from agentr.revise.logged import ITERATION, LoggedRows, LogSplicer, Scored
from agentr.revise.samples import Sample, identity
from agentr.seeds import digest
from agentr.store.origin import IMPORTED_LOGS
from agentr.store.run import Run


def import_logs(
    source: str, out: str | Path, settings: Settings, env: str | None = None, errors: str | None = None
) -> dict[str, Any]:
    """Write iteration 1 of `out`. A bad row stops it before any write. `errors` matches more failed results."""
    if settings.splice.style == "turn":
        raise UsageError("A log's agent has no action for a reflection turn. Leave splice.style at auto or inline.")
    counts = ReadCounts()
    episodes = list(read_episodes(source, counts, _pattern(errors)))
    tally = LoggedRows()
    tally.dropped += counts.rows
    tally.changed += counts.files + counts.changed
    read = len(episodes) + tally.dropped.total()
    if not episodes and tally.dropped[NO_REWARD]:
        raise UsageError(
            f"No episode of {source} has a reward. Give each a `reward` or `success` field, or train on all of them "
            "with agentr train."
        )
    full_score = max([1.0, *(episode.reward or 0 for episode in episodes)])
    rows = [
        row
        for place, own in _by_task(episodes, sanitize(env or "").strip()).items()
        for row in LogSplicer(*place, settings.splice, settings.seed, tally).rows(
            [_scored(episode, full_score, settings) for episode in own]
        )
    ]
    named = ("good", "revision", "preference", "masked_steps", "masked_episodes", "pairs", "forks")
    result: dict[str, Any] = {"episodes": read, **{name: tally.counts[name] for name in named}}
    result |= {"full_score": full_score, "dropped": dict(tally.dropped.most_common()), "changed": dict(+tally.changed)}
    if not tally.counts["good"]:
        raise NothingToTrain(
            f"{source} holds no success to train on ({listing(tally.dropped) or 'it has no rows'}). A success needs a "
            f"reward of {scheduled(settings.splice.alpha, ITERATION) * full_score:g} or more; see --alpha.",
            result,
        )
    run = Run(out)
    iteration = run.iteration(ITERATION)
    with run.locked():
        claim_run(run, {IMPORTED_LOGS: digest([(row.id, row.good_reward) for row in rows])}, settings)
        for path, samples in ((iteration.preferences, False), (iteration.samples, True)):
            if not path.exists():
                with staged(path) as temporary, temporary.open("wb") as stream:
                    stream.writelines(json_line(row.as_row()) for row in rows if isinstance(row, Sample) == samples)
        run.record_metrics(ITERATION, "import", result)
    return result | {"run": run.as_typed(), "samples": iteration.run.as_typed(iteration.samples)}


def _pattern(errors: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(errors) if errors else None
    except re.error as error:
        raise UsageError(f"--errors is not a regular expression: {error}.") from None


def _by_task(episodes: Sequence[LoggedEpisode], env: str) -> dict[tuple[str, str], list[LoggedEpisode]]:
    """Episodes that name no task belong together if they open alike."""
    tasks = defaultdict(list)
    for episode in episodes:
        task = episode.task or digest(identity(episode.opening))
        if env and episode.env not in ("", env):  # two environments may number their tasks alike
            task = f"{episode.env}/{task}"
        tasks[env or episode.env or DEFAULT_ENV, task].append(episode)
    return tasks


def _scored(episode: LoggedEpisode, full_score: float, settings: Settings) -> Scored:
    """The log's own word on success counts first. No episode that `agentr train` would leave out is good."""
    reward, floor = episode.reward, settings.train.min_reward
    if episode.success is False:
        return Scored(episode, 0.0, False)
    if reward is None:
        return Scored(episode, 1.0, True)
    outcome = max(0.0, reward / full_score)
    trainable = reward > 0 if floor is None else reward >= floor
    reached = bool(episode.success) or outcome >= scheduled(settings.splice.alpha, ITERATION)
    return Scored(episode, outcome, trainable and reached)
