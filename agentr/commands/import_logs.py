"""Make a run from logged episodes: a transcript of each, and samples, with no environment and no model.

`--json` holds these keys:

- `format`: the name of the log's format, or of several with commas between them.
- `episodes`, `good`, `revision`, `preference`: the episodes read, and the rows of each kind.
- `tasks`, `unrewarded`: the distinct tasks, and the episodes that have no reward.
- `scores`: names that `--reward` could take for those episodes.
- `masked_steps`, `masked_episodes`: the failed replies in good rows, and the rows that have one.
- `pairs`, `forks`: pairs of a success and a failure of one task; failures that part from a success at a reply.
- `dropped`, `changed`: episodes that gave no row, and changes to the others, by reason.
- `full_score`: the highest reward that the log could hold.
"""

import asyncio
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentr.commands.import_trees import DEFAULT_ENV, claim_run, imported_record
from agentr.config import Settings, scheduled
from agentr.errors import NothingToTrain, UsageError
from agentr.export.tally import listing
from agentr.files import sanitize
from agentr.importers.episodes import LogReader
from agentr.importers.fields import BadRow, SkippedRow
from agentr.importers.formats import NAMES, OWN
from agentr.importers.logs import Logged
from agentr.importers.rewards import RewardRange, Rewards
from agentr.importers.rows import read_rows
from agentr.revise.logged import ITERATION, NO_REWARD, LoggedRows
from agentr.revise.samples import identity
from agentr.seeds import digest
from agentr.store.imported import ImportedFiles, imported_files
from agentr.store.origin import IMPORTED_LOGS
from agentr.store.record import read_record, write_record
from agentr.store.run import Run
from agentr.store.secrets import remember_secrets
from agentr.store.transcripts import TRANSCRIPTS, read_transcripts
from agentr.trajectory import Trajectory
from agentr.types import Task

_TRANSCRIPT_KEYS = {"format", "env", "task", "start", "given", "outcome", "messages"}
_COUNTS = ("good", "revision", "preference", "masked_steps", "masked_episodes", "pairs", "forks")


def import_logs(
    source: str,
    out: str | Path,
    settings: Settings,
    env: str | None = None,
    errors: str | None = None,
    reward_range: RewardRange = (0.0, 1.0),
    reward: str | None = None,
    format: str | None = None,
) -> dict[str, Any]:
    """Write iteration 1 of `out`. A bad row stops it before any write. `errors` matches more failed results."""
    low, high = reward_range
    remember_secrets(settings.environments.key_variables, settings.environments.envs.values())
    reader = LogReader(errors=_pattern(errors), rewards=Rewards(reward, reward_range), format=_format(format))
    if settings.splice.style == "turn":
        raise UsageError("A log's agent has no action for a reflection turn. Leave splice.style at auto or inline.")
    least = scheduled(settings.splice.alpha, ITERATION)
    if settings.train.min_reward is not None:  # no episode that `agentr train` would leave out is good
        least = max(least, (settings.train.min_reward - low) / (high - low))
    run, counts, label = Run(out), reader.counts, sanitize(env or "").strip()
    with imported_files(run.folder) as files:
        for episode in _episodes(source, reader):
            files.add(_with_task(episode, label))
        if files.episodes:
            reader.rewards.require_use()
        rows = LoggedRows(files.load, files.write, least, settings.splice, settings.seed)
        tasks = asyncio.run(_add_tasks(rows, files))
        dropped = rows.dropped + counts.rows
        result: dict[str, Any] = {
            "format": ", ".join(reader.found),
            "episodes": files.episodes + counts.rows.total(),
            "tasks": tasks,
            **{name: rows.counts[name] for name in _COUNTS},
            "unrewarded": dropped[NO_REWARD],
            "scores": list(reader.rewards.names),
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
    if rows.counts["below_alpha"] and not rows.counts["successes"]:
        remedy = f" A success needs a reward of {low + least * (high - low):g} or more; see --alpha."
    raise NothingToTrain(
        f"{source} holds no success to train on ({listing(dropped)}).{remedy} Its episodes are stored in "
        f"{run.as_typed()}, for show, report and diagnose.",
        result,
    )


def _format(name: str | None) -> str | None:
    if name is not None and name.strip().lower() not in NAMES:
        raise UsageError(f"--format {name} is not known. Choose from {', '.join(NAMES)}.")
    return name and name.strip().lower()


def _episodes(source: str, reader: LogReader) -> Iterator[Trajectory]:
    place = Path(os.path.expanduser(source))  # noqa: PTH111  (never raises)
    path = place / TRANSCRIPTS if os.path.isdir(place) else place  # noqa: PTH112
    if reader.format != OWN and (reader.format or not _holds_transcripts(path)):
        yield from reader.episodes(source)
        return
    reader.found[OWN] = None
    for episode in read_transcripts(path):
        try:
            yield _as_log(episode, reader)
        except SkippedRow as reason:
            reader.counts.rows[str(reason)] += 1
        except BadRow as problem:
            raise UsageError(f"{path}, task {episode.task.id}: {problem}.") from None


def _holds_transcripts(path: Path) -> bool:
    if not os.path.isfile(path) or path.suffix != ".jsonl":  # noqa: PTH113  (never raises)
        return False
    first = next(read_rows(path), None)
    return first is not None and isinstance(first.value, dict) and first.value.keys() >= _TRANSCRIPT_KEYS


def _as_log(episode: Trajectory, reader: LogReader) -> Trajectory:
    """Take an evaluation's episode. The steps that were put in the actor's mouth are not trained."""
    if not episode.turns:
        raise SkippedRow("episode without a reply")
    outcome = episode.outcome
    if reader.rewards.given:
        outcome = reader.rewards.outcome(Logged(scores=dict(episode.measures)), episode.task.id)
    turns = tuple(
        replace(
            turn,
            valid=turn.valid and not (reader.errors and reader.errors.search(turn.observation.strip())),
            masked=turn.masked or step < episode.given,
        )
        for step, turn in enumerate(episode.turns)
    )
    return replace(episode, seed=None, turns=turns, outcome=outcome)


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
        metrics = dict(result)
        metrics["log_format"] = metrics.pop("format")  # on a stored line, `format` is that of the line itself
        run.record_metrics(ITERATION, "import", metrics)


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
