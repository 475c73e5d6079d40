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
from contextlib import suppress
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from agentr.config import Settings
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.errors import EnvironmentFault
from agentr.evaluation.mistakes import plant_mistakes, replay_failure
from agentr.runtime.environments import Pools, turn_limit
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed, rng_for, shuffled
from agentr.store.failures import GivenTurn
from agentr.store.run import Run
from agentr.store.trees import whole_tree
from agentr.types import Task

log = logging.getLogger(__name__)
_TREES_TRIED = 16  # for one group
_TASKS_MEASURED = 5
_MISTAKE_AND_REFLECTION = 2


class Start(NamedTuple):
    task: Task
    kind: str = "plain"  # or planted, tree, or no_mistake_found
    tree: Tree | None = None
    mistake: Node | None = None


def first_mistakes(tree: Tree) -> list[Node]:
    """Steps that were refused, or after which every rollout failed, on a path that had been going well."""

    def wrong(node: Node) -> bool:
        return not node.turn.valid or (node.visits > 0 and node.total == 0)

    found, sound = [], [tree.root] if tree.root.total > 0 else []
    while sound:
        for child in sound.pop().children:
            if not wrong(child):
                sound.append(child)
            elif not (child.turn.done or child.turn.reflection):
                found.append(child)
    return found


def _tree_paths(adapter: str | None) -> list[Path]:
    """Of the run that `adapter` names, or that it lies in."""
    if adapter is None:
        return []
    folder = Path(adapter).expanduser()
    run = Run(folder.parent.parent if folder.name == "adapter" else folder)
    return [path for iteration in run.iterations() for path in iteration.tree_paths()]


class Starts:
    def __init__(self, pools: Pools, settings: Settings, tasks: Sequence[Task]) -> None:
        self._pools = pools
        self._settings = settings
        self._tasks = tasks
        self._trainable = set(tasks)  # a tree may be of a task that this run holds out
        self._trees = _tree_paths(settings.adapter)
        self._share = settings.rl.after_mistake
        if self._share and not (self._trees or any(pool.offers("wrong_actions") for pool in pools.values())):
            log.info("No group starts after a mistake: that needs wrong_actions(), or a run with trees as --adapter.")
            self._share = 0

    def of_step(self, step: int) -> list[Start]:
        """Tasks are drawn from one shuffled pass after another."""
        count, seed = self._settings.rl.groups, self._settings.seed
        places = {place: divmod(place, len(self._tasks)) for place in range((step - 1) * count, step * count)}
        passes = {n: shuffled(self._tasks, seed, "rl tasks", n) for n in {n for n, _ in places.values()}}
        return [self._start(place, passes[number][index]) for place, (number, index) in places.items()]

    def _start(self, place: int, task: Task) -> Start:
        # Mistakes are counted over the whole run, so that the share holds however few groups a step has.
        earlier, now = (math.floor(round(count * self._share, 9)) for count in (place, place + 1))
        if now == earlier:
            return Start(task)
        plantable = self._pools[task.env].offers("wrong_actions")
        from_tree = self._from_tree(place) if now % 2 or not plantable else None
        return from_tree or Start(task, "planted" if plantable else "no_mistake_found")

    def _from_tree(self, place: int) -> Start | None:
        rng = rng_for(self._settings.seed, "rl mistake", place)
        for path in rng.sample(self._trees, min(len(self._trees), _TREES_TRIED)):
            tree = whole_tree(path)
            if tree and Task(tree.env, tree.task) in self._trainable and (mistakes := first_mistakes(tree)):
                return Start(Task(tree.env, tree.task), "tree", tree, rng.choice(mistakes))
        return None


async def play_mistake(pool: EnvPool, start: Start, seed: int) -> Episode | None:
    """A closed episode that has just made the start's mistake. None if there is none, or it plays out otherwise now."""
    if start.kind not in ("planted", "tree"):
        return None
    episode = await Episode.start(pool, start.task.id, start.tree.seed if start.tree else derive_seed(seed, "mistake"))
    try:
        if start.tree is None or start.mistake is None:
            if not await plant_mistakes(episode):
                return None
            return episode.at(episode.turns[: rng_for(seed, "planted").randint(1, len(episode.turns))])
        given = [
            GivenTurn(turn.reply, turn.action, turn.observation, turn.recorded, turn.reasoning, turn.calls)
            for turn in start.mistake.turns()
        ]
        return episode if episode.opens_as(start.tree.opening) and await replay_failure(episode, given) else None
    finally:
        episode.close()


async def turn_cap_warnings(pools: Pools, settings: Settings, tasks: Sequence[Task]) -> list[str]:
    """Where the way back only just fits, a rollout that reflects runs out of turns, and RL learns not to."""
    warnings = []
    for name, pool in pools.items() if settings.eval.recovery or settings.rl.after_mistake else ():
        cap = settings.rl.max_turns or turn_limit(pool, settings.eval)
        solution = await _solution_turns(pool, [task.id for task in tasks if task.env == name])
        if solution and cap < (needed := solution + _MISTAKE_AND_REFLECTION):
            warnings.append(
                f"A rollout of {name} ends after {cap} turns, but a mistake, a reflection and a solution take "
                f"{needed} or more. RL will count reflecting as a loss, and may undo recovery. Raise rl.max_turns."
            )
    return warnings


async def _solution_turns(pool: EnvPool, ids: list[str]) -> int | None:
    """A typical demonstration's length, or 1 if there is none. None if the environment has no mistake to survive."""
    if not pool.offers("wrong_actions"):
        return 1 if pool.max_turns is None or pool.max_turns > _MISTAKE_AND_REFLECTION else None
    lengths = []
    for id in shuffled(ids, "turn cap")[:_TASKS_MEASURED]:
        with suppress(EnvironmentFault):  # the steps meet and count any fault
            episode = await Episode.start(pool, id, 0)
            episode.close()
            if await episode.ask("wrong_actions"):
                solves = pool.offers("demonstration") and not pool.format_demonstrations
                lengths.append(max(1, len(await episode.ask("demonstration"))) if solves else 1)
    return median_high(lengths) if lengths else None
