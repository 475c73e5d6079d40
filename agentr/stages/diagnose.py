"""Play each task once, as an evaluation does, and replay the failures. What is stored is not paid for again."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from agentr.config import Settings
from agentr.diagnosis.actions import Keywords
from agentr.diagnosis.failure import Failure, add_episode, end_of
from agentr.diagnosis.findings import Case, blamed_step, crashed_case, replayed_case, unreplayed_case
from agentr.diagnosis.replaying import CRASHED_ROUNDS, USUAL_ROUNDS, next_round, replay_failure
from agentr.envs.episode import Episode
from agentr.errors import ReplayMismatch, RequestFault
from agentr.evaluation.measures import TaskResult
from agentr.files import sanitize
from agentr.runtime.environments import Environments, turn_limit
from agentr.runtime.policy import Model, Policy
from agentr.runtime.tasks import TASK_FAULTS
from agentr.search.grow import episodes_at_once, new_tree
from agentr.search.rollouts import Rollouts
from agentr.search.tree import Tree
from agentr.seeds import derive_seed
from agentr.stages.evaluate import Evaluation
from agentr.store.damage import Damaged
from agentr.store.run import Run
from agentr.store.transcripts import read_transcripts, write_transcripts
from agentr.store.tree_checkpoint import TreeCheckpoint
from agentr.store.trees import save_tree, whole_tree
from agentr.trajectory import Start, Trajectory
from agentr.types import Ending, Task

log = logging.getLogger(__name__)
_EXCEPTION = re.compile(r"\b[A-Z]\w*(?:Error|Exception|Exceeded)\b")


class Earlier(NamedTuple):
    """What another command has played with the same actor."""

    episodes: Mapping[Task, Trajectory] = {}
    trees: Mapping[Task, Tree] = {}


class Diagnoser:
    """One actor's first plays and replays, kept in `work`."""

    def __init__(
        self, actor: Model, envs: Environments, settings: Settings, tasks: Sequence[Task], work: Run, earlier: Earlier
    ) -> None:
        self._actor, self._envs, self._settings, self._tasks = actor, envs, settings, tasks
        self._work, self._searched = work, earlier.trees
        self._crashes: dict[Task, Exception] = {}  # of first plays; the next command tries them again
        self._stops: dict[Task, str] = {}  # why a replay could not go on
        self._played: dict[Task, Trajectory] = {}
        self._trees: dict[Task, Tree] = {}
        for task in tasks:
            episode = self._stored_play(task) or earlier.episodes.get(task)
            if episode:
                self._played[task] = episode
                tree = whole_tree(self._tree_path(task))
                if tree and end_of(tree, episode):
                    self._trees[task] = tree

    def _tree_path(self, task: Task) -> Path:
        return self._work.folder / "trees" / self._work.iteration(1).tree_path(*task).name

    def _play_path(self, task: Task) -> Path:
        return self._work.folder / "plays" / f"{self._tree_path(task).name}l"

    def _stored_play(self, task: Task) -> Trajectory | None:
        path = self._play_path(task)
        try:
            return next(read_transcripts(path), None) if path.exists() else None
        except Damaged:
            log.warning("%s is damaged, so its task is played again.", path)
            return None

    @property
    def episodes(self) -> list[Trajectory]:
        return [self._played[task] for task in self._tasks if task in self._played]

    @property
    def outcomes(self) -> dict[Task, float | None]:
        """The outcome of each first play. A crash counts as 0."""
        return dict.fromkeys(self._crashes, 0.0) | {episode.task: episode.outcome for episode in self.episodes}

    @property
    def unplayed(self) -> list[Task]:
        return [task for task in self._tasks if task not in self._played and task not in self._crashes]

    @property
    def unexplained(self) -> list[Trajectory]:
        """The failures whose replay has yet to begin or to end."""
        failures = (each for each in self.episodes if each.failed and each.ending is not Ending.CONTEXT)
        return [each for each in failures if (failure := self._failure(each)) is None or next_round(failure)]

    @property
    def counts(self) -> Counter[str]:
        return sum((Counter(tree.counts) for tree in self._trees.values()), Counter[str]())

    def _failure(self, episode: Trajectory) -> Failure | None:
        tree = self._trees.get(episode.task)
        end = tree and end_of(tree, episode)
        return Failure(tree, end) if tree and end and end.finished else None

    async def play(self) -> None:
        """Play the tasks that have no episode yet."""
        tasks = self.unplayed
        if not tasks:
            return
        policy = await self._actor.load()
        policy.expect(len(tasks))
        plain = self._settings.eval.model_copy(update={"recovery": False, "from_failure": False, "search": False})
        seeds = {task: tree.seed for task, tree in self._searched.items()}
        evaluation = Evaluation(policy, self._envs, plain, {}, keeps_failures=False, seeds=seeds)

        async def play_once(task: Task) -> None:
            result = TaskResult(task)
            try:
                await evaluation.play(result, Start.PLAIN)
            except TASK_FAULTS as fault:
                self._crashes[task] = fault
                return
            self._played[task] = result.trajectories[Start.PLAIN]
            write_transcripts(self._play_path(task), [self._played[task]])

        await self._envs.runner.run("play", tasks, play_once)

    async def replay(self) -> None:
        tasks = [episode.task for episode in self.unexplained]
        if not tasks:
            return
        policy = await self._actor.load()
        policy.expect(len(tasks))

        async def replay_or_stop(task: Task) -> None:
            try:
                await self._replay(policy, self._played[task])
            except TASK_FAULTS as fault:
                self._stops[task] = sanitize(f"The replay stopped: {fault}")

        runner = self._envs.runner.with_episodes(episodes_at_once(self._settings.search))
        await runner.run("replay", tasks, replay_or_stop)
        if self._stops:
            task, why = next(iter(self._stops.items()))
            log.warning("%d replays could not go on, such as that of %s task %r. %s", len(self._stops), *task, why)
        if self.counts[CRASHED_ROUNDS]:
            log.warning("%d rounds of replays crashed, and count for no step.", self.counts[CRASHED_ROUNDS])

    async def _replay(self, policy: Policy, episode: Trajectory) -> None:
        task, path = episode.task, self._tree_path(episode.task)
        start = await self._start(episode)
        limit = turn_limit(self._envs[task.env], self._settings.eval)
        tree = self._trees[task] = self._trees.get(task) or self._first_tree(start, episode, limit)
        end = end_of(tree, episode)
        assert end is not None
        search = self._settings.search.model_copy(update={"depth": limit, "simulations": USUAL_ROUNDS})
        rollouts = Rollouts(tree, policy.actor(task), start, search, derive_seed(self._envs.seed, "diagnosis", *task))
        await replay_failure(rollouts, end, TreeCheckpoint(path, start.opening, self._settings.checkpoint_seconds))
        save_tree(tree, path)

    async def _start(self, episode: Trajectory) -> Episode:
        start = await Episode.start_of(self._envs[episode.task.env], episode)
        if start is None:
            raise ReplayMismatch("the task now opens differently. See agentr check.")
        start.close()
        return start

    def _first_tree(self, start: Episode, episode: Trajectory, limit: int) -> Tree:
        """Begin with the task's searched tree, if its rollouts would have ended alike under this turn limit."""
        tree = self._searched.get(episode.task)
        if tree and start.pool.repeatable and (tree.seed, tree.opening) == (episode.seed, episode.opening):
            capped = (node.depth for node in tree.nodes if node.ending is Ending.TURNS)
            if all(depth == limit for depth in capped) and all(n.depth < limit + n.finished for n in tree.nodes):
                tree.counts = {}
                add_episode(tree, episode)
                return tree
        tree = new_tree(start)
        add_episode(tree, episode)
        return tree

    def cases(self) -> list[Case]:
        """Make a finding of each failure, from whatever has been played."""
        failures = filter(None, map(self._failure, self.episodes))
        successes = [turn for episode in self.episodes if not episode.failed for turn in episode.turns]
        successes += (step.turn for failure in failures for step in failure.solved)
        keywords = Keywords(((episode.task, episode.turns) for episode in self.episodes), successes)
        found = []
        for task in self._tasks:
            episode = self._played.get(task)
            if task in self._crashes:
                found.append(crashed_case(task, _crash_kind(self._crashes[task]), sanitize(str(self._crashes[task]))))
            elif episode and episode.failed:
                found.append(self._case(episode, keywords))
        return found

    def _case(self, episode: Trajectory, keywords: Keywords) -> Case:
        failure = self._failure(episode)
        if failure and (blamed_step(failure)[0] or next_round(failure) is None):
            return replayed_case(episode, failure, keywords)
        return unreplayed_case(episode, self._stops.get(episode.task, "Its budget ended before the replay did."))

    async def trees_to_train_on(self, tasks: Sequence[Task]) -> list[Tree]:
        """Return a tree for each of these tasks that was played. A confirmed step carries its comparison."""
        trees = []

        async def add(task: Task) -> None:
            episode = self._played[task]
            failure = self._failure(episode)
            if failure:
                step, confirmed = blamed_step(failure)
                if step and confirmed:
                    step.trial = step.trial or failure.estimates.compare(step)
                trees.append(failure.tree)
            elif not episode.failed:
                trees.append(self._first_tree(await self._start(episode), episode, len(episode.turns)))

        played = [task for task in tasks if task in self._played and task not in self._stops]
        await replace(self._envs.runner, max_failed=1.0).run("store", played, add)
        return trees


def _crash_kind(fault: Exception) -> str:
    if isinstance(fault, RequestFault):
        return "a request to the model fails"
    named = _EXCEPTION.findall(str(fault))
    return f"crashes with {named[-1]}" if named else "crashes"
