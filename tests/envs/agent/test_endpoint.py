"""What a program gets from the endpoint, and what the actor is shown of its calls."""

import asyncio
import itertools
import json

import pytest
from aiohttp import web

from agentr.chat.grammar import read_reply
from agentr.chat.messages import Call, Message
from agentr.errors import EnvironmentFault
from agentr.revise.failed_steps import reads_as_failed
from agentr.rollout import play_out
from agentr.samplers.base import Completion
from tests.envs.agent.programs import TOOLS
from tests.envs.agent.support import SEARCH, flags_for, options_for, playing
from tests.samplers.fake_server import FakeServer, chat
from tests.support import Scripted, actor_of, agentr, in_background, rows_of, sets

HELLO = {"messages": [{"role": "user", "content": "Hello."}]}
CALL = '<tool_call>{"name": "price", "arguments": {"item": "tea"}}</tool_call>'


def play(options, *replies, **settings):
    async def run():
        async with playing(options, **settings) as episode:
            for reply in replies:
                await episode.take(read_reply(episode.grammar, reply))
            return episode

    return asyncio.run(run())


@pytest.mark.parametrize("agent", ["streamed_chat", "streamed_responses"])
def test_both_apis_stream_to_the_real_client_and_give_one_conversation(agent, tmp_path):
    calls = (Call("price", {"item": "moon"}), Call("price", {"item": "tea"}))
    episode = play(options_for(tmp_path, agent), Message("assistant", "Let me see.", tool_calls=calls), CALL, "3")
    assert episode.outcome == 1 and [reads_as_failed(turn) for turn in episode.turns] == [True, False, False]
    assert not any(turn.prompt for turn in episode.turns)
    texts = [message.content for message in episode.conversation.messages[:5]]
    assert texts == ["Be\nbrief.", "What does tea cost?", "Let me see.", "Error: no such item.", "3"]
    assert episode.opening.tools[0]["function"]["name"] == "price"


def test_what_cannot_be_honoured_gets_a_400_that_names_it(tmp_path):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]
    refused = {
        "`n`": HELLO | {"n": 2},
        "logprobs": HELLO | {"logprobs": True},
        "response_format": HELLO | {"response_format": {"type": "yaml"}},
        "image_url": {"messages": image},
        "tool_choice": HELLO | {"tool_choice": "required"},
        "messages": {"messages": "Hello."},
        "answers no call": {"messages": [{"role": "tool", "tool_call_id": "x", "content": ""}]},
        "/embeddings": {"route": "/embeddings", "input": "x"},
        "web_search": {"route": "/responses", "input": "x", "tools": [{"type": "web_search"}]},
        "text.format": {"route": "/responses", "input": "x", "text": {"format": {"type": "json_schema"}}},
        "previous_response_id": {"route": "/responses", "input": "x", "previous_response_id": "resp_9"},
    }
    requests = [*refused.values(), HELLO | {"key": "wrong"}, HELLO | {"n": 1, "temperature": 0.3}]
    episode = play(options_for(tmp_path, "asks", requests=requests), "Hi.")
    *errors, keyless, answered = rows_of(tmp_path / "notes.jsonl")
    for name, error in zip(refused, errors, strict=True):
        assert error["status"] == 400 and name in error["error"]["message"]
    assert keyless["status"] == 401 and answered["choices"][0]["message"]["content"] == "Hi."
    assert episode.done and episode.counts["agent_calls_refused"] == len(refused)


def test_a_refusal_that_the_program_swallows_is_not_reward_zero(tmp_path):
    with pytest.raises(EnvironmentFault, match="cannot honour `n`"):
        play(options_for(tmp_path, "asks", requests=[HELLO, HELLO | {"n": 2}], reward=0), "Hi.")


def test_each_call_brings_its_own_stop_strings_and_tool_choice(tmp_path):
    named = {"type": "function", "function": {"name": "price"}}
    requests = [
        HELLO | {"stop": "END", "max_tokens": 7},
        HELLO | {"tools": TOOLS, "tool_choice": "none"},
        HELLO | {"tools": TOOLS, "tool_choice": named, "parallel_tool_calls": False},
        HELLO | {"tools": TOOLS, "tool_choice": "required"},
        HELLO | {"tools": TOOLS},
        HELLO,
    ]
    replies = iter(["<answer>a</answer> b END c", CALL, CALL * 2, "No.", "<tool_call>{", Completion("Cut", True)])
    sampler = Scripted(lambda request: next(replies))

    async def run():
        async with playing(options_for(tmp_path, "asks", requests=requests)) as episode:
            await play_out(actor_of(sampler), episode, 10, 0)
            return episode

    episode = asyncio.run(run())
    got = [answer["choices"][0] for answer in rows_of(tmp_path / "notes.jsonl")]
    assert [each["message"]["content"] for each in got] == [
        "<answer>a</answer> b",
        CALL,
        None,
        "No.",
        "<tool_call>{",
        "Cut",
    ]
    assert len(got[2]["message"]["tool_calls"]) == 1 and got[5]["finish_reason"] == "length"
    assert [turn.valid for turn in episode.turns] == [True, True, True, False, False, False]
    first, second, third, fourth, *_ = sampler.requests
    assert (first.stop, first.max_tokens, first.tools) == (("END",), 7, ()) and "END" not in second.stop
    assert (second.may_call, third.rules.tool, fourth.rules.tool_choice) == (False, "price", "required")


def test_a_server_is_told_which_tool_is_required(tmp_path):
    requests = [HELLO | {"tools": TOOLS, "tool_choice": "required"}]
    with in_background(FakeServer(chat("No."))) as server:
        served = ("--model", "m", "--backend", "openai", "--server", server.url, *sets(eval__recovery="false"))
        assert agentr("eval", *flags_for(options_for(tmp_path, "asks", requests=requests)), *served).exit_code == 0
    assert server.bodies[0]["tool_choice"] == "required"


def test_a_retry_is_no_turn_but_an_equal_call_is(tmp_path):
    episode = play(options_for(tmp_path, "votes"), "yes", "no")
    assert episode.outcome == 1 and episode.counts["agent_retries"] == 1


def test_a_client_that_times_out_gets_the_reply_on_its_retry(tmp_path):
    async def run():
        async with playing(options_for(tmp_path, "impatient", retries=50)) as episode:
            await asyncio.sleep(0.5)
            await episode.act("3")
            return episode

    episode = asyncio.run(run())
    assert episode.outcome == 1 and len(episode.turns) == 1 and episode.counts["agent_retries"]


def test_a_program_that_has_stopped_waiting_is_run_again_and_not_scored(tmp_path):
    async def run():
        async with playing(options_for(tmp_path, "impatient", retries=0)) as episode:
            while not (tmp_path / "notes.jsonl").exists():
                await asyncio.sleep(0.02)
            await episode.act("3")
            return episode

    episode = asyncio.run(run())
    assert episode.outcome == 1 and episode.pool.counts["env_retries"] == 1


def test_a_sub_agent_is_trained_on_the_prompt_that_it_sent(scripted, tmp_path):
    answers = {"Plan.": "Look it up.", "You are a helper. Look it up.": "three", "The helper says three": "3"}
    scripted.policy = lambda request: answers[request.messages[-1].content]
    given = (*flags_for(options_for(tmp_path, "delegates")), "--model", "m", "--out", tmp_path / "run", *SEARCH)
    assert agentr("build-trees", *given).exit_code == agentr("splice", tmp_path / "run").exit_code == 0
    rows = rows_of(tmp_path / "run/iter-01/samples.jsonl")
    assert [[(message["content"], message["loss"]) for message in row["messages"]] for row in rows] == [
        [("Plan.", False), ("Look it up.", True)],
        [("You are a helper. Look it up.", False), ("three", True)],
        [("Plan.", False), ("Look it up.", False), ("The helper says three", False), ("3", True)],
    ]


def test_calls_made_at_once_are_replayed_in_one_order(tmp_path):
    async def run():
        async with playing(options_for(tmp_path, "fans_out")) as first:
            await play_out(actor_of(Scripted(lambda request: request.messages[0].content.upper())), first, 3, 0)
            episode = await type(first).start(first.pool, "train-0", 0)
            await episode.act("A")
            await episode.act("B")
            return first, await episode.at(episode.turns).act("C")

    first, last = asyncio.run(run())
    assert first.outcome == last.outcome == 1


def test_other_models_are_replayed_so_that_siblings_share_a_true_prefix(scripted, tmp_path):
    numbers = itertools.count()

    async def never_the_same():
        return web.json_response(chat(f"I say {'very ' * next(numbers)}little."))

    scripted.policy = lambda request: ("yes", "no", "perhaps")[request.seed % 3]
    with in_background(FakeServer(never_the_same)) as user:
        given = [*flags_for(options_for(tmp_path, "converses")), "--set", f"envs.agent.others.user-1.0={user.url}"]
        assert agentr("build-trees", *given, "--model", "m", "--out", tmp_path / "run", *SEARCH).exit_code == 0
        (path,) = tmp_path.glob("run/iter-01/trees/*.json")
        tree = json.loads(path.read_text())
        assert len(user.bodies) == len(tree["nodes"]) and "replays_differed" not in tree["counts"]
        assert {body["model"] for body in user.bodies} == {"user-1.0"}
        assert agentr("splice", tmp_path / "run").exit_code == 0
    rows = rows_of(tmp_path / "run/iter-01/samples.jsonl")
    assert rows and {row["messages"][0]["content"] for row in rows} == {"I say little."}
    assert not any("I say" in message["content"] for row in rows for message in row["messages"] if message["loss"])


@pytest.mark.parametrize(("grade", "outcome"), [("Fine.\nScore: 0.75", 0.75), ("I liked it.", None)])
def test_a_rubric_scores_the_episode_and_an_unparsed_grade_fails_it(grade, outcome, scripted, tmp_path):
    scripted.policy = lambda request: grade
    options = options_for(tmp_path, "fails", how="no number") | {"rubric": "Be polite."}
    if outcome is None:
        with pytest.raises(EnvironmentFault, match="gave no score"):
            play(options, "Good day.", model="m")
    else:
        assert play(options, "Good day.", model="m").outcome == outcome
    assert "Good day." in scripted.requests[0].messages[1].content
