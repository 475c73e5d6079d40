"""`agentr diagnose`: find the step that lost each failed episode, and group the findings."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from agentr.commands.diagnosed import Question, Subject, play_digest, subject_of
from agentr.commands.evaluate import Evaluated, hold_out_as_in, record_actor
from agentr.commands.runs import Json, run_for, searching_run
from agentr.config import Budget, Eval, Settings
from agentr.diagnosis.groups import against, diagnosis_of, require_shared_tasks
from agentr.diagnosis.logs import logged_cases
from agentr.diagnosis.replaying import USUAL_REQUESTS, most_requests
from agentr.envs.splits import split_tasks
from agentr.errors import BudgetSpent, UsageError
from agentr.evaluation.breakdown import breakdown, task_values, values_of
from agentr.report.dialogue import label
from agentr.runtime.budget import metering
from agentr.runtime.environments import Environments, open_environments
from agentr.runtime.policy import Model, open_policy
from agentr.runtime.recheck import source_digest
from agentr.samplers.backends import check_backend
from agentr.search.tree import Tree
from agentr.stages.diagnose import Diagnoser, Earlier
from agentr.store.diagnosis import WORK, Diagnosis, Finding, has_diagnosis, read_diagnosis, write_diagnosis
from agentr.store.evaluations import EVALUATION, require_room
from agentr.store.run import Run
from agentr.store.transcripts import TRANSCRIPTS, write_transcripts
from agentr.store.trees import save_tree
from agentr.trajectory import Trajectory
from agentr.types import Task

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
    actor = subject.actor
    settings = actor.settings
    check_backend(settings.actor, adapters=actor.adapter is not None)
    if not settings.sampling.temperature:
        raise UsageError("A replay needs other replies than the first play gave. Set sampling.temperature above 0.")
    training = _training_settings(question, actor)
    async with open_environments((training or settings).environments) as envs:
        tasks, trainable = await _tasks(question, subject, envs, training)
        values = await task_values(envs, tasks, question.by) if question.by else {}
        if earlier and earlier.replayed:
            require_shared_tasks(str(question.against), earlier, tasks)
        digest = play_digest(settings, actor.adapter, {name: source_digest(pool) for name, pool in envs.items()})
        reused = subject.earlier if digest == subject.played_by else Earlier()
        if reused is not subject.earlier and any(subject.earlier):
            log.info(
                "The actor or the environment has changed since %s was made, so all is played anew.", question.source
            )
        out = _out(question, subject, digest)
        _require_room(out, question, digest, actor)
        work = Run(out.folder / WORK / digest)
        async with open_policy(settings.actor, actor.today) as policy:
            diagnoser = Diagnoser(Model(policy, actor.adapter), envs, settings, tasks, work, reused)
            if diagnoser.unplayed or diagnoser.unexplained:
                _state_cost(diagnoser, settings.budget)
                confirm()
            with out.locked():
                work.create()
                owns_folder = not (out.folder / EVALUATION).exists() and not _is_source_run(out, subject)
                if owns_folder:
                    record_actor(out.folder, actor, envs)
                stopped = await _within_budget(diagnoser, settings.budget, work)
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
                    outcomes = {task: 0.0 for task in tasks if task not in set(diagnoser.unplayed)}
                    scored = outcomes | {each.task: each.outcome for each in diagnoser.episodes}
                    scores = breakdown(question.by, ((values[task], own) for task, own in scored.items()))
                    diagnosis = replace(diagnosis, by=scores)
                result = _stored(out, question, diagnosis, shown, earlier)
                if stopped:
                    raise BudgetSpent(f"{stopped} The findings so far: agentr report {out.as_typed()}", result)
                trees = await diagnoser.trees_to_train_on(trainable) if owns_folder and trainable else []
    if training and trees:
        result["trees"] = await _offer_to_training(training.model_copy(update={"out": str(out.folder)}), trees)
    return result


def _training_settings(question: Question, actor: Evaluated) -> Settings | None:
    """For training tasks, return the settings under which `build-trees` would search the same ones."""
    settings = actor.settings
    if settings.eval.split != "train":
        return None
    tasks = settings.tasks
    if tasks is None or question.sets("eval.tasks"):
        tasks = settings.eval.tasks
    evaluation = settings.eval.model_copy(update={"split": Eval().split, "tasks": None})
    adapter = actor.adapter and str(actor.adapter.resolve())
    return settings.model_copy(update={"tasks": tasks, "eval": evaluation, "adapter": adapter})


async def _tasks(
    question: Question, subject: Subject, envs: Environments, training: Settings | None
) -> tuple[list[Task], list[Task]]:
    """Choose the tasks to diagnose, and those of them whose trees may be trained on."""
    actor = subject.actor
    if training is None:
        if subject.earlier.trees and not question.sets("eval.tasks", "eval.split"):
            return list(subject.earlier.trees), []
        if subject.earlier.trees and not question.sets("eval.split") and isinstance(actor.settings.eval.tasks, int):
            return list(subject.earlier.trees)[: actor.settings.eval.tasks], []
        if actor.home and actor.settings.eval.split == "validation":
            await hold_out_as_in(actor.home, envs)
        return await envs.eval_tasks(), []
    await envs.hold_out_validation()
    tasks = await envs.train_tasks(1)
    if training.warm_start.demonstrations or training.warm_start.data:
        log.info("A warm start makes another actor, so training will not start from these replays.")
        return tasks, []
    allowed = set()
    for name, pool in envs.items():  # a file of ids may name tasks of any split
        ids = set(await split_tasks(pool, "train")) - set(await pool.tasks("test"))
        allowed |= {Task(name, id) for id in ids}
    trainable = [task for task in tasks if task in allowed]
    if len(trainable) < len(tasks):
        log.warning(
            "%d of these are no training tasks, so their trees are kept from training.", len(tasks) - len(trainable)
        )
    return tasks, trainable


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


def _state_cost(diagnoser: Diagnoser, budget: Budget) -> None:
    parts = []
    if diagnoser.unplayed:
        parts.append(
            f"This plays {len(diagnoser.unplayed):,} tasks once, and replays each failure with about {USUAL_REQUESTS} "
            f"requests for each of its steps: {10 * USUAL_REQUESTS} for 10 steps, and seldom over {most_requests(10)}."
        )
    if diagnoser.unexplained:
        parts.append(_replay_cost(diagnoser.unexplained))
    parts.append("Tools really run again.")
    if budget.tokens or budget.minutes:
        caps = (budget.tokens and f"{budget.tokens:,} tokens", budget.minutes and f"{budget.minutes:g} minutes")
        parts.append(f"It stops after {' or '.join(cap for cap in caps if cap)}.")
    else:
        parts.append("To cap the cost, add --set budget.tokens=N.")
    log.info("%s", " ".join(parts))


def _replay_cost(failures: Sequence[Trajectory]) -> str:
    steps = [len(episode.turns) for episode in failures]
    usual, most = USUAL_REQUESTS * sum(steps), sum(map(most_requests, steps))
    return f"Replaying {len(steps):,} failures takes about {usual:,} requests, and seldom over {most:,}."


async def _within_budget(diagnoser: Diagnoser, budget: Budget, work: Run) -> str:
    """Play and replay. Returns why the budget stopped that, if it did."""
    deadline = asyncio.timeout(budget.minutes and 60 * budget.minutes)
    try:
        with metering(budget, work):
            async with deadline:
                if diagnoser.unplayed:
                    await diagnoser.play()
                    if diagnoser.unexplained:
                        log.info("%s", _replay_cost(diagnoser.unexplained))
                await diagnoser.replay()
    except BudgetSpent as spent:
        return str(spent)
    except TimeoutError:
        if not deadline.expired():
            raise
        return f"Stopped after {budget.minutes:g} minutes, as budget.minutes says. Run the same command to carry on."
    return ""


async def _offer_to_training(settings: Settings, trees: Sequence[Tree]) -> int:
    """Make the folder a run whose first search has these trees, unless it is one already. Returns how many it has."""
    iteration = Run(settings.out or "").iteration(1)
    if not iteration.tree_paths():
        async with searching_run(settings, evaluates=False):
            for tree in trees:
                save_tree(tree, iteration.tree_path(tree.env, tree.task))
    return len(iteration.tree_paths())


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
    return result | {"run": out.as_typed(), "finished": True, "trees": 0}


def _labels(finding: Finding, episodes: Sequence[Trajectory]) -> dict[str, str | None]:
    """Give the two replies as a person reads them."""
    places = {"wrote": (finding.episode, finding.step), "instead": (finding.better_episode, finding.better_step)}
    return {
        key: label(episodes[episode].turns[step - 1]) if step and episode is not None else None
        for key, (episode, step) in places.items()
    }
