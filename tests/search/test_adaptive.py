import asyncio
import itertools

import pytest

from agentr.config import Search
from agentr.envs.episode import Episode
from agentr.errors import BackendError
from agentr.search.estimates import confirms
from agentr.search.grow import grow_tree
from agentr.search.rollouts import Rollouts
from agentr.store.tree_checkpoint import TreeCheckpoint
from agentr.store.trees import save_tree
from tests.support import Scripted, actor_of, agentr, choosing, pool_of, search, sets, tree_of
from tests.worlds import Lamp


class Errand:
    """Three steps, of which `drop` silently loses the task. With `flips`, every fifth seed gets the other reward."""

    instructions = "Run the errand."
    blocking = False
    flips = False

    def tasks(self, split):
        return ["t"]

    def reset(self, task, seed):
        self.actions, self.seed = [], seed
        return "Go."

    def step(self, action):
        self.actions.append(action)
        won = ("drop" not in self.actions) != (self.flips and self.seed % 5 == 1)
        return ("ok", 0.0, False) if len(self.actions) < 3 else ("end", float(won), True)


class NoisyErrand(Errand):
    flips = True


def errand_runner(request):
    return choosing("hold", "drop")(request) if len(request.messages) == 4 else choosing("walk", "run")(request)


@pytest.mark.parametrize(("action", "requests"), [("walk", 8 * 3), ("drop", 24 * 3)])
def test_a_task_with_one_outcome_is_only_played(action, requests):
    assert search(Errand, Scripted(choosing(action)), adaptive=True).counts["model_calls"] == requests


def test_a_task_that_is_never_solved_is_left_to_the_guide(scripted, tmp_path):
    scripted.policy = choosing("dance")
    given = (
        "build-trees",
        "--env",
        "tests.worlds:GuidedLamp",
        "--model",
        "m",
        "--tasks",
        1,
        "--json",
        *sets(search__depth=2),
    )
    alone = agentr(*given, "--out", tmp_path / "alone").json
    guided = agentr(*given, "--out", tmp_path / "guided", *sets(guide__source="expert")).json
    assert (alone["model_calls"], guided["model_calls"]) == (24 * 2, 8 * 2)


def test_the_harmful_step_is_confirmed_on_rollouts_that_stay_in_the_tree():
    tree = search(Errand, Scripted(errand_runner), adaptive=True)
    confirmed = [node for node in tree.nodes if confirms(node.trial)]
    assert {(node.turn.action, node.trial.before, node.trial.after) for node in confirmed} == {("drop", 1, 0)}
    assert tree.root.visits >= 8 + sum(node.trial.rollouts for node in confirmed)
    assert sum(len(node.replayed) for node in tree.nodes) == 12


def test_a_noisy_reward_is_found_out_without_a_request():
    tree = search(NoisyErrand, Scripted(errand_runner), adaptive=True, simulations=1)
    assert all(len(node.replayed) == 7 for node in tree.nodes if node.finished)
    assert tree.counts["model_calls"] == 8 * 3


def test_a_simulation_that_fails_takes_its_replays_back():
    async def run():
        async with pool_of(Lamp) as pool:
            return await tree_of(pool, ["jump"])

    tree, start = asyncio.run(run())
    with pytest.raises(BackendError), Rollouts(tree, actor_of(None), start, Search(), 0).simulation():
        tree.nodes[1].replayed = (1.0,)
        raise BackendError("stopped")
    assert tree.nodes[1].replayed == ()


def grown(folder, world, sampler, concurrency=64):
    """The bytes of the tree, or None if the search was stopped."""

    async def run():
        async with pool_of(world) as pool:
            start = await Episode.start(pool, "t", 0)
            checkpoint = TreeCheckpoint(folder / "checkpoint.json", start.opening, 10**9)
            return await grow_tree(actor_of(sampler, concurrency), start, Search(depth=5), 0, None, checkpoint)

    try:
        save_tree(asyncio.run(run()), folder / "tree.json")
    except BackendError:
        return None
    (folder / "checkpoint.json").unlink(missing_ok=True)
    return (folder / "tree.json").read_bytes()


PLAYERS = [(NoisyErrand, errand_runner), (Lamp, choosing("take", "take", "strike", "strike", "burn", "look"))]


@pytest.mark.parametrize(("world", "player"), PLAYERS, ids=["noisy", "exact"])
def test_the_tree_does_not_depend_on_timing(world, player, tmp_path):
    trees = {grown(tmp_path, world, Scripted(player, jitter=True), concurrency) for concurrency in (1, 3, 64, 64)}
    assert len(trees) == 1 and b'"trial"' in trees.pop()


@pytest.mark.parametrize(("world", "player"), PLAYERS, ids=["noisy", "exact"])
def test_a_search_that_is_stopped_anywhere_goes_on_to_the_same_tree(world, player, tmp_path):
    whole = Scripted(player)
    expected = grown(tmp_path, world, whole)
    for stop in range(20, len(whole.requests), len(whole.requests) // 12):

        def failing(request, stop=stop, count=itertools.count()):  # noqa: B008
            if next(count) >= stop:
                raise BackendError("stopped")
            return player(request)

        assert grown(tmp_path, world, Scripted(failing, jitter=True)) is None
        assert grown(tmp_path, world, Scripted(player, jitter=True)) == expected
