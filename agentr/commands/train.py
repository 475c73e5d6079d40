"""`agentr train`: train an adapter on a run's samples, a file or a Hub dataset."""

from collections import Counter
from pathlib import Path

from agentr.commands.adapters import adapter_before
from agentr.commands.forks import opened_for_stage, target_of
from agentr.commands.runs import (
    Config,
    Json,
    Overrides,
    data_inputs,
    newest_iteration,
    portable,
    run_for,
    settings_of,
    wanted_record,
)
from agentr.config import Train, load_settings, scheduled
from agentr.errors import UsageError
from agentr.runtime.policy import Model, open_policy
from agentr.runtime.run_tasks import refuse_corrected_tasks
from agentr.runtime.tracking import check_trackers, tracking
from agentr.stages.train import TrainingSet, train, train_adapter
from agentr.stages.values import Samples
from agentr.store.digests import content_digest
from agentr.store.origin import TRAINING_DATA
from agentr.store.record import public_settings, read_record
from agentr.store.repair import repair_adapter
from agentr.store.results import DIGESTS, read_train_result
from agentr.store.run import Iteration, Run
from agentr.store.samples import require_all_rows, rows_digest, warn_if_incomplete
from agentr.training.data import check_training_inputs, read_items
from agentr.types import FORMAT


async def run_train(source: str | Path, number: int | None, config: Config, overrides: Overrides) -> Json:
    run = Run(source)
    from_run = bool(run.iterations())
    settings = settings_of(run, config, overrides) if from_run else portable(load_settings(config, overrides))
    settings.require_model()
    check_trackers(settings.track)
    check_training_inputs(settings.train, warm_data=None)
    if from_run:
        iteration = newest_iteration(run, number, lambda it: it.samples.exists(), "samples", "splice")
        require_all_rows(iteration)
        warn_if_incomplete(iteration)
        if settings.out or not iteration.adapter.exists():
            await refuse_corrected_tasks({}, run)
        wanted = wanted_record(settings, {}, {}, run)
        run = target_of(run, settings.out)
    else:
        run = run_for(settings, f"train-{Path(source).stem}")
        wanted = wanted_record(settings, {}, _checked_file(str(source), settings.train, run), run)
        iteration = run.iteration(1)
    with (
        opened_for_stage(iteration, run, wanted, trains=True) as iteration,
        tracking(settings.track, public_settings(settings), run),
    ):
        repair_adapter(iteration)
        if iteration.adapter.exists():
            _require_same_rows(iteration, settings.train)
            return {"format": FORMAT, **_result(iteration)}
        async with open_policy(settings.actor, read_record(run).today) as policy:
            actor = Model(policy, adapter_before(iteration, settings.adapter))
            if from_run:
                alpha = scheduled(settings.splice.alpha, iteration.number)
                await train(actor, Samples(iteration, alpha), settings.train_spec)
            else:
                dropped: Counter[str] = Counter()
                data = TrainingSet(read_items(str(source), settings.train, dropped), dropped)
                await train_adapter(actor, data, settings.train_spec, iteration)
        return _result(iteration)


def _checked_file(file: str, settings: Train, run: Run) -> dict[str, str]:
    """Read every row, so that a bad one is found before any model loads, and return the file's digests."""
    sum(1 for _ in read_items(file, settings, Counter()))
    if run.config.exists() and TRAINING_DATA not in read_record(run).inputs:
        raise UsageError(f"--out {run.folder} already holds another run. Choose a new folder.")
    return {TRAINING_DATA: content_digest(file)} | data_inputs(TRAINING_DATA, file)


def _result(iteration: Iteration) -> Json:
    place = {"adapter": iteration.run.as_typed(iteration.adapter), "run": iteration.run.as_typed()}
    return read_train_result(iteration).as_json(*DIGESTS) | place


def _require_same_rows(iteration: Iteration, settings: Train) -> None:
    trained_on = read_train_result(iteration).rows_digest
    if trained_on and trained_on != rows_digest(iteration, settings):
        raise UsageError(
            f"The rows or the general data changed since {iteration.adapter} was trained. To train on them as they "
            "are now, add --out NEW_RUN."
        )
