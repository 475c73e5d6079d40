"""What `agentr diagnose` is asked about: the options of `eval`, or a folder that another command wrote."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from agentr.commands.adapters import adapter_before, adapter_of, given_adapter
from agentr.commands.evaluate import Evaluated, evaluated_actor
from agentr.commands.runs import Config, Overrides, note_withheld, settings_of
from agentr.config import Settings, flatten, load_settings
from agentr.errors import UsageError
from agentr.seeds import digest
from agentr.stages.diagnose import Earlier
from agentr.store.best import BEST, standings
from agentr.store.evaluations import actor_digest, actor_run
from agentr.store.record import read_record
from agentr.store.rl import RlFolder
from agentr.store.run import Iteration, Run
from agentr.store.transcripts import TRANSCRIPTS, read_transcripts
from agentr.store.trees import load_tree
from agentr.trajectory import Start, Trajectory
from agentr.types import Task

log = logging.getLogger(__name__)


class Question(NamedTuple):
    source: str | Path | None
    config: Config
    overrides: Overrides
    iteration: int | str | None = None
    against: str | Path | None = None
    by: str | None = None

    def sets(self, *names: str) -> bool:
        """Tell whether the command itself gives one of these settings."""
        return any(".".join(path) in names for path, _ in flatten(self.overrides))


@dataclass(frozen=True)
class Subject:
    """An actor, and what a folder holds of its play. That counts only while `played_by` is its digest."""

    actor: Evaluated
    earlier: Earlier = field(default_factory=Earlier)
    played_by: str = ""


def play_digest(settings: Settings, adapter: Path | None, sources: Mapping[str, Any]) -> str:
    """Hash all that shapes the episodes, the files of the environments included."""
    shaping = (settings.eval.temperature, settings.eval.max_turns, sorted(sources.items()))
    return digest(actor_digest(settings, adapter), *shaping)


def subject_of(question: Question) -> Subject | list[Trajectory]:
    """Find the actor to replay, or else the episodes of a folder that cannot be replayed."""
    if question.source is None:
        return Subject(evaluated_actor(question.config, question.overrides, question.iteration))
    run = Run(question.source)
    if run.folder.is_file():
        raise UsageError(f"{run.folder} is a file. Read logs in first: agentr import {question.source} --out DIR.")
    if run.config.exists() and read_record(run).imported:
        return _imported_episodes(run)
    evaluated = [each for each in run.iterations() if (each.folder / TRANSCRIPTS).exists()]
    if run.config.exists() and evaluated:
        return _of_iteration(question, run, _chosen(question, run, evaluated))
    if actor_run(run.folder).config.exists():
        return _of_evaluation(question, run.folder)
    searched = [each for each in run.iterations() if each.tree_paths()]
    if run.config.exists() and searched:
        return _of_trees(question, run, _chosen(question, run, searched))
    if (run.folder / TRANSCRIPTS).exists():
        if question.config or question.sets("env"):
            return Subject(evaluated_actor(question.config, question.overrides, question.iteration))
        log.warning("%s does not say who played. To replay, give the options that eval was given.", run.folder)
        return list(_first_plays(run.folder).values())
    raise UsageError(
        f"{run.folder} holds no episodes. Name a folder that eval, build-trees, self-train or import wrote, or give "
        "--env and --model."
    )


def _imported_episodes(run: Run) -> list[Trajectory]:
    iteration = run.iteration(1)
    if (iteration.folder / TRANSCRIPTS).exists():
        return list(read_transcripts(iteration.folder / TRANSCRIPTS))
    trees = map(load_tree, iteration.tree_paths())
    episodes = [replace(tree.trajectory(end), seed=None) for tree in trees for end in tree.leaves() if end.finished]
    if not episodes:
        raise UsageError(f"An older release made {run.folder}, and kept no failures. Import the logs again.")
    return episodes


def _chosen(question: Question, run: Run, iterations: list[Iteration]) -> Iteration:
    """Choose the iteration that is asked for, or else the best, or else the newest."""
    numbered = {each.number: each for each in iterations}
    if question.iteration in (None, BEST):
        best = None if RlFolder(run).steps() else standings(run).best
        return numbered.get(-1 if best is None else best, iterations[-1])
    if question.iteration == "last":
        return iterations[-1]
    if not isinstance(question.iteration, int) or question.iteration not in numbered:
        choices = ", ".join(map(str, numbered))
        raise UsageError(f"{run.folder} has no episodes of iteration {question.iteration}. Choose {choices}.")
    return numbered[question.iteration]


def _first_plays(folder: Path) -> dict[Task, Trajectory]:
    if not (folder / TRANSCRIPTS).exists():
        return {}
    return {each.task: each for each in read_transcripts(folder / TRANSCRIPTS) if each.start is Start.PLAIN}


def _replayable(folder: Path) -> Earlier:
    return Earlier({task: each for task, each in _first_plays(folder).items() if each.seed is not None})


def _of_iteration(question: Question, run: Run, iteration: Iteration) -> Subject:
    log.info("Diagnosing the actor of iteration %d.", iteration.number)
    adapter = adapter_of(iteration)
    return _subject(question, run, adapter, _replayable(iteration.folder), home=run)


def _of_evaluation(question: Question, folder: Path) -> Subject:
    recorded = actor_run(folder)
    return _subject(question, recorded, given_adapter(read_record(recorded).settings.adapter), _replayable(folder))


def _of_trees(question: Question, run: Run, iteration: Iteration) -> Subject:
    trees = {Task(tree.env, tree.task): tree for tree in map(load_tree, iteration.tree_paths())}
    adapter = adapter_before(iteration, read_record(run).settings.adapter)
    return _subject(question, run, adapter, Earlier(trees=trees), home=run)


def _subject(question: Question, run: Run, adapter: Path | None, earlier: Earlier, home: Run | None = None) -> Subject:
    """Lay this command's options over those that `run` recorded. The budget is this command's alone."""
    record = read_record(run)
    own, settings = settings_of(run, None, {}), settings_of(run, question.config, question.overrides)
    note_withheld(run, settings)
    played_by = play_digest(own, adapter, record.sources)
    if settings.adapter != own.adapter or settings.model != own.model:
        adapter = given_adapter(settings.adapter)
    budget = load_settings(question.config, question.overrides).budget
    actor = Evaluated(settings.model_copy(update={"budget": budget}), adapter, today=record.today, home=home)
    return Subject(actor, earlier, played_by)
