"""`agentr train`: train an adapter on a run's samples, a file or a Hub dataset."""

from collections import Counter
from pathlib import Path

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
from agentr.config import Settings, load_settings, scheduled
from agentr.errors import UsageError
from agentr.runtime.adapters import adapter_before, given_adapter
from agentr.runtime.policy import Model, open_policy
from agentr.runtime.tracking import check_trackers, tracking
from agentr.stages.train import TrainingSet, train, train_adapter
from agentr.stages.values import Samples
from agentr.store.best import warn_unless_best
from agentr.store.digests import content_digest
from agentr.store.record import read_record, with_setting
from agentr.store.repair import repair_adapter
from agentr.store.results import DIGESTS, read_train_result
from agentr.store.run import Iteration, Run
from agentr.store.samples import require_all_rows, rows_digest, warn_if_incomplete
from agentr.training.data import check_training_inputs, read_items
from agentr.types import FORMAT


async def run_train(source: str | Path, number: int | None, config: Config, overrides: Overrides) -> Json:
    run, file, inputs = Run(source), None, {}
    from_run = bool(run.iterations())
    settings = settings_of(run, config, overrides) if from_run else portable(load_settings(config, overrides))
    settings.require_model()
    check_trackers(settings)
    check_training_inputs(with_setting(settings, "warm_start", "data", None) if from_run else settings)
    given_adapter(settings)
    if settings.adapter:
        warn_unless_best(Run(settings.adapter))
    if from_run:
        iteration = newest_iteration(run, number, lambda it: it.samples.exists(), "samples", "splice")
        require_all_rows(iteration)
        warn_if_incomplete(iteration)
        run = target_of(run, settings.out)
    else:
        file = str(source)
        sum(1 for _ in read_items(file, settings.train, Counter()))  # a bad row is found before any model loads
        run, inputs = run_for(settings, f"train-{Path(file).stem}"), {"training data": content_digest(file)}
        if run.config.exists() and "training data" not in read_record(run).inputs:
            raise UsageError(f"--out {run.folder} already holds another run. Choose a new folder.")
        iteration, inputs = run.iteration(1), inputs | data_inputs("training data", file)
    wanted = wanted_record(settings, {}, inputs)
    with opened_for_stage(iteration, run, wanted, trains=True) as iteration, tracking(settings, run):
        repair_adapter(iteration)
        stored = iteration.adapter.exists()
        if stored:
            _require_same_rows(iteration, settings)
        async with open_policy(settings.actor, read_record(run).today) as policy:
            actor = Model(policy, adapter_before(iteration, settings))
            if not file:
                await train(
                    actor, Samples(iteration, scheduled(settings.splice.alpha, iteration.number)), settings.train_spec
                )
            elif not stored:
                dropped: Counter[str] = Counter()
                data = TrainingSet(read_items(file, settings.train, dropped), dropped)
                await train_adapter(actor, data, settings.train_spec, iteration)
        trained = read_train_result(iteration)
    result = trained.as_json(*DIGESTS) | {"adapter": iteration.run.as_typed(iteration.adapter), "run": run.as_typed()}
    return {"format": FORMAT, **result} if stored else result


def _require_same_rows(iteration: Iteration, settings: Settings) -> None:
    trained_on = read_train_result(iteration).rows_digest
    if trained_on and trained_on != rows_digest(iteration, settings.train):
        raise UsageError(
            f"The rows or the general data changed since {iteration.adapter} was trained. To train on them as they "
            "are now, add --out NEW_RUN."
        )
