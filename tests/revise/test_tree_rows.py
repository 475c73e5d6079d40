import asyncio
from dataclasses import replace

import pytest

from agentr import Step
from agentr.chat.verdicts import QUESTION
from agentr.config import load_settings
from agentr.errors import ContextOverflow
from agentr.revise.audit import StoredCut
from agentr.revise.evidence import ValueJudge
from agentr.revise.judges import ActorJudge, EndJudge
from agentr.revise.pairs import find_pairs
from agentr.revise.reflections import SENTENCES
from agentr.revise.replay import Repair
from agentr.revise.splicer import Splicer
from agentr.revise.tree_rows import tree_rows
from agentr.types import Ending
from tests.support import Scripted, actor_of, choosing, pool_of, search, tree_of
from tests.worlds import Lamp

GOOD = ["take", "strike"]


def blaming(*actions):
    def policy(request):
        if not request.messages[-1].content.endswith(QUESTION):
            return choosing("buy", "take", "strike")(request)
        bad = request.messages[-2].content.removeprefix("Action: ") in actions
        return "It wastes time.\nJudgement: Bad" if bad else "Judgement: Good"

    return Scripted(policy)


def spliced(*episodes, sampler=None, visits=1, env=Lamp, edit=None, **splice):
    settings = load_settings(overrides={"splice": {"judge": "actor" if sampler else "end", **splice}})

    async def run():
        async with pool_of(env) as pool:
            tree, start = await tree_of(pool, *episodes, visits=visits)
            if edit:
                edit(tree)
            judges = {
                "actor": ActorJudge(actor_of(sampler), tree, settings.splice, {}),
                "value": ValueJudge(tree, settings.splice),
                "end": EndJudge(),
            }
            start = None if settings.splice.replay == "off" else start
            repair = Repair(lambda: actor_of(sampler), settings.splice_spec.repair)
            splicer, judge = Splicer(tree, settings.splice, 1, 0, start), judges[settings.splice.judge]
            return await tree_rows(splicer, judge, repair=repair if settings.splice.replay == "repair" else None)

    result = asyncio.run(run())
    result.revisions = [row for row in result.samples if row.kind == "revision"]
    lost = sum(n for reason, n in result.dropped.items() if not reason.startswith(("good_", "preference_", "verdict_")))
    assert result.counts["pairs"] == len(result.revisions) + lost
    for row in result.samples:
        assert [m.role for m in row.conversation.messages] == ["system"] + ["user", "assistant"] * (
            len(row.conversation.messages) // 2
        )
    return result


def steps(row):
    """Actions, those with loss in capitals."""
    replies = [
        (m.content.rpartition("Action: ")[2], m.loss) for m in row.conversation.messages if m.role == "assistant"
    ]
    assert not any(m.loss for m in row.conversation.messages if m.role != "assistant")
    return " ".join(action.upper() if loss else action for action, loss in replies)


def test_the_cut_falls_on_the_first_bad_step_and_the_good_branch_starts_at_the_fork():
    (row,) = spliced(GOOD, ["take", "buy", "look", "look"], sampler=blaming("look")).revisions
    assert steps(row) == "take buy look WAIT STRIKE"
    assert (row.fork, row.cut, row.cut_found, row.replay) == (1, 3, True, "verified")
    assert (row.good_reward, row.bad_reward, row.judge) == (1, 0, "actor")
    assert row.conversation.messages[-2].content == "ok."
    assert row.conversation.messages[-3].content.split("\n")[0].removeprefix("Thought: ") in SENTENCES


@pytest.mark.parametrize("sampler", [None, blaming(), Scripted(lambda _: "I cannot say.")])
def test_without_a_bad_verdict_the_cut_falls_on_the_last_step_that_is_no_reflection(sampler):
    (row,) = spliced(GOOD, ["look", "buy", "wait"], sampler=sampler).revisions
    assert steps(row) == "look buy WAIT TAKE STRIKE" and not row.cut_found


def test_a_judge_prompt_that_is_too_long_is_unparsed():
    def overflow(request):
        raise ContextOverflow("too long")

    (row,) = spliced(GOOD, ["look", "buy"], sampler=Scripted(overflow)).revisions
    assert (row.cut, row.cut_found) == (2, False)


def test_each_node_is_judged_once_and_none_after_the_first_bad_one():
    sampler = blaming("look")
    spliced(GOOD, ["buy", "look", "burn"], ["buy", "look", "buy"], ["buy", "buy"], sampler=sampler)
    asked = sorted(tuple(m.content[8:] for m in request.messages[2::2]) for request in sampler.requests)
    assert asked == [("buy",), ("buy", "buy"), ("buy", "look")]
    assert sampler.requests[0].messages[-1].content == f"A new match.\n\n{QUESTION}"


def test_the_reflection_can_be_the_judges_reason():
    (row,) = spliced(GOOD, ["look"], sampler=blaming("look"), reflection="judge").revisions
    assert row.conversation.messages[4].content == "Thought: It wastes time.\nAction: wait"


def test_replay_drops_an_episode_that_could_not_have_happened():
    result = spliced(GOOD, ["burn"], ["look"])
    (row,) = result.revisions
    assert steps(row) == "look WAIT TAKE STRIKE"
    assert row.conversation.messages[-2].content == "You take the lamp after 1 looks."
    assert result.replay == {"possible": 1, "dropped": 1} and result.dropped["replay_failed"] == 1


def test_without_replay_the_splice_is_text():
    (row,) = spliced(GOOD, ["burn", "jump"], replay="off").revisions
    assert steps(row) == "burn jump WAIT TAKE STRIKE" and row.replay == "off"


def test_repair_searches_on_until_the_actor_really_recovers():
    result = spliced(GOOD, ["burn"], sampler=blaming("burn"), replay="repair")
    (row,) = result.revisions
    assert steps(row) in ("burn WAIT BUY TAKE STRIKE", "burn WAIT TAKE BUY STRIKE")
    assert row.replay == "repaired" and result.replay == {"repaired": 1}


def test_a_repair_that_finds_nothing_is_dropped():
    result = spliced(GOOD, ["burn"], sampler=Scripted(choosing("jump")), judge="end", replay="repair")
    assert result.revisions == [] and result.replay == {"dropped": 1}


def test_a_recovery_that_repeats_the_blamed_action_is_dropped():
    result = spliced(GOOD, ["look", "take"])
    assert result.revisions == [] and result.dropped["repeats_the_error"] == 1


def test_a_step_refused_only_in_the_replay_gets_no_loss_and_nor_do_those_that_led_to_it():
    (row,) = spliced(["look", *GOOD], ["take"]).revisions
    assert steps(row) == "take WAIT look take STRIKE"


def test_a_cut_on_the_episodes_end_moves_back_only_onto_a_step_that_the_tree_blames():
    (row,) = spliced(GOOD, ["dance", "jump"], sampler=blaming("jump")).revisions
    assert steps(row) == "dance WAIT TAKE STRIKE" and not row.cut_found
    right_then_wrong = spliced(["look", *GOOD], ["take", "jump"], sampler=blaming("jump"), min_visits=99)
    assert right_then_wrong.revisions == [] and right_then_wrong.dropped["terminal_error"] == 1
    result = spliced(GOOD, ["take", "jump"])
    assert result.revisions == [] and result.dropped["terminal_error"] == 1
    (only,) = result.preferences
    assert (only.pair.chosen.content, only.pair.rejected.content, only.fork) == ("Action: strike", "Action: jump", 1)


def test_a_good_path_trains_neither_refused_steps_nor_needless_reflections():
    (row,) = spliced(["wait", "strike", "wait", "take", "wait", "strike"]).samples
    assert steps(row) == "wait strike WAIT TAKE wait STRIKE"


@pytest.mark.parametrize(("visits", "expected"), [(4, (1, True)), (1, (2, False))])
def test_a_drop_in_value_needs_enough_visits(visits, expected):
    (row,) = spliced(["look", "buy", *GOOD], ["buy", "take"], judge="value", visits=visits).revisions
    assert (row.cut, row.cut_found) == expected


@pytest.mark.parametrize(
    ("good", "bad", "blamed"),
    [(GOOD, ["buy", "take"], "buy"), (["take", "look", "strike"], ["look"] * 3, "look look")],
)
def test_the_value_judge_blames_a_legal_step_that_no_good_path_needs(good, bad, blamed):
    (row,) = spliced(good, bad, judge="value", min_visits=99, replay="off").revisions
    assert steps(row).startswith(f"{blamed} WAIT") and row.cut_found


def test_a_step_that_a_revision_blames_has_no_loss_in_any_row():
    episodes = (GOOD, ["look", *GOOD], ["look", "burn"], ["dance"])
    result = spliced(*episodes, sampler=blaming("look", "dance"), verdict_rows=8)
    assert "look WAIT TAKE STRIKE" in map(steps, result.revisions)
    assert "look TAKE STRIKE" in [steps(row) for row in result.samples if row.kind == "good"]
    assert not any("LOOK" in steps(row) for row in result.samples)
    assert not any(each.pair.chosen.content == "Action: look" for each in result.preferences)


@pytest.mark.parametrize("cap", [1, 2, 3, 4])
def test_a_cut_that_fails_its_replay_leaves_its_place_under_the_cap_to_another(cap):
    lost = [["burn", word] for word in ("a", "b", "c", "d", "e", "f")]
    sound = [["look", word] for word in ("g", "h", "i", "j")]
    result = spliced(GOOD, *lost, *sound, sampler=blaming(*"abcdefghij"), max_pairs=cap)
    assert len(result.revisions) == cap


def test_revisions_can_keep_several_errors_in_a_row_but_no_sound_step_after_them():
    episodes = [[word, "dance", "sing", "take"] for word in "abcdefghijklmnopqrstuvwx"]
    result = spliced(GOOD, *episodes, judge="value", max_errors=4)
    assert {row.cut for row in result.revisions} == {1, 2, 3}


def thinking(tree):
    for node in tree.nodes[1:]:
        node.turn = replace(node.turn, reply=f"Thought: Hm.\n{node.turn.reply}")


def thoughts(row):
    return [m.content.startswith("Thought: ") for m in row.conversation.messages if m.role == "assistant"]


@pytest.mark.parametrize("replay", ["verify", "off"])
def test_only_the_errors_lose_their_thoughts(replay):
    episodes = [["take", word, "dance"] for word in "abcdefgh"]
    rows = spliced(
        GOOD, *episodes, edit=thinking, judge="value", max_errors=2, drop_thoughts=1, replay=replay
    ).revisions
    assert {tuple(thoughts(row)) for row in rows} == {(True, False, True, True), (True, False, False, True, True)}
    assert all(steps(row).endswith(" WAIT STRIKE") and steps(row).startswith("take ") for row in rows)


def test_a_revision_without_thoughts_is_found_in_its_tree_and_in_no_other():
    trees = []

    def keep(tree):
        thinking(tree)
        trees.append(tree)

    options = {"edit": keep, "judge": "value", "max_errors": 2, "drop_thoughts": 1}
    rows = spliced(GOOD, *(["take", word, "dance"] for word in "abcdefgh"), **options).revisions
    spliced(GOOD, *(["take", word, "dance"] for word in "ijklmnop"), **options)
    cuts = [StoredCut.of(row) for row in rows]
    assert {cut.cut for cut in cuts} == {2, 3}
    assert all(cut.bad_path(trees[0]) and not cut.bad_path(trees[1]) for cut in cuts)


@pytest.mark.parametrize(("share", "seen"), [(0, {True}), (0.5, {True, False})])
def test_a_share_of_the_revisions_drops_thoughts(share, seen):
    rows = spliced(GOOD, *"abcdefghijkl", edit=thinking, drop_thoughts=share).revisions
    assert {thoughts(row)[0] for row in rows} == seen


def test_a_step_that_one_revision_blames_has_no_loss_in_the_recovery_of_another():
    class Slow(Lamp):
        def step(self, action):
            return ("A yawn.", 0.0, False) if action == "yawn" else super().step(action)

    good = ["take", "yawn", "strike"]
    result = spliced(
        good, ["look"], ["take", "yawn", "burn"], ["take", "dance", "strike"], env=Slow, sampler=blaming("look", "yawn")
    )
    assert sorted(map(steps, result.revisions)) == ["look WAIT TAKE yawn STRIKE", "take yawn WAIT dance STRIKE"]


class Fading(Lamp):
    """Each look costs a twentieth of the reward."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return Step(observation, reward * (1 - self.looks / 20), *rest)


@pytest.mark.parametrize(("tolerance", "alpha", "kept"), [(0.01, 0.5, 0), (0.06, 0.5, 1), (0.06, 1.0, 0)])
def test_a_replay_may_fall_short_by_the_tolerance_but_not_below_alpha(tolerance, alpha, kept):
    assert len(spliced(GOOD, ["look"], env=Fading, tolerance=tolerance, alpha=alpha).revisions) == kept


@pytest.mark.parametrize(("margin", "cut"), [(0.3, 1), (0.6, 2)])
def test_a_drop_in_value_must_reach_the_margin(margin, cut):
    episodes = (["take", "look", "strike"], ["look", *GOOD], ["look", "burn"])
    rows = spliced(*episodes, judge="value", visits=4, margin=margin, replay="off").revisions
    assert [row.cut for row in rows if row.fork == 0] == ([cut] if cut == 1 else [])
    assert any(steps(row).startswith("look burn WAIT") for row in rows)


def test_no_more_pairs_are_judged_than_max_candidates():
    sampler = blaming(*"abcdef")
    result = spliced(GOOD, *"abcdef", sampler=sampler, max_candidates=2)
    assert len(sampler.requests) == len(result.revisions) == 2 and result.dropped["over_cap"] == 4


def test_a_repair_searches_for_repair_simulations():
    def calls(simulations):
        sampler = Scripted(choosing("look", "buy"))
        spliced(GOOD, ["burn"], sampler=sampler, judge="end", replay="repair", repair_simulations=simulations)
        return len(sampler.requests)

    assert 0 < 2 * calls(1) < calls(4)


def test_good_rows_keep_to_their_cap_and_the_cleanest_come_first():
    result = spliced(["dance", *GOOD], ["look", *GOOD], GOOD, max_good=2)
    assert list(map(steps, result.samples)) == ["TAKE STRIKE", "LOOK TAKE STRIKE"]
    assert result.dropped["good_over_cap"] == 1


def test_a_small_cap_takes_both_early_and_late_errors():
    episodes = [["a"], ["b"], ["c"], ["take", "d"]]
    assert sorted(row.fork for row in spliced(GOOD, *episodes, sampler=blaming(*"abcd"), max_pairs=2).revisions) == [
        0,
        1,
    ]


@pytest.mark.parametrize("replay", ["verify", "off"])
def test_an_inline_reflection_opens_the_next_real_reply(replay):
    (row,) = spliced(GOOD, ["look"], style="inline", reflections="Oops.", replay=replay).revisions
    assert steps(row) == "look TAKE STRIKE"
    (marked,) = [message for message in row.conversation.messages if message.reflection]
    assert marked.content == "Thought: Oops.\nAction: take"


def test_a_repaired_revision_can_be_inline():
    (row,) = spliced(GOOD, ["burn"], sampler=blaming("burn"), replay="repair", style="inline").revisions
    assert steps(row) in ("burn BUY TAKE STRIKE", "burn TAKE BUY STRIKE")
    assert [message.reflection for message in row.conversation.messages if message.loss] == [True, False, False]


def test_the_cap_takes_found_cuts_and_different_errors_first():
    same_error = [["look"] * count + ["dance"] for count in range(4)]
    result = spliced(GOOD, ["buy", "buy"], *same_error, ["look", "sing"], sampler=blaming("dance", "sing"), max_pairs=2)
    assert sorted(steps(row).split(" WAIT")[0].split()[-1] for row in result.revisions) == ["dance", "sing"]
    assert result.dropped["over_cap"] == 4


def test_alpha_admits_its_own_value_and_the_gap_must_exceed_beta():
    class Scored(Lamp):
        def step(self, action):
            return "Paid.", float(action), True

    def pairs(alpha, beta):
        result = spliced(["1"], ["0.8"], ["0.5"], env=Scored, replay="off", alpha=alpha, beta=beta)
        return sorted((row.good_reward, row.bad_reward) for row in result.revisions)

    assert pairs(1.0, 0.2) == [(1, 0.5)]
    assert pairs(1.0, 0.1) == [(1, 0.5), (1, 0.8)]
    assert pairs(0.5, 0.5) == []


def test_unfinished_episodes_are_never_paired():
    result = spliced(GOOD, ["look"], edit=lambda tree: setattr(tree.nodes[-1], "ending", Ending.CONTEXT))
    assert result.counts["pairs"] == 0 and result.counts["unfinished_paths"] == 1


def test_verdict_rows_are_balanced_and_labelled_by_evidence():
    result = spliced(GOOD, ["dance"], ["take", "burn", "look"], ["take", "burn", "buy"], visits=2, verdict_rows=8)
    rows = [row for row in result.samples if row.kind == "verdict"]
    labels = {
        row.conversation.messages[-3].content[8:]: row.conversation.messages[-1].content.split()[-1] for row in rows
    }
    assert labels == {"dance": "Bad", "take": "Good", "burn": "Bad", "strike": "Good"}
    assert all([m.loss for m in row.conversation.messages].count(True) == 1 for row in rows)


@pytest.mark.parametrize("seed", range(5))
def test_pairs_of_random_trees_share_nodes_up_to_the_fork(seed):
    tree = search(Lamp, Scripted(choosing("take", "strike", "burn", "look")), seed=seed, depth=5)
    pairs = find_pairs(tree, 0.5, 0.2, seed)
    assert {pair.bad for pair in pairs} == {node for node in tree.nodes if node.finished and not node.turn.outcome}
    for pair in pairs:
        bad, good = pair.bad.path(), pair.good.path()
        assert bad[: pair.fork] == good[: pair.fork] and bad[pair.fork] is not good[pair.fork]
