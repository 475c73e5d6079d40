"""A ToolEnv against a chat server that calls natively and rejects malformed conversations."""

import json
import random
import re

import pytest

from agentr.chat.calls import STANDARD
from agentr.chat.messages import Call
from agentr.store.run import Run
from agentr.store.trees import load_tree
from tests.envs.tool_worlds import STOCK
from tests.samplers.fake_server import chat
from tests.samplers.strict_server import StrictServer, calling, malformed
from tests.support import ROOT, agentr, in_background, rows_of, sets

DEPOT = ("--env", f"{ROOT}/tests/envs/tool_worlds.py:Depot")
SEARCH = sets(search__simulations=3, search__width=6, search__rollouts=2, search__depth=5)


def clerk(body):
    """It looks up one item or both, and sometimes an item that does not exist."""
    messages = body["messages"]
    said = " ".join(message["content"] for message in messages)
    if "Judgement" in messages[-1]["content"]:
        latest = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        return chat("Judgement: Bad" if "Error" in json.dumps(messages[latest:]) else "Judgement: Good")
    items = re.search(r"How many of (\w+) (\w+)", said).groups()
    missing = [item for item in items if not re.search(rf"\b{STOCK[item]}\b", said)]
    if not missing:
        return chat(str(sum(STOCK[item] for item in items)))
    if "Error" in said and "Action: wait" not in said:
        return chat("0")
    asked = random.Random(body["seed"]).choice([missing, missing[:1], ["kraken"], [missing[0], "kraken"]])
    calls = [(f"{items[0]}_depot", {"item": item}) for item in asked]
    if "tools" not in body:
        return chat(STANDARD.appended("", [Call(*call) for call in calls]))
    return calling(*calls, reasoning=f"I need {asked[0]}.")


@pytest.fixture
def server():
    with in_background(StrictServer(clerk)) as running:
        yield running


def build(server, run, *more):
    model = ("--backend", "openai", "--server", server.url, "--model", "m")
    return agentr("build-trees", *DEPOT, *model, "--out", run, *SEARCH, "--json", *more)


def trees_of(run):
    return [load_tree(path) for path in Run(run).iteration(1).tree_paths()]


def test_native_calls_are_searched_spliced_and_exported_with_no_wrong_call_trained(server, tmp_path):
    run = tmp_path / "run"
    assert build(server, run).json["solved_tasks"] == 2
    spliced = agentr("splice", run, "--judge", "actor", "--json").json
    assert spliced["revision"] and spliced["good"] and not server.rejected
    assert {body.get("tool_choice") for body in server.bodies} == {None, "none"}  # the judge answers in words
    assert agentr("export", run, "--format", "openai", "--to", tmp_path / "out").exit_code == 0

    rows = rows_of(tmp_path / "out/train.jsonl")
    assert len(rows) == spliced["revision"] + spliced["good"] and not any(map(malformed, rows))
    replies = [message for row in rows for message in row["messages"] if message["role"] == "assistant"]
    wrong = [reply for reply in replies if "kraken" in json.dumps(reply.get("tool_calls"))]
    assert wrong and not any(reply["weight"] for reply in wrong)
    trained = [reply for reply in replies if reply["weight"]]
    assert {len(reply.get("tool_calls", [])) for reply in trained} == {0, 1, 2}
    assert any(reply["content"].endswith("Action: wait") for reply in trained if "tool_calls" not in reply)


def test_both_calls_run_and_equal_calls_merge_whatever_their_ids(server, tmp_path):
    assert build(server, tmp_path).exit_code == 0
    for tree in trees_of(tmp_path):
        first, second = tree.task.split()
        turns = {tuple(call.arguments["item"] for call in node.turn.calls): node.turn for node in tree.root.children}
        assert len(turns) == len(tree.root.children) <= 4  # of six draws
        assert all(turn.valid == ("kraken" not in items) for items, turn in turns.items())
        assert turns[first, second].results == (str(STOCK[first]), str(STOCK[second]))
        assert turns[first, second].reasoning == f"I need {first}."


def test_instructions_and_tools_differ_by_task(server, tmp_path):
    assert build(server, tmp_path).exit_code == 0
    shown = {(body["messages"][0]["content"], body["tools"][0]["function"]["name"]) for body in server.bodies}
    assert shown == {("You keep the rope depot.", "rope_depot"), ("You keep the oar depot.", "oar_depot")}


def test_a_server_without_tools_gets_text_and_the_run_keeps_that(server, tmp_path):
    server.takes_tools = False
    built = build(server, tmp_path)
    assert built.json["solved_tasks"] == 2 and "are text" in built.stderr
    server.takes_tools = True
    Run(tmp_path).iteration(1).tree_paths()[0].unlink()
    assert build(server, tmp_path).exit_code == 0
    assert agentr("splice", tmp_path, "--judge", "actor", "--json").json["revision"]
    assert not any("tools" in body for body in server.bodies)
    assert {tree.tool_protocol for tree in trees_of(tmp_path)} == {"text"}


def test_native_calls_that_were_asked_for_never_become_text(server, tmp_path):
    server.takes_tools = False
    refused = build(server, tmp_path, *sets(sampling__tools="native"))
    assert refused.exit_code and "sampling.tools=text" in refused.output and not server.bodies
