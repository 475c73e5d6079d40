"""The revision stage of the loop: splice the trees, audit the judge, and stop if nothing is left to train on."""

from agentr.config import scheduled
from agentr.config.specs import SpliceSpec
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model
from agentr.runtime.tasks import limit_failures
from agentr.stages.audit import audit_iteration
from agentr.stages.splice import splice
from agentr.stages.splice_advice import require_samples
from agentr.stages.values import Samples, Trees


async def revise(actor: Model, trees: Trees, envs: Environments, spec: SpliceSpec, objective: str) -> Samples:
    """Turn the trees into rows for the training `objective`. Rows that were trained on stay as they are."""
    folder = trees.folder
    if not folder.adapter.exists():
        spliced = await splice(actor, folder, envs, spec)
        limit_failures(spliced.as_json(), spliced.trees, envs.runner.max_failed, folder.run)
        audit_iteration(folder.run, folder)
        if not (objective == "dpo" and spliced.preference):
            require_samples(spliced)
    return Samples(folder, scheduled(spec.splice.alpha, folder.number))
