"""`agentr splice`: turn a run's trees into samples, in that run or in a copy of it."""

from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from agentr.commands.adapters import adapter_before
from agentr.commands.forks import opened_for_stage, same_actor, target_of
from agentr.commands.runs import Config, Json, Overrides, newest_iteration, note_withheld, settings_of, wanted_record
from agentr.config import Settings, Splice
from agentr.errors import UsageError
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
from agentr.store.record import public_settings, read_record
from agentr.store.repair import repair_samples
from agentr.store.results import SpliceResult, read_splice_result
from agentr.store.run import Iteration, Run
from agentr.store.samples import require_all_rows, warn_if_incomplete
from agentr.types import FORMAT


async def run_splice(source: str | Path, number: int | None, config: Config, overrides: Overrides) -> Json:
    origin = Run(source)
    settings = settings_of(origin, config, overrides)
    spec = settings.splice_spec
    iteration = newest_iteration(origin, number, Iteration.tree_paths, "trees", "build-trees")
    if read_record(origin).imported and spec.splice.replay != "off":
        raise UsageError("Imported trees have no environment to replay in. Splice them with --replay off.")
    check_trackers(settings.track)
    check_judge(spec)
    if spec.asks_actor:
        _check_actor(settings, iteration)
    async with AsyncExitStack() as held:
        envs = Environments(settings.environments)  # with no pools, which only a replay needs
        if spec.splice.replay != "off":
            note_withheld(origin, settings)
            envs = await held.enter_async_context(open_environments(envs.spec))
        check_guide(envs, spec)
        run = target_of(origin, settings.out)
        # These flags hold for this splice alone, and splice.json records them.
        lasting = read_record(run if run.config.exists() else origin).settings.splice
        wanted = wanted_record(settings.model_copy(update={"splice": lasting}), envs, {}, origin)
        await recheck(envs, origin)
        iteration = held.enter_context(opened_for_stage(iteration, run, wanted, trains=False))
        held.enter_context(tracking(settings.track, public_settings(settings), run))
        if iteration.adapter.exists():
            spliced = _already_trained_on(iteration, spec.splice)
        else:
            repair_samples(iteration)
            held.enter_context(metering(settings.budget, run))
            policy = await held.enter_async_context(open_policy(settings.actor, read_record(run).today))
            adapter = adapter_before(iteration, settings.adapter) if spec.asks_actor else None
            spliced = await splice(Model(policy, adapter), iteration, envs, spec)
    warn_if_incomplete(iteration)
    place = {"run": run.as_typed(), "samples": iteration.run.as_typed(iteration.samples)}
    require_samples(spliced, **place)
    result = {"format": FORMAT, **spliced.as_json(), **place}
    require_no_failures(result, run)
    return result


def _check_actor(settings: Settings, iteration: Iteration) -> None:
    if not settings.model:
        raise UsageError("--judge actor needs a model. Pass --model, or use --judge value or end, which need none.")
    trained = any(it.adapter.exists() for it in iteration.run.iterations() if it.number < iteration.number)
    inherits = trained and same_actor(iteration.run, settings)
    check_backend(settings.actor, adapters=inherits or bool(settings.adapter))


def _already_trained_on(iteration: Iteration, settings: Splice) -> SpliceResult:
    """Return the stored result. Samples that an adapter was trained on stay, so other settings are refused."""
    stored = read_splice_result(iteration)
    require_all_rows(iteration)
    for key, old in stored.settings.model_dump(exclude_unset=True).items():
        if old != getattr(settings, key):
            raise UsageError(
                f"{iteration.adapter} was trained on samples spliced with splice.{key} = {old!r}. To splice the same "
                "trees another way, add --out NEW_RUN."
            )
    return replace(stored, judge_calls=0)
