"""What passes between the stages. Trees and samples are many, so these are handles on the stored ones."""

from dataclasses import dataclass, replace
from pathlib import Path

from agentr.revise.samples import Preference, Sample
from agentr.store.run import Iteration
from agentr.training.data import Item


@dataclass(frozen=True)
class Trees:
    """One iteration's search trees, one for each task that did not fail."""

    folder: Iteration

    def paths(self) -> list[Path]:
        return self.folder.tree_paths()


@dataclass(frozen=True)
class Samples:
    """One iteration's training rows: its samples and its preference pairs."""

    folder: Iteration
    alpha: float  # the outcome from which a path counts as good in this iteration


def item_of(row: Sample | Preference) -> Item:
    """Return what a stored row trains. The rows of one task share a group, so that they are packed together."""
    group = f"{row.env}/{row.task}"
    if isinstance(row, Preference):
        return replace(row.pair, prompt=replace(row.pair.prompt, group=group))
    return replace(row.conversation, group=group)
