"""Score an actor on held-out tasks: from the start, after planted mistakes, and from the starting actor's failures."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from agentr import activity
from agentr.concurrency import gather
from agentr.config import Eval, Search
from agentr.envs.episode import Episode
from agentr.envs.labels import step_labeller
from agentr.evaluation.measures import TaskResult, estimate, reactions, summarise
from agentr.evaluation.mistakes import cut_failure, plant_mistakes, replay_mistake
from agentr.rollout import play_out
from agentr.runtime.conditions import conditions_of
from agentr.runtime.environments import Environments, turn_limit
from agentr.runtime.policy import Model, Policy
from agentr.runtime.recheck import source_digest
from agentr.runtime.tasks import limit_failures
from agentr.search.grow import grow_tree
from agentr.seeds import derive_seed, digest
from agentr.store.adapters import weights_digest
from agentr.store.evaluations import write_evaluation
from agentr.store.failures import FAILURES, Prefixes, load_failures, save_failures
from agentr.store.played import PLAYING, append_played, read_played
from agentr.store.results import EvalResult, Scores, SearchScore, TaskEpisodes, read_eval_result
from agentr.store.run import Iteration
from agentr.store.transcripts import TRANSCRIPTS, as_row, write_transcripts
from agentr.trajectory import Start, Trajectory
from agentr.types import Ending, Task
from agentr.wording import amount

log = logging.getLogger(__name__)
_TOOL_LOSSES = {
    "tool_results_cut": "tool results were too long for the context or for max_result_characters, and were cut.",
    "tool_server_errors": "calls failed with an error of the MCP server itself, and count as failed steps.",
}
TURNS_AFTER_FAILURE = 50  # the paper's
_SEARCH_CALLS = "search_calls"
_SEED_PLACES = {Start.PLAIN: False, Start.PLANTED: True, Start.FROM_FAILURE: "from failure"}  # scores depend on these


async def evaluate_iteration(
    actor: Model,
    envs: Environments,
    settings: Eval,
    folder: Iteration,
    *,
    starting: Model,
    search: Search,
    tasks: Sequence[Task] = (),
) -> EvalResult:
    """Evaluate an iteration's actor and store the result. A stored one is returned, unless some of its tasks failed."""
    if folder.evaluation.exists():
        stored = read_eval_result(folder)
        if not stored.failed_tasks:
            return stored
    tasks = tasks or await envs.eval_tasks()
    result = await evaluate(
        actor,
        envs,
        tasks,
        settings,
        search=search,
        starting=starting.adapter,
        failures=folder.run.folder / FAILURES,
        transcripts=folder.folder / TRANSCRIPTS,
        playing=folder.folder / PLAYING,
        folder=folder,
    )
    limit_failures(result.as_json(), len(tasks), envs.runner.max_failed, folder.run)
    folder.run.record_metrics(folder.number, "eval", result.as_json("episodes"))
    write_evaluation(folder.evaluation, result, await conditions_of(envs, tasks))
    log.info("Iteration %d: %s.", folder.number, result.headline)
    return result


async def evaluate(
    actor: Model,
    envs: Environments,
    tasks: Sequence[Task],
    settings: Eval,
    *,
    search: Search | None = None,
    starting: Path | None = None,
    failures: Path | None = None,
    transcripts: Path | None = None,
    playing: Path | None = None,
    folder: Iteration | None = None,
    stage: str = "eval",
) -> EvalResult:
    """Score an actor. A task that hits a fault is counted, and has the outcome 0 in the means.

    `failures` is the file for the failures of the adapter `starting`, which plays any task that the file lacks.
    Every episode goes to the file `transcripts`. Faults are recorded under `folder` and `stage`. Until the end, each
    finished task is kept in the file `playing`, from which an interrupted evaluation carries on.
    """
    started = time.monotonic()
    runner = envs.runner.at(folder)
    prefixes = _stored_prefixes(settings, failures)
    unplayed = [task for task in tasks if settings.from_failure and task not in prefixes]
    if unplayed and settings.failures:
        log.warning(
            "%s lacks %d of these tasks; revision_from_failure leaves them out.", settings.failures, len(unplayed)
        )
        unplayed = []
    progress = await _Progress.of(playing, envs, tasks)
    is_starting = actor.adapter == starting  # no other actor's failures may fill the gaps
    if unplayed and not is_starting:
        starter = actor.with_adapter(starting)
        policy = await starter.load()
        policy.expect(len(unplayed))
        plain = settings.model_copy(update={"recovery": False, "from_failure": False, "search": False})
        first = Evaluation(policy, envs, plain, prefixes, keeps_failures=True)
        await runner.run("failures", unplayed, progress.keeping(first, starter, None))

    policy = await actor.load()
    policy.expect(len(tasks))
    evaluation = Evaluation(policy, envs, settings, prefixes, keeps_failures=bool(unplayed) and is_starting)
    results: list[TaskResult] = []
    faults = await runner.run(stage, tasks, progress.keeping(evaluation, actor, search), results.append)

    if failures and (unplayed or (settings.failures and prefixes and not failures.exists())):
        save_failures(failures, prefixes)
    if transcripts:
        played = (each.trajectories[start] for each in results for start in Start if start in each.trajectories)
        write_transcripts(transcripts, played)
    result = evaluation.result(tasks, results, faults, seconds=round(time.monotonic() - started, 1))
    if playing:
        playing.unlink(missing_ok=True)
    unplanted = [each for each in results if each.recovers_from not in (Start.FROM_FAILURE, *each.trajectories)]
    _warn(result, unplanted=len(unplanted) if settings.recovery else 0)
    return result


def evaluation_seed(task: Task) -> int:
    """Return the environment's seed for scoring a task. It is the same in every run, so that runs can be compared."""
    return derive_seed("evaluation", *task)


def _stored_prefixes(settings: Eval, own: Path | None) -> Prefixes:
    if settings.from_failure and settings.failures:
        return load_failures(Path(settings.failures).expanduser())
    if settings.from_failure and own and own.exists():
        return load_failures(own)
    return {}


class Evaluation:
    """One adapter's play. If it `keeps_failures`, they fill the gaps in `prefixes`."""

    def __init__(
        self,
        policy: Policy,
        envs: Environments,
        settings: Eval,
        prefixes: Prefixes,
        *,
        keeps_failures: bool,
        seeds: Mapping[Task, int] | None = None,
    ) -> None:
        self._policy = policy
        self._envs = envs
        self._settings = settings
        self._prefixes = prefixes
        self._keeps_failures = keeps_failures
        self._seeds = seeds or {}  # the environment's, for tasks that do not take the evaluation's own
        self.counts: dict[Task, Counter[str]] = defaultdict(Counter)
        self._share = 1 / (1 + settings.recovery + settings.from_failure + settings.search)  # of a task's progress
        self._labellers = {name: step_labeller(pool.spec) for name, pool in envs.items()}

    async def play_task(self, task: Task, search: Search | None) -> TaskResult:
        """Play a task from each start that the settings ask for."""
        result = TaskResult(task, recovers_from=self.recovers_from(task))

        async def plain_then_from_failure() -> None:
            await self.play(result, Start.PLAIN)
            if self._settings.from_failure and self._prefixes.get(task):
                await self.play(result, Start.FROM_FAILURE)
                self.counts[task]["failures_not_repeatable"] += Start.FROM_FAILURE not in result.trajectories

        plays = [plain_then_from_failure()]
        if self._settings.recovery and result.recovers_from is Start.PLANTED:
            plays.append(self.play(result, Start.PLANTED))
        await gather(plays)
        if search and self._settings.search:
            result.searched = await self._search(task, search)
        return result

    def recovers_from(self, task: Task) -> Start:
        """An agent's program takes a stray reply as a final answer, so its own real failures are used instead."""
        if self._settings.recovery and self._envs[task.env].spec.traits.starts_programs:
            return Start.FROM_FAILURE
        return Start.PLANTED

    async def play(self, result: TaskResult, start: Start) -> None:
        """Add one episode to `result`, unless the episode cannot be brought to that start."""
        task = result.task
        max_turns = turn_limit(self._envs[task.env], self._settings)
        if start is Start.FROM_FAILURE:
            max_turns = min(max_turns, TURNS_AFTER_FAILURE)
        seed = derive_seed(self._envs.seed, "evaluation", _SEED_PLACES[start], *task)
        with closing(await self._start(task)) as episode:
            if not await self._give_turns(episode, task, start):
                return
            given = len(episode.turns)
            actor = self._policy.actor(task)
            actor.temperature = self._settings.temperature
            with activity.part(self._share):
                ending = await play_out(actor, episode, max_turns, seed)
        if ending is Ending.CONTEXT and not episode.turns:
            raise self._policy.overflow("its first prompt")
        self.counts[task].update(actor.counts)
        self.counts[task].update({name: count for name, count in episode.counts.items() if name in _TOOL_LOSSES})
        self.add(result, episode.trajectory(ending, start, given))
        if start is Start.PLAIN:
            result.tokens = actor.counts["completion_tokens"]

    def add(self, result: TaskResult, trajectory: Trajectory) -> None:
        result.trajectories[trajectory.start] = trajectory
        result.reactions += reactions(trajectory, self._useless_steps(trajectory))
        if trajectory.start is Start.PLAIN and self._keeps_failures:
            self._prefixes.setdefault(result.task, cut_failure(trajectory))

    def place_of(self, task: Task) -> str:
        """Hash what shapes a task's episodes here: the settings, and any failure that it is handed."""
        prefix = self._prefixes.get(task)
        return digest(self._settings.model_dump(exclude={"tasks", "failures"}), prefix and prefix.actions)

    async def _start(self, task: Task) -> Episode:
        return await Episode.start(self._envs[task.env], task.id, self._seeds.get(task, evaluation_seed(task)))

    async def _give_turns(self, episode: Episode, task: Task, start: Start) -> bool:
        """Play the turns that come before the actor's own, and say whether it can go on from them."""
        prefix = self._prefixes.get(task)
        if start is Start.PLANTED:
            return await plant_mistakes(episode)
        if start is Start.FROM_FAILURE and prefix:
            return await replay_mistake(episode, prefix.turns)
        return True

    def _useless_steps(self, trajectory: Trajectory) -> list[bool]:
        """Mark the steps that the environment calls useless or, if it labels none, the planted ones."""
        labeller = self._labellers[trajectory.task.env]
        if labeller:
            return [label == "useless" for label in labeller(trajectory.task.id, trajectory.turns)]
        planted = trajectory.start is Start.PLANTED
        return [planted and index < trajectory.given for index in range(len(trajectory.turns))]

    async def _search(self, task: Task, settings: Search) -> float:
        actor = self._policy.actor(task)
        settings = settings.model_copy(update={"depth": turn_limit(self._envs[task.env], self._settings)})
        seed = derive_seed(self._envs.seed, "evaluation", "search", *task)
        with activity.part(self._share):
            tree = await grow_tree(actor, await self._start(task), settings, seed, enough=1.0)
        self.counts[task][_SEARCH_CALLS] += actor.counts["model_calls"]
        return tree.best_outcome

    def result(self, tasks: Sequence[Task], results: list[TaskResult], faults: list[str], seconds: float) -> EvalResult:
        counts: Counter[str] = Counter()
        for own in self.counts.values():
            counts.update(own)
        search_calls = counts.pop(_SEARCH_CALLS, 0)
        crashed = set(tasks) - {each.task for each in results}

        def scores(*envs: str) -> Scores:
            own = [task for task in crashed if task.env in envs]
            failed = [task for task in own if self._prefixes.get(task) is not None]
            in_recovery = sum(task in failed or self.recovers_from(task) is Start.PLANTED for task in own)
            return summarise([each for each in results if each.task.env in envs], len(own), len(failed), in_recovery)

        searched = estimate([each.searched for each in results if each.searched is not None], len(crashed))
        episodes = [TaskEpisodes.of(each.task, each.trajectories.values()) for each in results]
        split = self._settings.split
        if split == "test" and self._envs.scores_trained_tasks:
            split = "train"
        return EvalResult(
            **vars(scores(*self._envs)),
            search=SearchScore(*searched, search_calls) if self._settings.search else None,
            split=split,
            envs={name: scores(name) for name in self._envs},
            endings=dict(Counter(each.plain.ending for each in episodes)),
            failed_tasks=len(faults),
            failures=faults[:1],
            seconds=seconds,
            episodes=episodes,
            counts=dict(counts),
        )


class _Progress:
    """Keeps each finished task in a file, and hands back those that an earlier attempt played in just the same way."""

    def __init__(self, path: Path | None, worlds: dict[Task, str]) -> None:
        self._path = path
        self._worlds = worlds  # for each task, a digest of all but the actor that moves its score
        self._played = read_played(path) if path else {}

    @classmethod
    async def of(cls, path: Path | None, envs: Environments, tasks: Sequence[Task]) -> Self:
        if path is None:
            return cls(None, {})
        conditions = await conditions_of(envs, tasks)
        world = digest(sorted(conditions.settings.items()), envs.seed, list(map(source_digest, envs.values())))
        return cls(path, {task: digest(world, *task, conditions.contents[task.env].get(task.id)) for task in tasks})

    def keeping(
        self, evaluation: Evaluation, actor: Model, search: Search | None
    ) -> Callable[[Task], Coroutine[Any, Any, TaskResult]]:
        """Return the work on one task."""
        path, spec = self._path, actor.spec
        if path is None:
            return lambda task: evaluation.play_task(task, search)
        weights = actor.adapter and weights_digest(actor.adapter)
        player = digest(weights, spec.model, spec.sampling.model_dump(), spec.engine.int8, search and dict(search))

        async def play(task: Task) -> TaskResult:
            key = digest(player, self._worlds[task], evaluation.place_of(task))
            stored = self._played.get(key)
            if stored:
                result = TaskResult(task, recovers_from=evaluation.recovers_from(task))
                result.tokens, result.searched = stored.tokens, stored.searched
                evaluation.counts[task].update(stored.counts)
                for episode in stored.episodes:
                    evaluation.add(result, episode.trajectory())
                return result
            result = await evaluation.play_task(task, search)
            figures = {"tokens": result.tokens, "searched": result.searched, "counts": dict(evaluation.counts[task])}
            append_played(path, {"key": key, "episodes": list(map(as_row, result.trajectories.values())), **figures})
            return result

        return play


def _warn(result: EvalResult, *, unplanted: int) -> None:
    counts = Counter(result.counts)
    if counts["context_overflows"]:
        log.warning("%s ended as 'context', with the outcome so far.", amount(counts["context_overflows"], "episode"))
    if unplanted:
        log.warning(
            "Recovery leaves out %d tasks that could not go on after two planted mistakes. An environment names its "
            "mistakes in wrong_actions(). To skip this measure, set eval.recovery=false.",
            unplanted,
        )
    for name, loss in _TOOL_LOSSES.items():
        if counts[name]:
            log.warning("%d %s", counts[name], loss)
    if counts["failures_not_repeatable"]:
        log.warning("%d stored failures now play out differently, and are left out.", counts["failures_not_repeatable"])
    if counts["replies_without_action"] > counts["model_calls"] / 5:
        log.warning("%d of %d replies held no action.", counts["replies_without_action"], counts["model_calls"])
