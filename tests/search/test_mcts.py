import math

import pytest

from agentr.chat.messages import Conversation
from agentr.chat.turns import Turn
from agentr.config import Search
from agentr.errors import ContextOverflow
from agentr.search.mcts import select, uct
from agentr.search.tree import Tree
from agentr.store.trees import load_tree, save_tree
from agentr.types import Ending
from tests.support import Scripted, choosing, search
from tests.worlds import Coin, Lamp

PLAYER = choosing("take", "strike", "burn", "look", "jump", "wait")


def shape(tree):
    return [(n.parent and n.parent.id, n.turn, n.visits, n.total, n.ending, n.expanded) for n in tree.nodes]


def test_uct():
    assert uct(0.5, 4, 16, 0.25) == pytest.approx(0.5 + 0.25 * math.sqrt(math.log(16) / 4))
    assert uct(0.0, 0, 16, 0.25) == math.inf


def test_rollouts_stay_in_the_tree_and_are_backed_up():
    tree = search(Lamp, Scripted(PLAYER), simulations=6, depth=5)
    assert tree.best_outcome == 1
    for node in tree.nodes:
        assert len({child.turn.action for child in node.children}) == len(node.children)
        if node.children:
            assert node.visits == sum(child.visits for child in node.children)
            assert node.total == sum(child.total for child in node.children)
        else:
            assert node.ending == (Ending.DONE if node.turn.done else Ending.TURNS)
            assert node.turn.done or node.depth == 5
            assert node.value == node.turn.outcome
    assert sum(node.expanded for node in tree.nodes) == 6


def test_selection_follows_value():
    tree = search(Lamp, Scripted(choosing("take", "strike", "burn")), simulations=2, width=12, depth=4, exploration=0)
    assert [node.turn.action for node in tree.root.children if node.expanded] == ["take"]


def two_branches(*, visits, totals):
    """A root with the expanded steps a and b, each with two steps that are not."""
    tree = Tree("env", "t", 0, Conversation(()))
    tree.root.expanded, tree.root.visits = True, sum(visits)
    for name, count, total in zip("ab", visits, totals, strict=True):
        step = tree.add(tree.root, Turn(name, name, ""))
        step.expanded, step.visits, step.total = True, count, total
        for _ in range(2):
            tree.add(step, Turn(name, name, ""))
    return tree


@pytest.mark.parametrize(("exploration", "chosen"), [(0, "a"), (0.25, "b")])
def test_exploration_favours_the_branch_with_few_visits(exploration, chosen):
    (node,) = select(two_branches(visits=(100, 2), totals=(60, 1)), Search(exploration=exploration))
    assert node.turn.action == chosen


def test_rollouts_under_way_send_the_next_simulation_elsewhere():
    nodes = select(two_branches(visits=(4, 4), totals=(2.1, 2)), Search(in_flight=2))
    assert [node.turn.action for node in nodes] == ["a", "b"]


@pytest.mark.parametrize("in_flight", [1, 4])
def test_the_tree_depends_on_neither_timing_nor_crowding(in_flight):
    settings = {"simulations": 9, "depth": 5, "in_flight": in_flight}
    calm = search(Coin, Scripted(PLAYER), concurrency=1, **settings)
    rushed = search(Coin, Scripted(PLAYER, jitter=True), concurrency=256, max_instances=2, **settings)
    assert shape(calm) == shape(rushed) and calm.counts == rushed.counts
    assert shape(calm) != shape(search(Coin, Scripted(PLAYER), seed=1, **settings))


def test_simulations_in_flight_fill_larger_batches():
    one, four = Scripted(PLAYER, jitter=True), Scripted(PLAYER, jitter=True)
    search(Lamp, one, simulations=9, depth=6)
    tree = search(Lamp, four, simulations=9, depth=6, in_flight=4, concurrency=256)
    assert four.peak > 1.5 * one.peak and sum(node.expanded for node in tree.nodes) == 9


def test_no_more_requests_are_in_flight_than_allowed():
    search(Lamp, sampler := Scripted(PLAYER, jitter=True), concurrency=3)
    assert sampler.peak == 3


def test_every_draw_has_its_own_seed():
    search(Lamp, sampler := Scripted(PLAYER), simulations=8, depth=4)
    assert len({request.seed for request in sampler.requests}) == len(sampler.requests) > 100


@pytest.mark.parametrize("in_flight", [1, 3])
def test_equal_actions_merge_and_an_exhausted_tree_asks_for_nothing(in_flight):
    sampler = Scripted(lambda request: f"Thought: {request.seed}\nAction: look")
    tree = search(Lamp, sampler, simulations=500, width=4, rollouts=2, depth=3, in_flight=in_flight)
    assert len(tree.nodes) == 4 and tree.counts["simulations"] == 3
    assert len(sampler.requests) == (4 + 2 + 2) + (4 + 2) + 4


def test_a_prompt_is_the_path_that_the_tree_holds():
    sampler = Scripted(lambda request: f"Thought: {request.seed}\n{PLAYER(request)}")
    tree = search(Lamp, sampler, simulations=4, depth=4)
    paths = {tuple(turn.reply for turn in node.turns()) for node in tree.nodes}
    assert all(tuple(m.content for m in request.messages[2::2]) in paths for request in sampler.requests)


@pytest.mark.parametrize("budget", [{"max_calls": 37}, {"max_tokens": 37 * 5}])
def test_a_budget_is_never_exceeded(budget):
    tree = search(Lamp, sampler := Scripted(PLAYER), simulations=50, depth=5, **budget)
    assert 30 <= len(sampler.requests) <= 37 and tree.counts["rollouts_over_budget"] > 0
    assert any(node.finished for node in tree.nodes)


def test_an_overflow_ends_one_episode_and_is_not_scored():
    def player(request):
        if any("gone" in message.content for message in request.messages):
            raise ContextOverflow("too long")
        return PLAYER(request)

    tree = search(Lamp, Scripted(player), simulations=6, depth=5)
    overflowed = [node for node in tree.nodes if node.ending == Ending.CONTEXT]
    assert overflowed and all(node.visits == 0 and not node.finished for node in overflowed)
    assert tree.counts["context_overflows"] >= len(overflowed) and tree.best_outcome == 1


def test_invented_observations_are_counted_and_not_stored():
    tree = search(Lamp, Scripted(lambda _: "Action: take\nObservation: Light!\nAction: strike"), depth=2)
    assert tree.counts["replies_trimmed"] == tree.counts["model_calls"]
    assert {node.turn.reply for node in tree.nodes[1:]} == {"Action: take"}


def test_a_tree_survives_its_file(tmp_path):
    sampler = Scripted(lambda request: PLAYER(request) if request.seed % 5 else "Hm \ud800")
    tree = search(Coin, sampler, simulations=5, depth=5)
    save_tree(tree, tmp_path / "tree.json")
    loaded = load_tree(tmp_path / "tree.json")
    assert (shape(loaded), loaded.opening, loaded.counts) == (shape(tree), tree.opening, tree.counts)
