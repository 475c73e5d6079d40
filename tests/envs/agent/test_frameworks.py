"""Agents on the real frameworks, each as its own documentation would write it. Run scripts/test-agents.sh."""

import itertools
import json
import os
from pathlib import Path

import pytest

from agentr.chat.messages import Call
from agentr.samplers.base import Completion
from tests.envs.agent.support import flags_for, options_for
from tests.support import agentr, rows_of, sets

PYTHON = os.environ.get("AGENTS_PYTHON")
AGENTS = sorted(Path(__file__).with_name("frameworks").glob("on_*.py"))
SEARCH = sets(search__simulations=1, search__width=2, search__rollouts=1, search__depth=3, splice__judge="value")
SEARCH += sets(search__adaptive="false")


def result_after(request):
    cost = {"coins": 3 if "3 coins" in request.messages[-1].content else 0}
    if request.rules.tool_choice != "required":
        assert "coins" in request.rules.schema["properties"]
        return json.dumps(cost)
    if any(tool["function"]["name"] == "final_result" for tool in request.tools):
        return Completion("", calls=(Call("final_result", cost),))
    return Completion("", calls=(Call("final_answer", {"answer": cost}),))


def model_that_asks_for(*wanted):
    """Its first replies ask for each of these items in turn. It gives up after an error."""
    items = itertools.cycle(wanted)

    def reply(request):
        if not any(message.role == "assistant" for message in request.messages):
            return Completion("", calls=(Call("price", {"item": next(items)}),))
        return result_after(request)

    return reply


def errs_only_when_scored(request):
    if "moon" in request.messages[-1].content:  # smolagents shows the error without the reply that caused it
        return result_after(request)
    return model_that_asks_for("tea" if request.temperature else "moon")(request)


@pytest.mark.skipif(not PYTHON, reason="scripts/test-agents.sh installs the frameworks and runs this")
@pytest.mark.parametrize("agent", AGENTS, ids=lambda path: path.stem)
def test_an_unmodified_agent_with_a_typed_result_is_searched_spliced_evaluated_and_diagnosed(agent, scripted, tmp_path):
    scripted.policy = model_that_asks_for("moon", "tea")
    options = options_for(tmp_path, "", "command", question="What does tea cost?", answer=3)
    given = flags_for(options | {"command": [PYTHON, str(agent)]})
    search = () if agent.stem == "on_openai" else SEARCH  # the quickest to start takes the default search and judge
    built = agentr("build-trees", *given, "--model", "m", "--out", tmp_path / "run", "--json", *search)
    assert built.exit_code == 0 and built.json["solved_tasks"] == 1, built.stderr
    spliced = agentr("splice", tmp_path / "run", "--json")
    assert spliced.exit_code == 0 and spliced.json["revision"] == 1, spliced.stderr
    rows = rows_of(tmp_path / "run/iter-01/samples.jsonl")
    trained = [message for row in rows for message in row["messages"] if message["loss"]]
    assert "coins" in json.dumps(trained) and "moon" not in json.dumps(trained)
    (revision,) = (row for row in rows if row["kind"] == "revision")
    recovery = next(message for message in revision["messages"] if message["loss"])
    assert recovery["tool_calls"][0]["function"]["arguments"] == {"item": "tea"}
    has_room = agent.stem in ("on_smolagents", "on_pydantic_ai")  # they take their result through a tool
    assert bool(recovery["content"]) == recovery.get("reflection", False) == has_room
    assert "moon" in json.dumps(revision["messages"]) and revision["good_reward"] == 1
    (tree,) = tmp_path.glob("run/iter-01/trees/*.json")
    nodes = json.loads(tree.read_text())["nodes"]
    assert any("prompt" in node for node in nodes) == (agent.stem == "on_smolagents")  # it alone rewrites its history
    scripted.policy = model_that_asks_for("tea")
    assert agentr("eval", *given, "--model", "m", "--json").json["score"] == 1
    scripted.policy = errs_only_when_scored
    diagnosed = agentr("diagnose", *given, "--model", "m", "--out", tmp_path / "diagnosis", "--json")
    assert diagnosed.exit_code == 0, diagnosed.stderr
    (finding,) = diagnosed.json["findings"]
    assert (finding["step"], finding["confirmed"]) == (1, True)
    assert "moon" in finding["action"] and "tea" in finding["better"]
