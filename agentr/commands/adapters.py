"""Which adapter a stored run has at each point, for a command that joins it midway. `given` is `--adapter`."""

import logging
from collections.abc import Iterator
from pathlib import Path

from agentr.model.source import adapter_config, weights_file
from agentr.store.adapters import whole_adapter
from agentr.store.best import named_iteration, standings
from agentr.store.digests import content_digest
from agentr.store.record import read_record
from agentr.store.resume import STARTING_ADAPTER, same_file
from agentr.store.rl import RlFolder
from agentr.store.run import Iteration, Run

log = logging.getLogger(__name__)


def given_adapter(given: str | Path | None) -> Path | None:
    """Find the folder that the setting `adapter` names. A run stands for its best adapter, which may be none."""
    if given is None:
        return None
    run = Run(given)
    if not has_adapters(run):
        return _checked(Path(given).expanduser())
    adapter = adapter_of(named_iteration(run))
    if adapter is None:
        log.info("No adapter of %s did as well as the model that it started from, so none is used.", run.folder)
    return adapter


def has_adapters(run: Run) -> bool:
    return any(iteration.adapter.exists() for iteration in run.iterations()) or bool(RlFolder(run).best_step())


def run_of(given: str | Path | None) -> Run | None:
    """Find the run that the setting `adapter` names, or that its folder lies in."""
    if given is None:
        return None
    runs = (Run(given), Run(Path(given).expanduser().resolve().parent.parent))
    return next((run for run in runs if run.config.exists() and run.iterations()), None)


def adapter_of(iteration: Iteration) -> Path | None:
    """Find the adapter that an iteration ends with. Without a warm start, iteration 0 trains none of its own."""
    if iteration.adapter.exists():
        return _checked(iteration.adapter)
    return adapter_before(iteration, read_record(iteration.run).settings.adapter)


def _checked(folder: Path) -> Path:
    adapter_config(folder)
    return whole_adapter(folder)


def starting_adapter(run: Run, given: str | None) -> Path | None:
    """Find the adapter that a run starts from. It keeps the one that it began with, when `given` gains a better."""
    if given and run.config.exists() and has_adapters(Run(given)):
        record = read_record(run)
        if same_file(record.settings.adapter, given):
            began_with = record.inputs.get(STARTING_ADAPTER)
            if began_with is None:
                return None
            for folder in _adapters_in(Run(given)):
                if content_digest(weights_file(folder)) == began_with:
                    return _checked(folder)
    return given_adapter(given)


def _adapters_in(run: Run) -> Iterator[Path]:
    """Yield every adapter that the run's name may have stood for."""
    yield from (each.adapter for each in reversed(run.iterations()) if each.adapter.exists())
    yield from RlFolder(run).folder.glob("[!.]*/")
    start = adapter_of(run.iteration(0))
    if start:
        yield start


def iteration_before(iteration: Iteration) -> Iteration:
    """Find the iteration that this one starts from: the newest with an adapter, or the best if that fell behind."""
    run = iteration.run
    trained = [it.number for it in run.iterations() if it.number < iteration.number and it.adapter.exists()]
    newest = max(trained, default=0)
    found = standings(run, before=iteration.number)
    if found.best is not None and newest in found.harm:
        return run.iteration(found.best)
    return run.iteration(newest)


def adapter_before(iteration: Iteration, given: str | None) -> Path | None:
    """Find the adapter that searches and judges in an iteration, and from which its training starts."""
    earlier = iteration_before(iteration)
    if earlier.number < iteration.number and earlier.adapter.exists():
        return whole_adapter(earlier.adapter)
    return starting_adapter(iteration.run, given)
