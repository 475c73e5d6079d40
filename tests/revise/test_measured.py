"""Measured blame, on worlds whose true values are known and on trees that are built by hand."""

import asyncio
import cProfile
import pstats
import random

import pytest

from agentr.chat.messages import Conversation, Message
from agentr.chat.turns import Turn
from agentr.config import Splice
from agentr.revise.like_steps import LikeSteps
from agentr.revise.measured import MeasuredJudge
from agentr.revise.splicer import Splicer
from agentr.revise.tree_rows import tree_rows
from agentr.search.tree import Comparison, Tree
from agentr.types import Ending
from scripts.benchmarks import blame_worlds
from scripts.benchmarks.blame import score
from tests.revise.test_tree_rows import steps
from tests.support import pool_of
from tests.support import tree_of as played_tree
from tests.worlds import Lamp


@pytest.mark.parametrize("world", blame_worlds.TUNED, ids=lambda world: world.__name__)
def test_blame_is_right_and_errors_are_not_trained(world):
    marks = asyncio.run(score(world, ["measured"], tasks=6, seed=3))["measured"]
    assert marks["blamed_wrongly"] <= 0.02 * marks["blamed"] and marks["trained_wrongly"] <= 0.02 * marks["trained"]
    assert marks["covered"] >= 0.8 * marks["mixed"] > 0


def test_a_six_call_agent_costs_a_third_of_the_papers_search():
    marks = asyncio.run(score(blame_worlds.SixCalls, ["measured", "value"], tasks=6, seed=3))
    assert 3 * marks["measured"]["requests"] <= marks["value"]["requests"]
    assert marks["measured"]["revision"] >= 2 * marks["measured"]["mixed"]


def tree_of(*paths, task="t"):
    """Each path is its actions and then its outcome. An action with `!` gets an error, and one with `?` is refused."""
    tree = Tree("e", task, 0, Conversation((Message("user", task),)))
    for *actions, outcome in paths:
        node = tree.root
        for depth, action in enumerate(actions, 1):
            done = depth == len(actions)
            result = "Error: no." if action.startswith("!") else "ok"
            turn = Turn(f"Action: {action}", action, result, done=done, valid="?" not in action, outcome=outcome * done)
            node = next((child for child in node.children if child.turn == turn), None) or tree.add(node, turn)
            node.draws += 1
        node.ending = Ending.DONE
        node.record(1)
    return tree


def judge_of(tree, *others):
    like_steps = LikeSteps()
    for each in (tree, *others):
        like_steps.add(each)
    return MeasuredJudge(tree, like_steps, alpha=0.5)


def blamed(judge):
    return {node.turn.action: blame.ground for node in judge.tree.nodes[1:] if (blame := judge.blame(node))}


def rows_of(tree, **splice):
    return asyncio.run(tree_rows(Splicer(tree, Splice(**splice), 1, 0), judge_of(tree)))


def test_rollouts_that_pick_a_step_out_do_not_confirm_it_but_those_of_other_tasks_do():
    trees = [tree_of(*[("read", "say", 1)] * 4, *[("skim", "say", 0)] * 4, task=str(task)) for task in range(8)]
    assert blamed(judge_of(trees[0])) == blamed(judge_of(*trees[:3])) == {}
    assert blamed(judge_of(*trees)) == {"skim": "harmful"}


def test_a_trial_confirms_the_same_step_at_another_state_unless_a_good_path_holds_it():
    paths = [(way, step, "say", int(step == "read")) for way in "ab" for step in ("read", "skim")]
    for more, expected in (([], 2), ([("c", "skim", "say", 1)], 1)):
        tree = tree_of(*paths, *more)
        tree.root.children[0].children[1].trial = Comparison(1, 0, 8, 0.35)
        assert sum(map(bool, map(judge_of(tree).blame, tree.nodes[1:]))) == expected


def test_a_wasted_step_does_not_hide_the_harmful_one_after_it():
    rows = rows_of(tree_of(("a", "yes", 1), ("?x", "a", "yes", 1), ("?x", "a", "no", 0)))
    assert [(row.kind, row.blame.step) for row in rows.samples if row.blame] == [("revision", 1), ("correction", 3)]


def test_a_step_is_held_against_the_other_replies_on_average():
    tree = tree_of(("guess 1", 1), *[("guess 2", 0)] * 3, *[("look", "say 1", 1)] * 3, *[("look", "say 2", 0)] * 2)
    estimates = judge_of(tree).estimates
    assert estimates.compare(tree.root.children[2])[:2] == pytest.approx((0.25, 0.6))


def test_an_unlucky_outcome_convicts_nothing_once_the_reward_is_known_to_be_noisy():
    tree = tree_of(("yes", 1), ("indeed", 0))
    assert blamed(judge_of(tree)) == {"indeed": "harmful"}
    tree.nodes[2].replayed = (1, 0, 1)
    assert blamed(judge_of(tree)) == {}


def test_a_good_path_that_falls_short_of_the_best_is_counted_and_not_trained():
    rows = rows_of(tree_of(("a", "b", "end", 1), ("c", "slip", "end", 0.75)))
    assert [row.good_reward for row in rows.samples] == [1] and rows.dropped["good_below_best"] == 1


def test_only_the_first_wasted_step_is_blamed_and_a_later_one_is_not_trained_in_its_revision():
    rows = rows_of(tree_of(("!a", "b", "!c", "d", 1), ("b", "!c", "d", 1), ("!a", "b", "d", 1)))
    assert [row.cut for row in rows.samples if row.kind == "revision"] == [1]
    trained = [each.content for row in rows.samples for each in row.conversation.messages if each.loss]
    assert trained and not any("!" in reply for reply in trained)


def test_a_refused_step_in_a_lost_branch_is_revised_from_the_last_fork_that_led_to_success():
    rows = rows_of(tree_of(("a", "right", "end", 1), ("a", "stray", "?make", "end", 0)))
    (row,) = (row for row in rows.samples if row.kind != "good")
    assert (row.kind, row.fork, row.cut, row.blame.ground, rows.preferences) == ("revision", 1, 3, "wasted", [])


def test_a_small_cap_takes_the_earliest_fork_and_then_another():
    errors = [("a", "b", "?z", "end", 0), ("?x", "end", 0), ("?y", "end", 0)]
    rows = rows_of(tree_of(("a", "b", "c", "end", 1), *errors), max_pairs=2)
    assert [row.fork for row in rows.samples if row.kind == "revision"] == [0, 2]


def trained_actions(rows):
    return {each.content[8:] for row in rows.samples for each in row.conversation.messages if each.loss}


def test_a_rare_quirk_does_not_take_the_place_of_the_actors_usual_success():
    tree = tree_of(("a", "odd end", 1), *[("a", "end", 1)] * 5, ("a", "?x", "stop", 0))
    rows = rows_of(tree, max_good=1)
    assert {row.kind for row in rows.samples} == {"good", "revision"}
    assert "end" in trained_actions(rows) and "odd end" not in trained_actions(rows)


@pytest.mark.parametrize(("straight", "trained"), [(5, False), (1, True)])
def test_a_step_of_a_helpful_kind_is_a_detour_where_the_actor_mostly_does_without_it(straight, trained):
    paths = [*[("get a", "get b", "mix", "end", 1)] * 4, *[("get a", "mix", "end", 0)] * 4]
    others = [tree_of(*paths, task=str(task)) for task in range(8)]
    tree = tree_of(*[("get a", "mix", "end", 1)] * straight, *[("get a", "get b", "mix", "end", 1)] * 2)
    rows = asyncio.run(tree_rows(Splicer(tree, Splice(), 1, 0), judge_of(tree, *others)))
    assert ("get b" in trained_actions(rows)) == trained


def test_splicing_is_linear_in_the_size_of_a_tree():
    def calls_for_each_node(paths):
        rng, actions = random.Random(0), ["a", "b", "c", "d", "!e"]
        tree = tree_of(*((*rng.choices(actions, k=8), rng.randrange(2)) for _ in range(paths)))
        with cProfile.Profile() as profile:
            assert rows_of(tree).samples
        return pstats.Stats(profile).total_calls / len(tree.nodes)

    assert calls_for_each_node(800) < 1.5 * calls_for_each_node(100)


def measured_revisions(*episodes):
    async def run():
        async with pool_of(Lamp) as pool:
            tree, start = await played_tree(pool, *episodes)
            like_steps = LikeSteps()
            like_steps.add(tree)
            return await tree_rows(Splicer(tree, Splice(), 1, 0, start), MeasuredJudge(tree, like_steps, 0.5))

    return [steps(row) for row in asyncio.run(run()).samples if row.kind == "revision"]


def test_a_step_that_harms_in_other_tasks_is_trained_where_the_path_needs_it():
    async def good_row(*actions):
        async with pool_of(Lamp) as pool:
            tree, start = await played_tree(pool, actions)
            like_steps = LikeSteps()
            for task in range(8):
                other = tree_of(*[("read", "say", 1)] * 4, *[("buy", "say", 0)] * 4, task=str(task))
                other.env = tree.env
                like_steps.add(other)
            rows = await tree_rows(Splicer(tree, Splice(), 1, 0, start), MeasuredJudge(tree, like_steps, 0.5))
            return steps(rows.samples[-1])

    assert asyncio.run(good_row("take", "buy", "strike")) == "TAKE buy STRIKE"
    assert asyncio.run(good_row("take", "burn", "buy", "strike")) == "TAKE BURN BUY STRIKE"


def test_a_recovery_from_an_earlier_fork_does_not_repeat_what_the_failed_path_did():
    assert measured_revisions(["look", "take", "strike"], ["buy", "look", "dance"]) == [
        "buy look dance WAIT TAKE STRIKE"
    ]


def test_the_actors_own_reflection_is_not_followed_by_a_second():
    assert measured_revisions(["dance", "wait", "take", "strike"]) == ["dance WAIT TAKE STRIKE"]


def test_a_step_that_the_failed_path_took_too_is_trained_where_the_recovery_needs_it_again():
    good, bad = ["take", "burn", "buy", "strike"], ["buy", "burn", "dance"]
    assert measured_revisions(good, bad) == ["buy burn dance WAIT TAKE burn BUY STRIKE"]
