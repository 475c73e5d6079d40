"""One task's tree, from its checkpoint to its file. The same code runs here, in a shard and on a Ray worker."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agentr.config import Search, flatten
from agentr.config.specs import SearchSpec
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model, Policy
from agentr.search.grow import grow_tree
from agentr.search.tree import Tree
from agentr.seeds import derive_seed, digest
from agentr.store.adapters import weights_digest
from agentr.store.record import PLACEMENT_OPTIONS
from agentr.store.run import Iteration
from agentr.store.secrets import without_secrets
from agentr.store.tree_checkpoint import TreeCheckpoint
from agentr.store.trees import save_tree
from agentr.types import Ending, Task

log = logging.getLogger(__name__)
Figures = dict[str, int]


def figures_of(tree: Tree) -> Figures:
    return {**tree.counts, "trees": 1, "nodes": len(tree.nodes), "solved_tasks": int(tree.best_outcome == 1)}


@dataclass(frozen=True)
class TreeJob:
    """What all of an iteration's trees share. It holds nothing open, so it can be sent to another process."""

    spec: SearchSpec
    folder: Iteration
    checkpoints: Path  # named after all that shapes a tree, so that no other search goes on from them

    @classmethod
    def prepare(cls, actor: Model, envs: Environments, spec: SearchSpec, folder: Iteration) -> Self:
        """Make the job, and discard checkpoints that were begun by another actor or with other settings."""
        checkpoints = folder.tree_checkpoints / _search_digest(actor, envs, spec.search)
        for other in set(folder.tree_checkpoints.glob("*/")) - {checkpoints}:
            unfinished = list(other.glob("*.json"))
            if unfinished:
                log.warning("%d unfinished trees were begun with other settings, so they start over.", len(unfinished))
            shutil.rmtree(other, ignore_errors=True)
        return cls(spec, folder, checkpoints)

    async def build(self, policy: Policy, envs: Environments, task: Task) -> Figures:
        """Grow one task's tree, store it, and return its figures."""
        path = self.folder.tree_path(*task)
        start = await envs.start(task, self.folder.number)
        checkpoint = TreeCheckpoint(self.checkpoints / path.name, start.opening, self.spec.checkpoint_seconds)
        seed = derive_seed(envs.seed, "search", self.folder.number, *task)
        guided = self.spec.guide.source != "none"
        tree = await grow_tree(policy.actor(task), start, self.spec.search, seed, checkpoint=checkpoint, guided=guided)
        if tree.root.ending is Ending.CONTEXT:
            checkpoint.discard()
            raise policy.overflow("its first prompt")
        save_tree(tree, path)
        checkpoint.discard()
        return figures_of(tree)


def _search_digest(actor: Model, envs: Environments, search: Search) -> str:
    """Hash all that shapes a tree, without the environments' secrets and where they run."""
    weights = actor.adapter and weights_digest(actor.adapter)
    public = {name: without_secrets(options) for name, options in envs.spec.envs.items()}
    options = sorted(item for item in flatten(public) if item[0][-1] not in PLACEMENT_OPTIONS)
    sections = [section.model_dump(mode="json") for section in (actor.spec.sampling, search)]
    return digest(weights, options, [actor.spec.model, envs.seed, *sections])
