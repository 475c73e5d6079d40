"""Which LoRA adapter the policy has at each point of a run."""

from pathlib import Path

from agentr.config import Settings
from agentr.model.source import adapter_config
from agentr.store.run import Iteration, Run


def given_adapter(settings: Settings) -> Path | None:
    """The folder that `adapter` names. A run stands for its newest adapter."""
    if settings.adapter is None:
        return None
    folder = Path(settings.adapter).expanduser()
    trained = [iteration.adapter for iteration in Run(folder).iterations() if iteration.adapter.exists()]
    if trained:
        folder = trained[-1]
    adapter_config(folder)
    return folder


def adapter_before(iteration: Iteration, settings: Settings) -> Path | None:
    """The adapter that searches and judges in an iteration, and from which its training starts."""
    for earlier in reversed(iteration.run.iterations()):
        if earlier.number < iteration.number and earlier.adapter.exists():
            return earlier.adapter
    return given_adapter(settings)
