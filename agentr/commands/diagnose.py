"""`agentr diagnose`: find the step that lost each failed episode, and group the findings."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from agentr.commands.diagnosed import Question, Subject, play_digest, subject_of
from agentr.commands.diagnosed_tasks import chosen_tasks, offer_to_training, training_settings
from agentr.commands.evaluate import Evaluated, record_actor
from agentr.commands.runs import Json, run_for
from agentr.diagnosis.groups import against, diagnosis_of, require_shared_tasks
from agentr.diagnosis.logs import logged_cases
from agentr.errors import BudgetSpent, UsageError
from agentr.evaluation.breakdown import breakdown, task_values, values_of
from agentr.report.dialogue import label
from agentr.runtime.environments import open_environments
from agentr.runtime.policy import Model, open_policy
from agentr.runtime.recheck import source_digest
from agentr.samplers.backends import check_backend
from agentr.stages.diagnose import Diagnoser, Earlier
from agentr.stages.diagnosis_cost import stated_cost, within_budget
from agentr.store.diagnosis import WORK, Diagnosis, Finding, has_diagnosis, read_diagnosis, write_diagnosis
from agentr.store.evaluations import EVALUATION, require_room
from agentr.store.run import Run
from agentr.store.transcripts import TRANSCRIPTS, write_transcripts
from agentr.trajectory import Trajectory

log = logging.getLogger(__name__)
_FINDING = ("task", "step", "action", "better", "before", "after", "confirmed", "group")
_DETAILS = ("env", "cause", "outcome", "reward_lost", "rollouts", "detail", "reason", "chances")


async def run_diagnose(question: Question, confirm: Callable[[], None] = lambda: None) -> Json:
    """`confirm` is called once the cost is stated, before anything is played. It raises to call that off."""
    earlier = _earlier_diagnosis(question.against)
    subject = subject_of(question)
    if isinstance(subject, Subject):
        return await _diagnose_actor(question, subject, earlier, confirm)
    out = Run(question.overrides.get("out") or question.source or "")
    diagnosis, shown = diagnosis_of(logged_cases(subject), subject)
    if question.by:
        values = values_of(((each.task, each.fields) for each in subject), question.by)
        scores = breakdown(question.by, zip(values, (each.outcome for each in subject), strict=True))
        diagnosis = replace(diagnosis, by=scores)
    with out.locked():
        _require_room(out, question, digest="")
        return _stored(out, question, diagnosis, shown, earlier)


def _earlier_diagnosis(name: str | Path | None) -> Diagnosis | None:
    if name is None:
        return None
    if not has_diagnosis(Run(name).folder):
        raise UsageError(f"--against {name} holds no diagnosis. Make one first: agentr diagnose {name}")
    return read_diagnosis(Run(name).folder)


async def _diagnose_actor(
    question: Question, subject: Subject, earlier: Diagnosis | None, confirm: Callable[[], None]
) -> Json:
    actor, settings = subject.actor, subject.actor.settings
    check_backend(settings.actor, adapters=actor.adapter is not None)
    if not settings.sampling.temperature:
        raise UsageError("A replay needs other replies than the first play gave. Set sampling.temperature above 0.")
    training = training_settings(question, actor)
    async with AsyncExitStack() as held:
        envs = await held.enter_async_context(open_environments((training or settings).environments))
        tasks, trainable = await chosen_tasks(question, subject, envs, training)
        values = await task_values(envs, tasks, question.by) if question.by else {}
        if earlier and earlier.replayed:
            require_shared_tasks(str(question.against), earlier, tasks)
        digest = play_digest(settings, actor.adapter, {name: source_digest(pool) for name, pool in envs.items()})
        reused, out = _reused(subject, digest), _out(question, subject, digest)
        _require_room(out, question, digest, actor)
        work = Run(out.folder / WORK / digest)
        policy = await held.enter_async_context(open_policy(settings.actor, actor.today))
        diagnoser = Diagnoser(Model(policy, actor.adapter), envs, settings, tasks, work, reused)
        if diagnoser.unplayed or diagnoser.unexplained:
            log.info("%s", stated_cost(diagnoser, settings.budget))
            confirm()

        held.enter_context(out.locked())
        work.create()
        owns_folder = not (out.folder / EVALUATION).exists() and not _is_source_run(out, subject)
        if owns_folder:
            record_actor(out.folder, actor, envs)
        stopped = await within_budget(diagnoser, settings.budget, work)
        if owns_folder:
            write_transcripts(out.folder / TRANSCRIPTS, diagnoser.episodes)
        diagnosis, shown = diagnosis_of(diagnoser.cases(), diagnoser.episodes)
        diagnosis = replace(
            diagnosis,
            requests=diagnoser.counts["model_calls"],
            replayed=True,
            finished=not stopped,
            actor=" with ".join(str(part) for part in (settings.model, actor.adapter) if part),
            digest=digest,
            split="train" if reused.trees else settings.eval.split,
        )
        if question.by:
            outcomes = ((values[task], outcome) for task, outcome in diagnoser.outcomes.items())
            diagnosis = replace(diagnosis, by=breakdown(question.by, outcomes))
        result = _stored(out, question, diagnosis, shown, earlier)
        if stopped:
            raise BudgetSpent(f"{stopped} The findings so far: agentr report {out.as_typed()}", result)
        trees = await diagnoser.trees_to_train_on(trainable) if owns_folder else []
    if training and trees:
        result["trees"] = await offer_to_training(training.model_copy(update={"out": str(out.folder)}), trees)
    return result


def _reused(subject: Subject, digest: str) -> Earlier:
    if digest == subject.played_by:
        return subject.earlier
    if any(subject.earlier):
        log.info("The actor, the split or the environment's files differ from the folder's, so all is played anew.")
    return Earlier()


def _out(question: Question, subject: Subject, digest: str) -> Run:
    """Return `--out`, the folder that is diagnosed, or one named after the actor, so that the same command finds it."""
    settings = subject.actor.settings
    if question.source and not settings.out and digest == subject.played_by:
        return Run(question.source)
    return run_for(settings, suffix=f"-diagnosis-{digest[:6]}")


def _is_source_run(out: Run, subject: Subject) -> bool:
    return subject.actor.home is not None and subject.actor.home.folder.resolve() == out.folder.resolve()


def _require_room(out: Run, question: Question, digest: str, actor: Evaluated | None = None) -> None:
    """Refuse a folder that holds another actor's work. A run may be diagnosed again, at another iteration."""
    is_source = question.source is not None and Run(question.source).folder.resolve() == out.folder.resolve()
    if is_source and (actor is None or actor.home):
        return
    if has_diagnosis(out.folder):
        if read_diagnosis(out.folder).digest == digest:
            return
        raise UsageError(
            f"{out.folder} holds the diagnosis of another model, adapter, environment or seed. Choose another --out, "
            f"and compare the two with --against {out.as_typed()}."
        )
    if out.config.exists():
        raise UsageError(
            f"--out {out.folder} is a run. Choose another --out, or diagnose it: agentr diagnose {out.as_typed()}"
        )
    if actor:
        require_room(out, actor.settings, actor.adapter)


def _stored(
    out: Run, question: Question, diagnosis: Diagnosis, shown: list[Trajectory], earlier: Diagnosis | None
) -> Json:
    """Store a diagnosis, and return what `--json` prints of it."""
    if earlier:
        diagnosis = replace(diagnosis, against=against(str(question.against), earlier, diagnosis))
    write_diagnosis(out.folder, diagnosis, shown)
    result = diagnosis.as_json("played", "digest")
    stored = result["findings"]
    result["findings"] = [{key: finding[key] for key in _FINDING} for finding in stored]
    result["details"] = [
        {key: own[key] for key in _DETAILS} | _labels(finding, shown)
        for own, finding in zip(stored, diagnosis.findings, strict=True)
    ]
    return result | {"run": out.as_typed(), "trees": 0}


def _labels(finding: Finding, episodes: Sequence[Trajectory]) -> dict[str, str | None]:
    """Give the two replies as a person reads them."""
    places = {"wrote": (finding.episode, finding.step), "instead": (finding.better_episode, finding.better_step)}
    return {
        key: label(episodes[episode].turns[step - 1]) if step and episode is not None else None
        for key, (episode, step) in places.items()
    }
