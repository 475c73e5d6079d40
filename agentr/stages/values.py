"""What passes between the stages. Trees and samples are many, so these are handles on the stored ones."""

from dataclasses import dataclass

from agentr.store.run import Iteration


@dataclass(frozen=True)
class Trees:
    """One iteration's search trees, one for each task that did not fail."""

    folder: Iteration


@dataclass(frozen=True)
class Samples:
    """One iteration's training rows: its samples and its preference pairs."""

    folder: Iteration
    alpha: float  # the outcome from which a path counts as good in this iteration
