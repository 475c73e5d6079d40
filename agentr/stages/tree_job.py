"""One task's tree, from its checkpoint to its file. The same code runs here, in a shard and on a Ray worker."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agentr.config import Settings, flatten
from agentr.model.source import ADAPTER_WEIGHTS
from agentr.runtime.adapters import adapter_before
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Policy
from agentr.search.mcts import grow_tree
from agentr.search.tree import Tree
from agentr.seeds import derive_seed, digest
from agentr.store.record import PLACEMENT_OPTIONS, content_digest, public_settings
from agentr.store.run import Iteration
from agentr.store.tree_checkpoint import TreeCheckpoint
from agentr.store.trees import save_tree
from agentr.types import Ending, Task

log = logging.getLogger(__name__)
Figures = dict[str, int]
_SHAPING = ("model", "seed", "sampling", "search")


def figures_of(tree: Tree) -> Figures:
    return {**tree.counts, "trees": 1, "nodes": len(tree.nodes), "solved_tasks": int(tree.best_outcome == 1)}


@dataclass(frozen=True)
class TreeJob:
    """What all of an iteration's trees share. It holds nothing open, so it can be sent to another process."""

    settings: Settings
    iteration: Iteration
    adapter: Path | None
    checkpoints: Path  # named after all that shapes a tree, so that no other search goes on from them

    @classmethod
    def prepare(cls, settings: Settings, iteration: Iteration) -> Self:
        adapter, public = adapter_before(iteration, settings), public_settings(settings)
        weights = adapter and content_digest(adapter / ADAPTER_WEIGHTS)
        options = sorted(item for item in flatten(public["envs"]) if item[0][-1] not in PLACEMENT_OPTIONS)
        checkpoints = iteration.tree_checkpoints / digest(weights, options, [public[key] for key in _SHAPING])
        for folder in set(iteration.tree_checkpoints.glob("*/")) - {checkpoints}:
            if count := len(list(folder.glob("*.json"))):
                log.warning("%d unfinished trees were begun with other settings, so they start over.", count)
            shutil.rmtree(folder, ignore_errors=True)
        return cls(settings, iteration, adapter, checkpoints)

    async def build(self, policy: Policy, pools: Environments, task: Task) -> Figures:
        settings, number, path = self.settings, self.iteration.number, self.iteration.tree_path(*task)
        start = await pools.start(task, number)
        checkpoint = TreeCheckpoint(self.checkpoints / path.name, start.opening, settings.checkpoint_seconds)
        seed = derive_seed(settings.seed, "search", number, *task)
        tree = await grow_tree(policy.actor(task), start, settings.search, seed, checkpoint=checkpoint)
        if tree.root.ending is Ending.CONTEXT:
            checkpoint.discard()
            raise policy.overflow("its first prompt")
        save_tree(tree, path)
        checkpoint.discard()
        return figures_of(tree)
