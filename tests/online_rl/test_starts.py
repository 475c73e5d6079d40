"""Groups that start after a mistake, and what a turn cap does to recovery."""

import asyncio
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

from agentr.config import load_settings
from agentr.envs.episode import Episode
from agentr.online_rl.credit.algorithms import assign_credit
from agentr.online_rl.rollouts import GroupSampler
from agentr.online_rl.starts import GroupStart, GroupStarts, StartKind, paths_to_mistakes, play_mistake, trees_of
from agentr.runtime.environments import Environments
from agentr.search.tree import Tree
from agentr.store.run import Run
from agentr.store.trees import save_tree
from agentr.types import Step, Task
from tests.online_rl.test_rl_rewards import Reciter
from tests.support import pool_of

TASK = Task("stairs", "a")


class Stairs:
    instructions = ""
    reward_range = (-2, 1)
    blocking = False

    def tasks(self, split):
        return ["a", "b"]

    def reset(self, task, seed):
        self.height, self.seed = 0, seed
        return "Two steps."

    def step(self, action):
        self.height += action == "up"
        reward = {"slip": -0.25}.get(action, float(self.height == 2))
        return Step(f"{action} at {self.height}, {self.seed}", reward, self.height == 2, action != "slip")

    def wrong_actions(self):
        return ["slip"]


def in_stairs(work):
    async def run():
        async with pool_of(Stairs) as pool:
            return await work(pool)

    return asyncio.run(run())


def group_of(plays, kind="plain", **rl):
    settings, scripts = load_settings(overrides={"rl": {"group_size": len(plays), **rl}}), iter(plays)
    policy = SimpleNamespace(actor=lambda task: Reciter(next(scripts)))

    async def sample(pool):
        mistake = await play_mistake(pool, GroupStart(TASK, StartKind(kind)), 0)
        return await GroupSampler(
            policy, pool, TASK, settings.rl, settings.rl.max_turns, 0, Counter(), mistake
        ).sample()

    earned = [rollout.earned for rollout in in_stairs(sample)]
    return earned, [credit.advantages[0] for credit in assign_credit([earned], settings.rl)]


def test_a_tight_turn_cap_punishes_the_reflection_itself():
    plays = [["slip", "wait", "up", "up"], ["slip", "up", "up"]]
    assert group_of(plays, max_turns=3)[1][0] < 0 and group_of(plays, max_turns=4)[1] == [0, 0]


def test_a_given_mistake_is_neither_trained_nor_charged_nor_counted_as_a_turn():
    (recovered, stuck), advantages = group_of([["wait", "up", "up"], ["slip"] * 3], "planted", max_turns=3)
    assert (recovered.rewards, recovered.lengths) == ([0, 0, 1], [1, 1, 1]) and stuck.rewards == [-0.25] * 3
    assert recovered.states[0] == stuck.states[0] and recovered.states[0].startswith("slip at 0")
    assert len(recovered.states) == 3 and advantages[0] > 0 > advantages[1]


async def grown(pool, task):
    """Paths that win, one of them after a refused step, and one that dawdles and never wins."""
    start = await Episode.start(pool, task, 5)
    start.close()
    tree = Tree("stairs", task, 5, start.opening)
    for actions in (["up", "up"], ["up", "slip", "slip", "up"], ["sit", "sit"]):
        episode, node = start.at([]), tree.root
        for action in actions:
            turn = await episode.act(action)
            node = next((child for child in node.children if child.turn == turn), None) or tree.add(node, turn)
        episode.close()
        for each in node.lineage():
            each.visits, each.total = each.visits + 1, each.total + episode.done
    return tree


def test_mistakes_come_from_planting_and_from_trees_of_training_tasks_alike(tmp_path):
    async def starts(pool):
        for task in ("a", "held-out"):
            save_tree(await grown(pool, task), Run(tmp_path).iteration(1).tree_path("stairs", task))
        settings = load_settings(overrides={"rl.groups": 4})
        envs = Environments(settings.environments)
        envs["stairs"] = pool
        source = GroupStarts(envs, settings.rl, [TASK, Task("stairs", "b")], trees_of(tmp_path / "iter-01/adapter"))
        drawn = [start for step in range(1, 21) for start in await source.of_step(step)]
        assert Counter(start.kind for start in drawn) == {"plain": 60, "planted": 10, "tree": 10}
        episodes = [(await play_mistake(pool, start, 0)).episode for start in drawn if start.kind == "tree"]
        return {(each.task, each.seed, *(turn.action for turn in each.turns)) for each in episodes}

    assert in_stairs(starts) == {("a", 5, "up", "slip"), ("a", 5, "sit")}


def test_a_trees_mistake_that_now_plays_out_otherwise_is_not_used():
    async def replayed(pool):
        path, _ = await paths_to_mistakes(await grown(pool, "a"))
        assert await play_mistake(pool, GroupStart(TASK, StartKind.TREE, path), 0)
        return await play_mistake(pool, GroupStart(TASK, StartKind.TREE, replace(path, seed=6)), 0)

    assert in_stairs(replayed) is None
