"""Which adapter a stored run has at each point, for a command that joins it midway. `given` is `--adapter`."""

from pathlib import Path

from agentr.model.source import adapter_config
from agentr.store.adapters import whole_adapter
from agentr.store.best import standings
from agentr.store.run import Iteration, Run


def given_adapter(given: str | Path | None) -> Path | None:
    """Find the folder that the setting `adapter` names. A run stands for its newest adapter."""
    if given is None:
        return None
    folder = Path(given).expanduser()
    trained = [iteration.adapter for iteration in Run(folder).iterations() if iteration.adapter.exists()]
    if trained:
        folder = trained[-1]
    adapter_config(folder)
    return whole_adapter(folder)


def iteration_before(iteration: Iteration) -> Iteration:
    """Find the iteration whose actor this one starts from: the newest with an adapter, or the best if that did harm."""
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
    return given_adapter(given)


def adapter_after(iteration: Iteration, given: str | None) -> Path | None:
    """Find the adapter that an iteration ends with. Without a warm start, iteration 0 trains none of its own."""
    return iteration.adapter if iteration.adapter.exists() else adapter_before(iteration, given)
