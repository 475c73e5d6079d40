"""Time a few small trees, and work out from them what a full search would cost. Nothing is stored."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from agentr.chat.messages import Conversation, Message
from agentr.config import Search
from agentr.errors import EnvironmentFault, RequestFault
from agentr.runtime.environments import Environments
from agentr.runtime.policy import Model
from agentr.search.adaptive import PLAYS_OF_A_FAILING_TASK, first_plays
from agentr.search.grow import grow_tree
from agentr.search.tree import Tree
from agentr.seeds import derive_seed
from agentr.types import Ending, Task

ENVIRONMENT_WORK = ("env_resets", "env_steps", "tool_runs")
_EPISODES_OF_A_TEST = 2.5  # times `search.width`: both sides, a look or two, and each from about half-way


@dataclass
class Pilot:
    search: Search
    started: int
    trees: list[Tree] = field(default_factory=list)
    openings: dict[Task, Conversation] = field(default_factory=dict)
    faults: list[tuple[Task, Exception]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # of trees that ran out of time too
    seconds: float = 0.0

    @property
    def seconds_per_call(self) -> float:
        return self.seconds / max(1, self.counts["model_calls"])

    @property
    def calls_per_episode(self) -> float:
        """The mean length of an episode, or the turn cap if none ended in time."""
        ends = [node for tree in self.trees for node in tree.nodes if node.finished and node.visits]
        return fmean([end.depth for end in ends], [end.visits for end in ends]) if ends else self.search.depth

    @property
    def capped_share(self) -> float:
        """The share of episodes that only the turn cap ended."""
        ends = [node for tree in self.trees for node in tree.nodes if node.finished and node.visits]
        return fmean([end.ending is Ending.TURNS for end in ends], [end.visits for end in ends]) if ends else 1.0

    def calls_per_tree(self, search: Search) -> float:
        """Forecast the model requests of one task's tree."""
        steps = self.calls_per_episode
        episodes = [_episodes(tree, search, steps) for tree in self.trees] or [_episodes(None, search, steps)]
        calls = steps * fmean(episodes)
        return min(calls, search.max_calls or calls)

    def scale(self, search: Search) -> float:
        """Forecast how many times the work of one of these trees a tree of `search` takes."""
        if search.adaptive and search != self.search:
            return self.calls_per_tree(search) / self.calls_per_tree(self.search)
        return search.simulations * search.rollouts / (self.search.simulations * self.search.rollouts)


def _episodes(tree: Tree | None, search: Search, steps: float) -> float:
    """Forecast a task's search in whole episodes, from the outcomes that its pilot had."""
    if not search.adaptive:
        return search.simulations * search.width * search.rollouts / 2  # equal replies merge, and rollouts start late
    outcomes = {node.turn.outcome for node in tree.nodes if node.finished} if tree else set()
    if outcomes == {1.0}:
        return first_plays(search)
    if len(outcomes) == 1:
        return first_plays(search) * min(search.simulations, PLAYS_OF_A_FAILING_TASK)
    tests = min(search.simulations - 1, steps)  # a short episode soon runs out of steps to suspect
    return first_plays(search) + tests * search.width * _EPISODES_OF_A_TEST


async def run_pilot(actor: Model, envs: Environments, tasks: Sequence[Task], search: Search, seconds: float) -> Pilot:
    """Grow a tree for each task, and stop those that are unfinished after `seconds`."""
    policy = await actor.load()
    await policy.actor(tasks[0]).complete(Conversation((Message("user", "Hello."),)), 0, 1, 0.0)  # loads the model
    pilot, started, before = Pilot(search, len(tasks)), time.monotonic(), _environment_work(envs)

    async def build(task: Task) -> None:
        player = policy.actor(task)
        try:
            start = await envs.start(task, 1)
            pilot.openings[task] = start.opening
            pilot.trees.append(await grow_tree(player, start, search, derive_seed(envs.seed, *task)))
        except (EnvironmentFault, RequestFault) as fault:
            pilot.faults.append((task, fault))
        finally:
            pilot.counts.update(player.counts)

    running = [asyncio.create_task(build(task)) for task in tasks]
    try:
        done, _ = await asyncio.wait(running, timeout=seconds)
    finally:
        for each in running:
            each.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    for each in done:
        each.result()
    pilot.seconds = time.monotonic() - started
    pilot.counts.update(_environment_work(envs) - before)
    return pilot


def _environment_work(envs: Environments) -> Counter[str]:
    """Count resets, steps and tool runs, replays included."""
    return Counter({key: sum(pool.counts[key] for pool in envs.values()) for key in ENVIRONMENT_WORK})
