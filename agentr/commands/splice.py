"""`agentr splice`: turn a run's trees into samples, in that run or in a copy of it."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from agentr.commands.forks import opened_for_stage, same_actor, target_of
from agentr.commands.runs import Config, Json, Overrides, newest_iteration, note_withheld, settings_of, wanted_record
from agentr.config import Settings
from agentr.errors import UsageError
from agentr.runtime.adapters import adapter_before
from agentr.runtime.budget import metering
from agentr.runtime.environments import Environments, open_environments
from agentr.runtime.policy import Model, open_policy
from agentr.runtime.recheck import recheck
from agentr.runtime.roles import check_guide, check_judge
from agentr.runtime.tasks import require_no_failures
from agentr.runtime.tracking import check_trackers, tracking
from agentr.samplers.backends import check_backend
from agentr.stages.splice import splice
from agentr.stages.splice_advice import require_samples
from agentr.store.record import read_record
from agentr.store.repair import repair_samples
from agentr.store.results import SpliceResult, read_splice_result
from agentr.store.run import Iteration, Run
from agentr.store.samples import require_all_rows, warn_if_incomplete
from agentr.types import FORMAT


async def run_splice(source: str | Path, number: int | None, config: Config, overrides: Overrides) -> Json:
    run = Run(source)
    settings = settings_of(run, config, overrides)
    iteration = newest_iteration(run, number, Iteration.tree_paths, "trees", "build-trees")
    if read_record(run).imported and settings.splice.replay != "off":
        raise UsageError("Imported trees have no environment to replay in. Splice them with --replay off.")
    check_trackers(settings)
    _check_model(settings, iteration)
    no_pools = Environments(settings.environments)
    if settings.splice.replay != "off":
        note_withheld(run, settings)
    async with (
        nullcontext(no_pools) if settings.splice.replay == "off" else open_environments(settings.environments) as pools
    ):
        check_guide(pools, settings.guide, settings.splice, settings.teacher_spec)
        origin, run = run, target_of(run, settings.out)
        # These flags hold for this splice alone, and splice.json records them.
        lasting = read_record(run if run.config.exists() else origin).settings.splice
        wanted = wanted_record(settings.model_copy(update={"splice": lasting}), pools, {})
        await recheck(pools, origin)
        with opened_for_stage(iteration, run, wanted, trains=False) as iteration, tracking(settings, run):
            if iteration.adapter.exists():
                spliced = _already_trained_on(iteration, settings)
            else:
                repair_samples(iteration)
                with metering(settings.budget, run):
                    async with open_policy(settings.actor, read_record(run).today) as policy:
                        spec = settings.splice_spec
                        actor = Model(policy, adapter_before(iteration, settings) if spec.asks_actor else None)
                        spliced = await splice(actor, iteration, pools, spec)
    warn_if_incomplete(iteration)
    place = {"run": run.as_typed(), "samples": iteration.run.as_typed(iteration.samples)}
    require_samples(spliced, **place)
    result = {"format": FORMAT, **spliced.as_json(), **place}
    require_no_failures(result, run)
    return result


def _check_model(settings: Settings, iteration: Iteration) -> None:
    check_judge(settings.splice_spec)
    needs_model = settings.splice_spec.asks_actor
    if needs_model and not settings.model:
        raise UsageError("--judge actor needs a model. Pass --model, or use --judge value or end, which need none.")
    if needs_model:
        trained = any(it.adapter.exists() for it in iteration.run.iterations() if it.number < iteration.number)
        check_backend(
            settings.actor, adapters=bool((trained and same_actor(iteration.run, settings)) or settings.adapter)
        )


def _already_trained_on(iteration: Iteration, settings: Settings) -> SpliceResult:
    """Samples that an adapter was trained on stay as they are, so other settings are refused."""
    stored = read_splice_result(iteration)
    require_all_rows(iteration)
    for key, old in stored.settings.model_dump(exclude_unset=True).items():
        if old != getattr(settings.splice, key):
            raise UsageError(
                f"{iteration.adapter} was trained on samples spliced with splice.{key} = {old!r}. To splice the same "
                "trees another way, add --out NEW_RUN."
            )
    return replace(stored, judge_calls=0)
