"""`agentr train`: train an adapter on a run's samples, a file or a Hub dataset."""

from collections import Counter
from pathlib import Path

from agentr.commands.runs import (
    Config,
    Json,
    Overrides,
    fork_run,
    newest_iteration,
    portable,
    record_settings,
    run_for,
    settings_of,
)
from agentr.config import load_settings
from agentr.errors import UsageError
from agentr.runtime.adapters import given_adapter
from agentr.runtime.policy import open_policy
from agentr.runtime.tracking import check_trackers, tracking
from agentr.stages.train import train
from agentr.store.record import content_digest, read_record
from agentr.store.run import Run
from agentr.store.samples import warn_if_incomplete
from agentr.training.data import check_training_inputs, read_items
from agentr.versions import FORMAT


async def run_train(source: str | Path, number: int | None, config: Config, overrides: Overrides) -> Json:
    run, file, inputs = Run(source), None, {}
    from_run = bool(run.iterations())
    settings = settings_of(run, config, overrides) if from_run else portable(load_settings(config, overrides))
    settings.require_model()
    check_trackers(settings)
    check_training_inputs(settings)
    given_adapter(settings)
    if from_run:
        iteration = newest_iteration(run, number, lambda it: it.samples.exists(), "samples", "splice")
        warn_if_incomplete(iteration)
        run, number = fork_run(run, iteration, settings.out, samples=True), iteration.number
    else:
        file, number = str(source), 1
        sum(1 for _ in read_items(file, settings.train, Counter()))  # a bad row is found before any model loads
        run, inputs = run_for(settings, f"train-{Path(file).stem}"), {"training data": content_digest(file)}
        if run.config.exists() and "training data" not in read_record(run).inputs:
            raise UsageError(f"--out {run.folder} already holds another run. Choose a new folder.")
    iteration = run.iteration(number)
    with run.locked(), tracking(settings, run):
        stored = iteration.adapter.exists()
        today = record_settings(run, settings, {}, inputs, free=None if stored else "train")
        async with open_policy(settings, today) as policy:
            trained = await train(policy, settings, iteration, file)
    result = trained.as_json() | {"adapter": str(iteration.adapter), "run": str(run.folder)}
    return {"format": FORMAT, **result} if stored else result
