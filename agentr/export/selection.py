"""Which stored rows an export takes: runs merged, filters applied, duplicates removed, tasks held out.

A row that equals an earlier one in kind, task, iteration and messages is a duplicate. `--replay` filters only
revisions, and verdict rows pass `--min-reward`. Adding tasks can move one across the validation split. General rows are
drawn evenly from their source, are repeated only if it is too small, and never enter the validation split.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from agentr.errors import UsageError
from agentr.export.request import ROW_FORMATS, WEIGHT_FORMATS, Request
from agentr.export.sorted_set import SortedSet
from agentr.export.tally import Tally
from agentr.model.source import adapter_config
from agentr.revise.samples import Preference, Sample
from agentr.seeds import digest
from agentr.store.adapters import whole_adapter
from agentr.store.best import LAST, named_iteration
from agentr.store.record import Record, read_record
from agentr.store.rl import RlFolder
from agentr.store.run import Iteration, Run
from agentr.store.samples import read_preferences, read_samples, require_all_rows

StoredRow = Sample | Preference


@dataclass(frozen=True)
class Source:
    run: Run
    record: Record
    iterations: list[Iteration]  # those asked for


def open_sources(request: Request) -> list[Source]:
    runs = [Run(folder) for folder in request.runs]
    records = [read_record(run) for run in runs]
    present = {iteration.number for run in runs for iteration in run.iterations()}
    numbers = {each for each in request.iterations if isinstance(each, int)}
    absent = numbers - present
    if absent:
        known = ", ".join(map(str, sorted(present))) or "none"
        raise UsageError(f"--iteration {min(absent)} is in no run given. Iterations present: {known}.")
    sources = []
    for run, record in zip(runs, records, strict=True):
        best = _named(run, request)
        wanted = (numbers | {iteration.number for iteration in best}) or present
        # The best step of an RL run takes the place of its last, even while the run has no result yet.
        known_here = {iteration.number: iteration for iteration in [*run.iterations(), *best]}
        chosen = [known_here[number] for number in sorted(known_here.keys() & wanted)]
        if request.format in WEIGHT_FORMATS:
            _check_adapter(run, chosen, request)
        elif request.format in ROW_FORMATS:
            for iteration in chosen:
                require_all_rows(iteration)
        sources.append(Source(run, record, chosen))
    return sources


def _named(run: Run, request: Request) -> list[Iteration]:
    """Find the iterations that `best` and `last` name. Weights are the run's best, unless others are asked for."""
    weights = request.format in WEIGHT_FORMATS
    if weights and not request.iterations:
        return [named_iteration(run)]
    names = [name for name in request.iterations if isinstance(name, str)]
    found = [named_iteration(run, name) for name in names if weights or name != LAST]
    if LAST in names and not weights:  # its rows may not have been trained yet
        found += [each for each in run.iterations() if each.samples.exists() or each.tree_paths()][-1:]
    return found


def _check_adapter(run: Run, chosen: Sequence[Iteration], request: Request) -> None:
    trained = [iteration.adapter for iteration in chosen if iteration.adapter.is_dir()]
    if trained:
        adapter_config(trained[-1])
        whole_adapter(trained[-1])
        return
    has_trained = any(each.adapter.is_dir() for each in run.iterations()) or RlFolder(run).best_step()
    if has_trained and not any(isinstance(each, int) for each in request.iterations):
        raise UsageError(
            f"The best of {run.folder} is the starting model: no adapter did as well as the model that it started "
            "from, so nothing is exported. Use that model. To export the newest all the same: --iteration last."
        )


def kind_of(row: StoredRow) -> str:
    return row.kind if isinstance(row, Sample) else "preference"


def refuse_unknown_envs(request: Request, present: set[str]) -> None:
    absent = set(request.envs) - present
    if present and absent:
        raise UsageError(f"--env {min(absent)} is in no run given. Present: {', '.join(sorted(present))}.")


def selected_rows(sources: Sequence[Source], request: Request, tally: Tally) -> Iterator[tuple[Iteration, StoredRow]]:
    kinds = set(request.wanted_kinds)
    envs = set()
    with closing(SortedSet()) as seen:
        for iteration, row in _stored(sources, samples=kinds != {"preference"}, pairs="preference" in kinds):
            envs.add(row.env)
            option = _excluded_by(row, request)
            if option:
                tally.filtered[option] += 1
            elif not seen.add(row.id):
                tally.dropped["duplicate"] += 1
            else:
                yield iteration, row
    refuse_unknown_envs(request, envs)


def _stored(sources: Sequence[Source], *, samples: bool, pairs: bool) -> Iterator[tuple[Iteration, StoredRow]]:
    for source in sources:
        for iteration in source.iterations:
            # A warm start's rows are demonstrations, not the run's own work, so they go only when asked for alone.
            if samples and iteration.samples.exists() and (iteration.number or len(source.iterations) == 1):
                yield from ((iteration, row) for row in read_samples(iteration.samples))
            if pairs and iteration.preferences.exists():
                yield from ((iteration, row) for row in read_preferences(iteration.preferences))


def _excluded_by(row: StoredRow, request: Request) -> str | None:
    """Name the option that filters a row out. A row with no replay status or no reward passes that filter."""
    if request.envs and row.env not in request.envs:
        return "--env"
    if kind_of(row) not in request.wanted_kinds:
        return "--kind"
    if request.replay and isinstance(row, Sample) and row.kind == "revision" and row.replay not in request.replay:
        return "--replay"
    if request.min_reward is not None and row.good_reward is not None and row.good_reward < request.min_reward:
        return "--min-reward"
    return None


def split_by_task(sources: Sequence[Source], request: Request, seed: int) -> Callable[[StoredRow], str]:
    """Hold out the tasks whose digests sort first.

    Rows of every kind count, so that exports of the same runs for SFT and for DPO hold out the same tasks.
    """
    if not request.validation:
        return lambda row: "train"

    def key(row: StoredRow) -> str:
        relabelled_from = row.relabelled_from if isinstance(row, Sample) else None
        return digest("validation", seed, row.env, relabelled_from or row.task)

    with closing(SortedSet()) as tasks:
        for _, row in _stored(sources, samples=True, pairs=True):
            if not request.envs or row.env in request.envs:
                tasks.add(key(row))
        count = len(tasks)
        if count == 0:
            return lambda row: "train"
        if count == 1:
            raise UsageError("--validation holds out whole tasks, and these rows come from one task. Leave it out.")
        first_kept = tasks.at_rank(min(max(round(request.validation * count), 1), count - 1))
    return lambda row: "validation" if key(row) < first_kept else "train"
