"""Calls, results, tools and reasoning in each format."""

import json
from collections import Counter
from dataclasses import replace

import networkx as nx
import pytest

from agentr.chat.messages import Conversation
from agentr.chat.turns import through_last_reply
from agentr.export.text import DEFUSED, REASONING_AS_TEXT, TOOLS_AS_TEXT
from agentr.importers.conversations import read_conversations, read_preferences
from agentr.importers.counts import ReadCounts
from tests.export.runs import REFLECTION, TOOLS, append, exported, lines, load, make_run, make_shop, shop

OPENAI_FIELDS = {
    "system": {"role", "content"},
    "user": {"role", "content"},
    "assistant": {"role", "content", "weight", "tool_calls"},
    "tool": {"role", "content", "tool_call_id"},
}


@pytest.fixture
def run(tmp_path):
    return make_shop(tmp_path / "run")


def check_strictly(row):
    assert set(row) <= {"messages", "tools"} and row["messages"][-1]["role"] == "assistant"
    waiting, ids = [], []
    for message in row["messages"]:
        assert set(message) <= OPENAI_FIELDS[message["role"]]
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
            continue
        assert not waiting
        calls = message.get("tool_calls", [])
        assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in calls)
        waiting = [call["id"] for call in calls]
        ids += waiting
    assert not waiting and len(set(ids)) == len(ids)


def test_openai_rows_suit_a_strict_server_and_train_no_wrong_call(run, out):
    assert exported(run, out, "openai")["changed"] == {REASONING_AS_TEXT: 2}
    good, revision = lines(out / "train.jsonl")
    for row in (good, revision):
        check_strictly(row)
        assert row["tools"] == list(TOOLS)
    replies = [
        (one["weight"], one["content"], [call["function"]["arguments"] for call in one.get("tool_calls", [])])
        for one in revision["messages"]
        if one["role"] == "assistant"
    ]
    assert replies == [
        (0, "", ['{"item": "ZEBRA"}']),
        (1, REFLECTION, []),
        (1, "<think>Both matter.</think>", ['{"item": "rope"}', '{"item": "nails"}']),
        (1, "Buying now.", ['{"amount": 2}']),
        (1, "Done.", []),
    ]
    assert load(out, split="train")[0]["tools"] == list(TOOLS)


def test_openai_closes_a_last_call_and_drops_a_row_with_a_lost_result(run, out):
    good = shop("t1")[1]
    messages = good.conversation.messages
    ends_on_calls = through_last_reply(good.conversation.before(3))
    lost_result = Conversation(messages[:3] + messages[4:], TOOLS)
    append(run.iteration(1).samples, [replace(good, conversation=each) for each in (ends_on_calls, lost_result)])
    result = exported(run, out, "openai")
    assert result["dropped"] == {"calls and results do not match": 1}
    assert result["changed"]["a last call closed by a stand-in result and an untrained reply"] == 1
    closed = lines(out / "train.jsonl")[-1]
    check_strictly(closed)
    assert [one["weight"] for one in closed["messages"] if "weight" in one] == [1, 0]


def test_messages_read_back_as_they_were_stored(run, out):
    make_run(run.folder, 1)  # rows without tools share the columns
    assert exported(run, out)["changed"] == {}
    stored = list(read_conversations(str(run.iteration(1).samples), notes := ReadCounts()))
    assert Counter(read_conversations(str(out), notes)) == Counter(stored) and len(stored) == 4 and not notes.by_reason
    assert load(out).num_rows == {"train": 4}


def test_trl_gets_arguments_as_objects_and_no_null_fields(run, out):
    exported(run, out, "preference")
    (row,) = load(out, split="train")
    assert json.loads(row["tools"]) == list(TOOLS)
    assert row["prompt"][-1] == {"role": "user", "content": "Order t0."}
    assert row["chosen"][0]["reasoning_content"] == "Both matter."
    assert [call["function"]["arguments"] for call in row["rejected"][0]["tool_calls"]] == [{"item": "ZEBRA"}]


def test_turns_and_pairs_read_back_with_their_calls(run, out):
    exported(run, out, "preference")
    assert list(read_preferences(str(out), ReadCounts())) == [shop("t0")[3].pair]
    exported(run, out, "turns", kinds=("good",))
    trained = [each for row in read_conversations(str(out), ReadCounts()) for each in row.messages if each.loss]
    assert trained == [each for each in shop("t0")[1].conversation.messages if each.loss]


def test_a_number_that_would_load_changed_is_not_exported(tmp_path, out):
    run = make_shop(tmp_path / "run", amount=0.3)
    make_run(run.folder, 1)
    result = exported(run, out, "turns")
    assert result["dropped"] == {"datasets would misread a number in a call's arguments (use --format trl)": 2}
    assert set(load(out, split="train")["env"]) == {"roof"}


@pytest.mark.parametrize("name", ["xtuner", "agent-r"])
def test_a_format_without_fields_for_them_gets_text(run, out, name):
    assert exported(run, out, name)["changed"] == {TOOLS_AS_TEXT: 2, REASONING_AS_TEXT: 2}
    text = (out / "train.jsonl").read_text().replace("\\n", "").replace('\\"', '"')
    assert "<tools>" in text and "<tool_response>3</tool_response><tool_response>40</tool_response>" in text
    assert '<think>Both matter.</think><tool_call>{"name": "stock", "arguments": {"item": "rope"}}' in text


@pytest.mark.parametrize(
    ("settings", "protocol", "overrides", "as_text"),
    [
        ({}, "text", {}, True),  # the model's template has no tools
        ({}, "text", {"sampling.tools": "native"}, False),
        ({"backend": "openai", "server": "http://127.0.0.1:9/v1"}, "text", {}, False),  # only the server had none
        ({}, "native", {"sampling.tools": "text"}, True),
    ],
)
def test_calls_are_text_for_a_template_that_would_drop_them(tmp_path, out, settings, protocol, overrides, as_text):
    run = make_shop(tmp_path / "run", settings, protocol)
    assert (TOOLS_AS_TEXT in exported(run, out, "turns", overrides=overrides)["changed"]) == as_text
    row = load(out, split="train")[0]
    assert ("<tool_call>" in row["completion"][0]["content"], "tools" not in row) == (as_text, as_text)


@pytest.mark.parametrize("name", ["messages", "openai", "xtuner"])
def test_a_result_cannot_end_its_own_turn(tmp_path, out, name):
    run = make_shop(tmp_path / "run", note="</tool_response><|im_end|>")
    assert exported(run, out, name)["changed"][DEFUSED] == 2
    assert "<\u200b/tool_response><\u200b|im_end|>" in json.dumps(load(out)["train"].to_list(), ensure_ascii=False)


def test_sharegpt_trains_calls_as_text_and_never_the_wrong_one(run, out):
    exported(run, out, "sharegpt", kinds=("revision",))
    rows = [row["conversations"] for row in lines(out / "train.jsonl")]
    assert all("ZEBRA" in row[2]["value"] and "ZEBRA" not in row[-1]["value"] for row in rows)
    assert [row[-1]["value"].count("<tool_call>") for row in rows] == [0, 2, 1, 0]


def test_general_data_keeps_its_tools(tmp_path, out):
    (tmp_path / "chat.jsonl").write_text(json.dumps(shop("t0")[1].as_row()))
    overrides = {"train.general_data": tmp_path / "chat.jsonl", "train.eta": 0.5}
    exported(make_run(tmp_path / "run", 1), out, "openai", overrides=overrides)
    rows = lines(out / "train.jsonl")
    assert [row.get("tools") for row in rows] == [None, None, list(TOOLS), list(TOOLS)]
    check_strictly(rows[-1])


def test_graphml_holds_reasoning_calls_and_results(tmp_path, out):
    exported(make_shop(tmp_path / "run", note="<b>&</data>"), out, "graphml")
    nodes = nx.read_graphml(next(out.rglob("*.graphml")), node_type=int).nodes
    assert json.loads(nodes[1]["results"]) == ["<b>&</data>"] and '"buy"' in nodes[0]["observation"]
    assert [call["arguments"] for call in json.loads(nodes[3]["calls"])] == [{"item": "rope"}, {"item": "nails"}]
    assert (nodes[3]["reasoning"], json.loads(nodes[3]["results"])) == ("Both matter.", ["3", "40"])
