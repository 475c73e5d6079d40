import asyncio
from collections import Counter

import pytest

from agentr.chat.grammar import DEFAULT_GRAMMAR, scripted_reply
from agentr.config import load_settings
from agentr.envs.tools.grammar import ToolGrammar
from agentr.revise.guidance import Expert, Teacher
from agentr.revise.judges import EndJudge
from agentr.revise.splicer import Splicer
from agentr.revise.tree_rows import tree_rows
from tests.revise.test_tree_rows import steps, thinking, thoughts
from tests.support import Scripted, actor_of, choosing, pool_of, tree_of
from tests.worlds import GuidedLamp


class NoShop(GuidedLamp):
    def expert(self):
        return super().expert() if self.matches else None


class WrongExpert(GuidedLamp):
    def expert(self):
        return ["jump"]


def guided(*episodes, env=GuidedLamp, teacher=None, edit=None, labeller=None, **splice):
    settings = load_settings(overrides={"splice": {"judge": "end", **splice}})

    async def run():
        async with pool_of(env) as pool:
            tree, start = await tree_of(pool, *episodes)
            if edit:
                edit(tree)
            guide = Expert(start, labeller)
            if teacher:
                guide = Teacher(lambda: actor_of(teacher), EndJudge(), 30, Counter())
            return await tree_rows(Splicer(tree, settings.splice, 1, 0, start), EndJudge(), guide=guide)

    return asyncio.run(run())


def test_the_expert_plays_on_from_the_first_step_that_did_not_help():
    (row,) = guided(["take", "burn", "look"], max_pairs=1).samples
    assert steps(row) == "take burn WAIT BUY STRIKE"
    assert (row.kind, row.guide, row.replay, row.cut, row.good_reward) == ("revision", "expert", "verified", 2, 1)
    assert row.as_row()["guide"] == "expert"
    assert row.conversation.messages[-1].content == "Thought: All is ready.\nAction: strike"


def test_a_guided_revision_can_show_its_error_without_the_thought():
    row, *_ = guided(["take", "burn", "look"], edit=thinking, drop_thoughts=1).samples
    assert (steps(row), thoughts(row)[:3]) == ("take burn WAIT BUY STRIKE", [True, False, True])


def test_a_tree_with_a_good_path_gets_no_guidance():
    rows = guided(["take", "strike"], ["look"]).samples
    assert len(rows) == 2 and not any("guide" in row.as_row() for row in rows)


@pytest.mark.parametrize(("env", "error"), [(GuidedLamp, "jump"), (NoShop, "burn")])
def test_where_nothing_mends_the_error_the_guide_shows_what_to_do_instead(env, error):
    row, _ = guided(["take", error], env=env).samples
    assert (steps(row), row.kind, row.guide) == ("take STRIKE", "good", "expert")


def test_the_expert_also_plays_the_whole_task_if_the_cap_leaves_room():
    assert list(map(steps, guided(["take", "burn"]).samples)) == ["take burn WAIT BUY STRIKE", "TAKE STRIKE"]


def test_a_path_that_only_ran_out_of_turns_is_not_blamed():
    rows = guided(["take"])
    assert list(map(steps, rows.samples)) == ["TAKE STRIKE"] and rows.dropped["guided_no_error_found"] == 1


def test_a_step_that_the_environment_calls_useful_is_not_blamed():
    def labeller(task, turns):
        return ["useful" if turn.action == "look" else "useless" for turn in turns]

    assert steps(guided(["look", "burn"]).samples[0]).startswith("look WAIT")
    assert steps(guided(["look", "burn"], labeller=labeller).samples[0]).startswith("look burn WAIT")


def test_a_guide_that_fails_yields_no_row_and_is_counted():
    result = guided(["look"], ["dance"], env=WrongExpert)
    assert result.samples == [] and result.dropped["guided_not_solved"] == 2
    assert result.dropped["guided_whole_not_solved"] == 1


def test_guided_rows_keep_to_the_cap_and_blame_each_step_once():
    result = guided(["a", "x"], ["a", "y"], ["b"], ["c"], max_pairs=9)
    assert sum(row.kind == "revision" for row in result.samples) == 3 and result.dropped["guided_same_cut"] == 1
    result = guided(["a"], ["b"], ["c"], max_pairs=1, style="inline")
    assert len(result.samples) == 1 and result.dropped["guided_over_cap"] == 2
    assert steps(result.samples[0]).endswith(" TAKE STRIKE") and "WAIT" not in steps(result.samples[0])


def test_a_teachers_refused_steps_get_no_loss():
    (row,) = guided(["dance"], teacher=Scripted(choosing("take", "strike", "hop"))).samples
    assert row.guide == "teacher" and steps(row).endswith("STRIKE") and "HOP" not in steps(row)


CALL = '<tool_call>{"name": "find", "arguments": {"item": "rope"}}</tool_call>'


@pytest.mark.parametrize(
    ("grammar", "item", "text", "action"),
    [
        (DEFAULT_GRAMMAR, "take", "Action: take", "take"),
        (DEFAULT_GRAMMAR, "Action: take", "Action: take", "take"),
        (DEFAULT_GRAMMAR, "Thought: So.\nAction: take", "Thought: So.\nAction: take", "take"),
        (ToolGrammar(()), CALL, "", CALL),
        (ToolGrammar(()), f"Look first.\n{CALL}", "Look first.", CALL),
        (ToolGrammar(()), "42", "42", "42"),
        (
            ToolGrammar((), answer_tags=True),
            "So.\n<answer>42</answer>",
            "So.\n<answer>42</answer>",
            "<answer>42</answer>",
        ),
    ],
)
def test_a_scripted_item_is_an_action_or_a_whole_reply(grammar, item, text, action):
    assert scripted_reply(grammar, item)[:2] == (text, action)
