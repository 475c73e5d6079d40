"""Anthropic's and Azure's real clients, and what a call may demand of its reply."""

import asyncio
import json

import pytest

from agentr.chat.messages import Call, Message
from agentr.rollout import play_out
from agentr.samplers.base import Completion
from tests.envs.agent.programs import PRICE, TOOLS
from tests.envs.agent.support import flags_for, options_for, playing
from tests.envs.agent.test_endpoint import CALL, HELLO, play
from tests.samplers.fake_server import FakeServer, chat
from tests.support import Scripted, actor_of, agentr, in_background, rows_of, sets

SCHEMA = {"type": "object", "properties": {"coins": {"type": "integer"}}, "required": ["coins"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "result", "schema": SCHEMA}}
ANTHROPIC = HELLO | {"route": "/messages", "max_tokens": 900}
RESPONSES = {"route": "/responses", "input": "Hello."}


def sent_to_the_server(requests, tmp_path, *settings):
    with in_background(FakeServer(chat('{"coins": 3}'))) as server:
        served = ("--model", "m", "--backend", "openai", "--server", server.url, *settings)
        result = agentr("eval", *flags_for(options_for(tmp_path, "asks", requests=requests)), *served)
    assert result.exit_code == 0, result.stderr
    return server.bodies


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_client_calls_tools_and_thinks(stream, tmp_path):
    from anthropic.types import Message as Reply

    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = Message("assistant", "Let me see.", reasoning="Hm.", tool_calls=(Call("price", {"item": "moon"}),))
    episode = play(options_for(tmp_path, "on_anthropic", stream=stream, options=thinking), first, CALL, "3")
    assert episode.outcome == 1 and not any(turn.prompt for turn in episode.turns)
    assert [turn.valid for turn in episode.turns] == [False, True, True]  # by the program's own is_error
    assert [message.role for message in episode.conversation.messages[:4]] == ["system", "user", "assistant", "tool"]
    notes = rows_of(tmp_path / "notes.jsonl")
    replies = [Reply.model_validate(note["reply"]) for note in notes]
    assert [block.type for block in replies[0].content] == ["thinking", "text", "tool_use"]
    assert [note["counted"] for note in notes] == [reply.usage.input_tokens for reply in replies]
    assert 0 < notes[0]["counted"] < notes[1]["counted"]


def test_anthropics_first_block_is_the_text_unless_thinking_was_asked_for(tmp_path):
    options = options_for(tmp_path, "asks", requests=[ANTHROPIC | {"stop_sequences": ["END"]}])

    async def run():
        async with playing(options) as episode:
            await play_out(actor_of(Scripted(lambda _: Completion("3 END", reasoning="Hm."))), episode, 1, 0)

    asyncio.run(run())
    (reply,) = rows_of(tmp_path / "notes.jsonl")
    assert reply["content"] == [{"type": "text", "text": "3"}]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "END")


def test_what_anthropics_api_cannot_honour_is_refused_in_its_own_form(tmp_path):
    refused = {
        "prefilled": ANTHROPIC | {"messages": [*HELLO["messages"], {"role": "assistant", "content": "{"}]},
        "web_search": ANTHROPIC | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        "image": ANTHROPIC | {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
        "tool_choice": ANTHROPIC | {"tool_choice": {"type": "tool", "name": "price"}},
    }
    play(options_for(tmp_path, "asks", requests=[*refused.values(), ANTHROPIC]), "Hi.")
    for name, error in zip(refused, rows_of(tmp_path / "notes.jsonl"), strict=False):
        assert (error["status"], error["type"]) == (400, "error") and name in error["error"]["message"]


def test_azures_client_is_served_on_both_apis(tmp_path):
    assert play(options_for(tmp_path, "on_azure"), "3", "3").outcome == 1


def test_the_program_gets_our_address_and_key_for_each_provider(tmp_path, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_API_KEY", "A_COPY"):
        monkeypatch.setenv(name, "sk-of-the-user")
    play(options_for(tmp_path, "spawns", "command"), CALL, "3")
    (note,) = rows_of(tmp_path / "notes.jsonl")
    given = note["variables"]
    assert "sk-of-the-user" not in json.dumps(given) and given["ANTHROPIC_API_KEY"] == given["OPENAI_API_KEY"]
    assert given["ANTHROPIC_BASE_URL"] + "/v1" == given["AZURE_OPENAI_ENDPOINT"] + "/v1" == given["OPENAI_BASE_URL"]


def test_each_apis_demand_for_json_and_strict_tools_reach_the_server(tmp_path):
    flat = {"type": "json_schema", "schema": SCHEMA}
    forced = {"type": "tool", "name": "price", "disable_parallel_tool_use": True}
    strict = [{"name": "price", "input_schema": PRICE["parameters"], "strict": True}]
    requests = [
        HELLO | {"response_format": FORMAT},
        RESPONSES | {"text": {"format": flat}},
        ANTHROPIC | {"output_config": {"format": flat}},
        HELLO | {"response_format": {"type": "json_object"}, "tools": TOOLS},
        ANTHROPIC | {"tools": strict, "tool_choice": forced},
    ]
    *typed, any_json, calling = sent_to_the_server(requests, tmp_path)
    assert [body["response_format"] for body in typed] == [FORMAT] * 3
    assert any_json["response_format"] == {"type": "json_object"} and "strict" not in any_json["tools"][0]["function"]
    assert calling["tools"][0]["function"]["strict"] and calling["parallel_tool_calls"] is False
    assert calling["tool_choice"]["function"] == {"name": "price"}


@pytest.mark.parametrize(("setting", "limits"), [({}, [None, 7, 900]), ({"sampling__max_tokens": 256}, [256, 7, 256])])
def test_a_calls_own_limit_counts_unless_the_user_set_a_lower_one(setting, limits, tmp_path):
    bodies = sent_to_the_server([HELLO, HELLO | {"max_tokens": 7}, ANTHROPIC], tmp_path, *sets(**setting))
    assert [body.get("max_tokens") for body in bodies] == limits


def test_a_thinking_budget_is_reported_once_and_counted(scripted, tmp_path):
    requests = [ANTHROPIC | {"thinking": {"type": "enabled", "budget_tokens": 800}}] * 2 + [ANTHROPIC]
    given = flags_for(options_for(tmp_path, "asks", requests=requests))
    result = agentr("build-trees", *given, "--model", "m", "--out", tmp_path / "run", "--json")
    assert result.stderr.count("budget_tokens is ignored") == 1
    assert result.json["thinking_budgets_ignored"] >= 2


def test_thinking_switches_reach_the_server_over_the_runs_own(tmp_path):
    requests = [
        HELLO | {"chat_template_kwargs": {"enable_thinking": False}},
        HELLO | {"reasoning_effort": "none"},
        RESPONSES | {"reasoning": {"effort": "none"}},
        ANTHROPIC | {"thinking": {"type": "disabled"}},
        HELLO,
    ]
    bodies = sent_to_the_server(requests, tmp_path, *sets(sampling__template__enable_thinking="true"))
    assert [body["chat_template_kwargs"]["enable_thinking"] for body in bodies] == [False] * 4 + [True]
    assert [body.get("reasoning_effort") for body in bodies] == [None, "none", "none", None, None]


def test_a_reply_outside_its_schema_is_delivered_but_refused(tmp_path):
    strict = [{"type": "function", "function": PRICE | {"strict": True}}]
    requests = [HELLO | {"response_format": FORMAT}] * 3 + [HELLO | {"tools": strict}] * 2
    replies = ('{"coins": 3}', '{"coins": "3"}', 'So: {"coins": 3}', CALL, CALL.replace('"tea"', "1"))
    episode = play(options_for(tmp_path, "asks", requests=requests), *replies)
    assert [turn.valid for turn in episode.turns] == [True, False, False, True, False]
    typed = options_for(tmp_path, "asks", requests=[HELLO | {"tools": TOOLS, "response_format": FORMAT}] * 2)
    assert [turn.valid for turn in play(typed, CALL, f"Let me see. {CALL}").turns] == [True, False]


def test_every_trained_reply_fits_the_schema_and_keeps_its_thinking_switch(scripted, tmp_path):
    scripted.policy = lambda request: json.dumps({"coins": 3 + request.seed % 2})
    given = flags_for(options_for(tmp_path, "typed", format=FORMAT))
    assert agentr("build-trees", *given, "--model", "m", "--out", tmp_path / "run").exit_code == 0
    assert agentr("splice", tmp_path / "run").exit_code == 0
    rows = rows_of(tmp_path / "run/iter-01/samples.jsonl")
    assert {row["kind"] for row in rows} - {"good"}
    assert {message["content"] for row in rows for message in row["messages"] if message["loss"]} == {'{"coins": 3}'}
    assert all(json.loads(row["messages"][0]["template"]) == {"enable_thinking": False} for row in rows)


@pytest.mark.parametrize(("reply", "reports"), [('{"coins": 3}', 0), ("Three.", 1)])
def test_an_exception_is_reported_only_if_the_actors_own_reply_caused_it(reply, reports, scripted, tmp_path):
    scripted.policy = lambda request: reply
    given = flags_for(options_for(tmp_path, "typed", format=FORMAT))
    assert agentr("eval", *given, "--model", "m").stderr.count("raised JSONDecodeError") == reports
    assert "raised JSONDecodeError" not in agentr("check", *given).stderr  # its own replies are no JSON
