"""The checkpoint of an unfinished tree: a tree file like any other, as it stood between two simulations.

A tree that goes on from a checkpoint ends as it would have unbroken. Checkpoints are tree files in `iter-NN/growing/`;
those made under other settings or another adapter are dropped, with a warning.
"""

import logging
import time
from pathlib import Path

from agentr.chat.messages import Conversation
from agentr.errors import DiskFull, ReplayMismatch, RewardFault
from agentr.search.tree import Tree
from agentr.store.damage import Damaged
from agentr.store.trees import load_tree, save_tree

log = logging.getLogger(__name__)


class TreeCheckpoint:
    def __init__(self, path: Path, opening: Conversation, seconds: float) -> None:
        self.path = path
        self._opening = opening
        self._seconds = seconds
        self._saved_at = time.monotonic()
        self._saved_simulations = 0

    def load(self) -> Tree | None:
        if not self.path.exists():
            return None
        try:
            tree = load_tree(self.path)
        except Damaged:
            log.warning("The checkpoint %s is damaged, so its tree starts over.", self.path)
            return None
        if tree.opening != self._opening:
            log.warning("The task of the checkpoint %s now opens differently, so its tree starts over.", self.path)
            return None
        self._saved_simulations = tree.counts.get("simulations", 0)
        return tree

    def save_if_due(self, tree: Tree) -> None:
        if time.monotonic() - self._saved_at >= self._seconds:
            self._save(tree)

    def stopped(self, tree: Tree, cause: BaseException) -> None:
        if isinstance(cause, ReplayMismatch | RewardFault):  # a corrected environment would not replay these steps
            self.discard()
            return
        try:
            self._save(tree)
        except (DiskFull, OSError) as error:  # the cause matters more
            log.warning("An unfinished tree falls back to its last checkpoint. %s", error)

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)

    def _save(self, tree: Tree) -> None:
        if tree.counts["simulations"] > self._saved_simulations:
            save_tree(tree, self.path)
            self._saved_at, self._saved_simulations = time.monotonic(), tree.counts["simulations"]
