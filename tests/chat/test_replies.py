import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentr.chat.replies import Reply, parse_reply
from agentr.chat.verdicts import parse_verdict


@pytest.mark.parametrize(
    "text",
    [
        "Action: open hatch",
        "**Action:** open hatch",
        "**Action**: open hatch",
        "**Action: open hatch**",
        "Action: `open hatch`",
        "Action 3: open hatch",
        "Action:\nopen hatch",
        "Thought\uff1a先开门。\nAction\uff1aopen hatch",
        "Action:\n```\nopen hatch\n```",
        "ACTION: open hatch\r\n",
        "Thought: It is shut. Action: open hatch",
        "Thought: my last Action: failed.\n\nAction: open hatch",
        "Action: open hatch Observation: It opens.",
    ],
)
def test_markdown_and_layout_around_the_label_are_ignored(text):
    assert parse_reply(text).action == "open hatch"


@pytest.mark.parametrize("action", ["calc 2*3*4", "click[b_01]", "say `hi` twice", "ls *"])
def test_symbols_in_an_action_stay(action):
    assert parse_reply(f"Action: {action}").action == action


def test_the_first_action_counts_and_invented_rounds_go():
    reply = parse_reply("Action: take key\nObservation: Taken.\nAction: open gate")
    assert reply == Reply("Action: take key", "take key", trimmed=True)
    assert parse_reply("Observation: A key.\nAction: take key")[:3] == ("Action: take key", "take key", True)


@pytest.mark.parametrize("text", ["I should think more.", "Action:", "", "Action:\nObservation: x", "Transaction: 5"])
def test_a_reply_without_an_action_is_parsed_as_none(text):
    assert parse_reply(text).action is None


@pytest.mark.parametrize(
    "text", ["<think>Action: jump?</think>Action: climb", "Action: jump? No.</think>Action: climb"]
)
def test_actions_rehearsed_while_thinking_are_not_run(text):
    assert parse_reply(text) == Reply(text, "climb")


@pytest.mark.parametrize("text", ["<think>maybe Action: jump", "Action: get 1 oak pl"])
def test_a_reply_cut_by_length_holds_no_action(text):
    reply = parse_reply(text, cut_short=True)
    assert reply.action is None and reply.truncated


def test_a_whole_action_before_the_length_limit_counts():
    assert parse_reply("Action: climb\nAnd then I", cut_short=True)[:2] == ("Action: climb", "climb")


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("Judgement: Good", "good"),
        ("Judgement: not good", "unparsed"),
        ("Judgement: not bad", "unparsed"),
        ("Judgement: Bad. A good move was to open the box", "bad"),
        ("**Judgment:** BAD", "bad"),
        ("It is good to ask.\nJudgement:\nUncertain.", "uncertain"),
        ("Judgement: <Good or Bad or Uncertain>", "unparsed"),
        ("Judgement: Good, Bad or Uncertain", "unparsed"),
        ("Judgement: Badly put", "unparsed"),
        ("", "unparsed"),
        ("<think>Judgement: Bad?</think>Judgement: Good", "good"),
        ("<think>Judgement: Bad", "unparsed"),
    ],
)
def test_only_a_plain_final_judgement_is_a_verdict(text, label):
    assert parse_verdict(text).label == label


def test_a_verdict_keeps_its_reason_unless_it_was_cut():
    assert parse_verdict("The door\nis locked.\n**Judgement:** Bad") == ("bad", "The door is locked.")
    assert parse_verdict("Judgement: Bad", cut_short=True).label == "unparsed"


PIECES = ["Action", "Judgement", "Observation", ":", "*", "`", "```", "\n", " ", "<think>", "</think>", "go", "Bad"]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=14).map("".join), st.booleans())
def test_any_text_parses_and_what_is_kept_holds_the_same_action(text, cut_short):
    reply = parse_reply(text, cut_short=cut_short)
    if reply.action is not None:
        assert parse_reply(reply.text).action == reply.action
    assert parse_verdict(text).label in ("good", "bad", "uncertain", "unparsed")
