"""Where each group starts. Some start after a mistake, since an actor that seldom errs seldom gets to recover.

Half of the mistakes are one or two of the environment's `wrong_actions()`. The others come from the trees of the run
that `--adapter` names: a training task's path, up to its first step that was refused or never led to a reward. Either
source may stand in for the other. `starts` counts each kind, and the groups for which none was found. The rollouts of
such a group share an environment seed. Evaluation plants the same kind of mistake on other tasks, so
`revision_from_failure` is the more independent measure.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import closing, suppress
from enum import StrEnum
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from agentr.chat.verdicts import Verdict
from agentr.config import Eval, Rl
from agentr.envs.contract import Hooks
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.errors import EnvironmentFault
from agentr.evaluation.mistakes import plant_mistakes, replay_mistake
from agentr.online_rl.rollouts import Mistake
from agentr.revise.blame import first_errors
from agentr.runtime.environments import Environments, turn_limit
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed, rng_for, shuffled
from agentr.store.run import Run
from agentr.store.trees import whole_tree
from agentr.trajectory import Start, Trajectory
from agentr.types import Task

log = logging.getLogger(__name__)
_TREES_TRIED = 16  # for one group
_TASKS_MEASURED = 5
_MISTAKE_AND_REFLECTION = 2


class StartKind(StrEnum):
    PLAIN = "plain"
    PLANTED = "planted"
    TREE = "tree"
    NO_MISTAKE_FOUND = "no_mistake_found"


class GroupStart(NamedTuple):
    task: Task
    kind: StartKind = StartKind.PLAIN
    path: Trajectory | None = None  # of a tree, through its first error


class _DeadEndJudge:
    """Blames a step that was refused, or after which every rollout failed."""

    async def verdict(self, node: Node) -> Verdict:
        if not node.turn.valid or (node.visits > 0 and node.total == 0):
            return Verdict("bad")
        return Verdict("uncertain")


async def paths_to_mistakes(tree: Tree) -> list[Trajectory]:
    """Return the paths through each first error that the episode survived. A tree that never earned has none."""
    if tree.root.total <= 0:
        return []
    task = Task(tree.env, tree.task)
    errors = [node for node in await first_errors(tree, _DeadEndJudge()) if not node.turn.done]
    return [Trajectory(task, tree.seed, tree.opening, tuple(node.turns()), node.turn.outcome) for node in errors]


def trees_of(adapter: str | None) -> list[Path]:
    """List the trees of the run that `adapter` names, or that it lies in."""
    if adapter is None:
        return []
    folder = Path(adapter).expanduser()
    run = Run(folder.parent.parent if folder.name == "adapter" else folder)
    return [path for iteration in run.iterations() for path in iteration.tree_paths()]


class GroupStarts:
    def __init__(self, envs: Environments, rl: Rl, tasks: Sequence[Task], trees: Sequence[Path]) -> None:
        self._envs = envs
        self._groups = rl.groups
        self._tasks = tasks
        self._trainable = set(tasks)  # a tree may be of a task that this run holds out
        self._trees = trees
        self._share = rl.after_mistake
        if self._share and not (trees or any(pool.offers(Hooks.wrong_actions) for pool in envs.values())):
            log.info("No group starts after a mistake: that needs wrong_actions(), or a run with trees as --adapter.")
            self._share = 0

    async def of_step(self, step: int) -> list[GroupStart]:
        """Choose a step's starts. Tasks are drawn from one shuffled pass after another."""
        starts = []
        passes: dict[int, list[Task]] = {}
        for place in range((step - 1) * self._groups, step * self._groups):
            number, index = divmod(place, len(self._tasks))
            if number not in passes:
                passes[number] = shuffled(self._tasks, self._envs.seed, "rl tasks", number)
            starts.append(await self._start(place, passes[number][index]))
        return starts

    async def _start(self, place: int, task: Task) -> GroupStart:
        # Mistakes are counted over the whole run, so that the share holds however few groups a step has.
        earlier, now = (math.floor(round(count * self._share, 9)) for count in (place, place + 1))
        if now == earlier:
            return GroupStart(task)
        if not self._envs[task.env].offers(Hooks.wrong_actions):
            return await self._from_tree(place) or GroupStart(task, StartKind.NO_MISTAKE_FOUND)
        planted = GroupStart(task, StartKind.PLANTED)
        if now % 2:
            return await self._from_tree(place) or planted
        return planted

    async def _from_tree(self, place: int) -> GroupStart | None:
        rng = rng_for(self._envs.seed, "rl mistake", place)
        for path in rng.sample(self._trees, min(len(self._trees), _TREES_TRIED)):
            tree = whole_tree(path)
            if tree is None or Task(tree.env, tree.task) not in self._trainable:
                continue
            mistakes = await paths_to_mistakes(tree)
            if mistakes:
                return GroupStart(Task(tree.env, tree.task), StartKind.TREE, rng.choice(mistakes))
        return None


async def play_mistake(pool: EnvPool, start: GroupStart, seed: int) -> Mistake | None:
    """Make the start's mistake. Return None if it has none, or if that plays out otherwise now."""
    if start.kind is StartKind.PLANTED:
        with closing(await Episode.start(pool, start.task.id, derive_seed(seed, "mistake"))) as episode:
            if await plant_mistakes(episode):
                kept = rng_for(seed, "planted").randint(1, len(episode.turns))
                return Mistake(episode.at(episode.turns[:kept]), Start.PLANTED)
    elif start.path:
        opened = await Episode.start_of(pool, start.path)
        if opened is None:
            return None
        with closing(opened):
            if await replay_mistake(opened, start.path.turns):
                return Mistake(opened, Start.FROM_FAILURE)
    return None


def turn_cap(pool: EnvPool, rl: Rl, evaluation: Eval) -> int:
    return rl.max_turns or turn_limit(pool, evaluation)


async def turn_cap_warnings(envs: Environments, rl: Rl, tasks: Sequence[Task]) -> list[str]:
    """Warn where the way back only just fits: a rollout that reflects runs out of turns, and RL learns not to."""
    if not (envs.spec.eval.recovery or rl.after_mistake):
        return []
    warnings = []
    for name, pool in envs.items():
        cap = turn_cap(pool, rl, envs.spec.eval)
        solution = await _solution_turns(pool, [task.id for task in tasks if task.env == name])
        if solution and cap < solution + _MISTAKE_AND_REFLECTION:
            warnings.append(
                f"A rollout of {name} ends after {cap} turns, but a mistake, a reflection and a solution take "
                f"{solution + _MISTAKE_AND_REFLECTION} or more. RL will count reflecting as a loss, and may undo "
                "recovery. Raise rl.max_turns."
            )
    return warnings


async def _solution_turns(pool: EnvPool, ids: list[str]) -> int:
    """Measure a typical demonstration, or say 1 if there is none. Return 0 if there is no mistake to survive."""
    if not pool.offers(Hooks.wrong_actions):
        limit = pool.traits.max_turns
        return int(limit is None or limit > _MISTAKE_AND_REFLECTION)
    solves = pool.offers(Hooks.demonstration) and not pool.traits.format_demonstrations
    lengths = []
    for id in shuffled(ids, "turn cap")[:_TASKS_MEASURED]:
        with suppress(EnvironmentFault):  # the steps meet and count any fault
            episode = await Episode.start(pool, id, 0)
            episode.close()
            if await episode.wrong_actions():
                lengths.append(max(1, len(await episode.solution())) if solves else 1)
    return median_high(lengths or [0])
