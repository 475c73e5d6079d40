"""`--env mcp` against real servers of the mcp package, over stdio and over HTTP on the loopback address."""

import asyncio
import json
import random
import runpy
import socket
import sys
import threading
from pathlib import Path

import psutil
import pytest

from agentr.chat.messages import Call
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import load_env
from agentr.envs.rubric import QUESTION
from agentr.envs.tools.grammar import call_action
from agentr.errors import EnvironmentFault, RewardFault, UsageError
from agentr.masking import HIDDEN
from agentr.samplers import backends
from agentr.samplers.base import Completion
from tests.envs.adapters.adapter_support import is_running, outlives_its_parent
from tests.support import ROOT, Scripted, agentr, rows_of

pytest.importorskip("mcp")
STOCK, ODD = ROOT / "envs/stock_server.py", Path(__file__).with_name("mcp_servers.py")
TASKS = {"tasks": str(ROOT / "envs/stock_tasks.jsonl")}
SCORED = TASKS | {"reward": f"{STOCK}:reward"}
KEY = "key-of-the-shop-123"


@pytest.fixture
def url(monkeypatch):
    """The stock server over HTTP. It wants the key in SHOP_KEY."""
    import uvicorn
    from starlette.responses import Response

    app = runpy.run_path(str(STOCK))["server"].streamable_http_app()

    async def guarded(scope, receive, send):
        allowed = scope["type"] != "http" or (b"authorization", f"Bearer {KEY}".encode()) in scope["headers"]
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    monkeypatch.setenv("SHOP_KEY", KEY)
    server = uvicorn.Server(uvicorn.Config(guarded, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listening.getsockname()[1]}/mcp"
        server.should_exit = True
        thread.join()


def clerk(request):
    """It may first ask for an item that does not exist and give up. As a judge, it wants the right order."""
    last = request.messages[-1].content
    if last.endswith(QUESTION):
        return f"Score: {int('Ordered 7.' in last)}"
    if last.startswith(("Ordered", "Error")):
        return "Done."
    call = Call("order", {"item": "rope", "amount": 7})
    if not request.messages[-1].tool_call_id:
        call = Call("count", {"item": random.Random(request.seed).choice(["rope", "string"])})
    return Completion("", calls=(call,), protocol="native")


def searched_and_spliced(tmp_path, monkeypatch, options):
    monkeypatch.setattr(backends, "make_sampler", lambda settings, today: Scripted(clerk))
    (tmp_path / "ids.txt").write_text("rope")
    settings = {f"envs.mcp.{name}": value for name, value in options.items()}
    settings |= {"search.adaptive": False, "search.simulations": 1, "search.width": 8, "search.rollouts": 1}
    flags = [part for name, value in settings.items() for part in ("--set", f"{name}={json.dumps(value)}")]
    run = tmp_path / "run"
    built = agentr("build-trees", "--env", "mcp", "--model", "m", "--tasks", tmp_path / "ids.txt", "--out", run, *flags)
    assert built.exit_code == 0, built.stderr
    spliced = agentr("splice", run, "--judge", "value", "--json")
    assert (spliced.json["good"], spliced.json["revision"]) == (1, 1), spliced.stderr
    (revision,) = [row for row in rows_of(run / "iter-01/samples.jsonl") if row["kind"] == "revision"]
    replies = [message for message in revision["messages"] if message["role"] == "assistant"]
    results = [message["content"] for message in revision["messages"] if message["role"] == "tool"]
    assert [(reply["loss"], reply.get("reflection")) for reply in replies] == [
        (False, None),
        (True, True),
        *[(True, None)] * 2,
    ]
    assert "The items are" in results[0] and results[1:] == ["3", "Ordered 7."]
    assert replies[1]["tool_calls"] and revision["replay"] == "verified"
    assert "You keep a shop's stock." in revision["messages"][0]["content"]
    assert not any(KEY.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
    return [tool["function"]["name"] for tool in revision["tools"]]


def test_a_server_that_is_started_for_each_episode_is_searched_and_spliced(tmp_path, monkeypatch):
    options = SCORED | {"command": [sys.executable, str(STOCK)], "tools": ["order", "count"]}
    assert searched_and_spliced(tmp_path, monkeypatch, options) == ["order", "count"]
    assert not [child for child in psutil.Process().children(recursive=True) if str(STOCK) in child.cmdline()]


def test_a_call_whose_error_comes_as_plain_text_is_not_trained_under_the_default_settings(scripted, tmp_path):
    def asks_until_it_has_names(request):
        if "Ann" in request.messages[-1].content:
            return "Ann"
        name = random.Random(request.seed).choice(["query", "names"])
        return Completion("", calls=(Call(name, {}),), protocol="native")

    scripted.policy = asks_until_it_has_names
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"id": "who", "split": "train", "prompt": "Name a user."}))
    (tmp_path / "reward.py").write_text("def reward(answer): return float(answer == 'Ann')")
    options = {"command": [sys.executable, str(ODD)], "tools": ["query", "names"], "reset": "both"}
    options |= {"tasks": str(tmp_path / "tasks.jsonl"), "reward": f"{tmp_path}/reward.py:reward"}
    flags = [part for name, value in options.items() for part in ("--set", f"envs.mcp.{name}={json.dumps(value)}")]
    built = agentr("build-trees", "--env", "mcp", "--model", "m", "--out", tmp_path / "run", *flags)
    assert built.exit_code == 0, built.stderr
    assert agentr("splice", tmp_path / "run").exit_code == 0
    messages = [message for row in rows_of(tmp_path / "run/iter-01/samples.jsonl") for message in row["messages"]]
    calls = {(call["function"]["name"], each["loss"]) for each in messages for call in each.get("tool_calls", ())}
    assert calls == {("query", False), ("names", True)}


def test_a_server_over_http_is_reset_by_a_hidden_tool_and_graded_by_a_rubric(tmp_path, monkeypatch, url):
    options = TASKS | {
        "url": url,
        "api_key_env": "SHOP_KEY",
        "reset": "reset",
        "rubric": "The right amount is ordered.",
    }
    assert searched_and_spliced(tmp_path, monkeypatch, options) == ["count", "order"]


def played(options, play):
    async def run():
        async with EnvPool(load_env("mcp", options)) as pool:
            await pool.tasks("train")
            return await play(await Episode.start(pool, "rope", 0))

    return asyncio.run(run())


def test_a_server_gets_its_task_and_named_variables_and_its_crash_is_a_fault(monkeypatch):
    monkeypatch.setenv("SHOP_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "the actor's own")

    async def play(episode):
        _, task, seed, key, actors_key = json.loads((await episode.act(call_action(Call("task_read", {})))).observation)
        assert (json.loads(task)["wanted"], seed, key, actors_key) == (10, "0", HIDDEN, None)
        assert (await episode.act(call_action(Call("photo", {})))).observation == "[image left out]"
        assert episode.counts["tool_results_not_text"] == 1
        with pytest.raises(EnvironmentFault, match=r"(?s)call of crash.*The disk is on fire\. Key: <not stored>"):
            await episode.act(call_action(Call("crash", {})))

    played(SCORED | {"command": [sys.executable, str(ODD)], "variables": ["SHOP_KEY"]}, play)


def test_errors_and_structured_content_reach_the_model_and_the_episode_goes_on():
    async def play(episode):
        calls = [Call("internal", {}), Call("both", {}), Call("names", {}), Call("query", {}), Call("names", {})]
        turns = [await episode.act(call_action(call)) for call in calls]
        assert [turn.valid for turn in turns] == [False, True, True, False, True]
        assert "The database is locked" in turns[0].observation and episode.counts["tool_server_errors"] == 1
        assert [turn.observation for turn in turns[1:3]] == ['One row.\n{"total": 42}', "Ann\nBo"]

    played(SCORED | {"command": [sys.executable, str(ODD)], "errors": "^no such"}, play)


def test_a_servers_own_children_end_with_it():
    helpers = []

    async def play(episode):
        helpers.append(int((await episode.act(call_action(Call("start_helper", {})))).observation))
        assert is_running(helpers[0])

    played(SCORED | {"command": [sys.executable, str(ODD)]}, play)
    assert not is_running(helpers[0])


def test_a_busy_server_does_not_outlive_a_killed_run():
    assert not outlives_its_parent(f"""
import asyncio, json
from agentr.envs.adapters.mcp.connection import Connection, McpServer
async def run():
    connection = Connection(McpServer({[sys.executable, str(ODD)]!r}), {{}})
    pid = json.loads((await connection.call("task.read", {{}})).text)[0]
    asyncio.get_running_loop().call_later(0.3, lambda: print(pid, flush=True))
    await connection.call("hang", {{}})
asyncio.run(run())
""")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("async def f(call, answer): return await call('count', item=answer) == '3'", 1),
        ("def f(**given): return 0.5 * (given['messages'][-1]['content'] == 'rope')", 0.5),
        ("def f(): return None", "not a finite number"),
        ("def f(): return 7", "from 0 to 1"),
        ("def f(task): return task['typo']", "KeyError"),
    ],
)
def test_a_reward_function_gets_what_it_names_and_its_failure_is_no_score(tmp_path, url, source, expected):
    (tmp_path / "reward.py").write_text(source)
    options = TASKS | {"url": url, "api_key_env": "SHOP_KEY", "reward": f"{tmp_path}/reward.py:f"}
    if isinstance(expected, str):
        with pytest.raises(RewardFault, match=expected):
            played(options, lambda episode: episode.act("rope"))
    else:
        assert played(options, lambda episode: episode.act("rope")).outcome == expected


def test_bad_settings_and_a_server_that_cannot_be_used_are_found_before_any_episode(tmp_path, url):
    (tmp_path / "bare.jsonl").write_text('{"id": 1}')
    served = SCORED | {"url": url, "api_key_env": "SHOP_KEY"}
    for options, words in (
        (SCORED, "either command"),
        (TASKS | {"url": url}, "either reward"),
        (SCORED | {"command": "no-such-program"}, "no program"),
        (SCORED | {"command": [sys.executable, "-c", "raise SystemExit('No database.')"]}, "No database"),
        (SCORED | {"url": url}, "could not be reached"),
        (served | {"api_key_env": "UNSET_NAME"}, "is not set"),
        (served | {"errors": "("}, "regular expression"),
        (served | {"reset": "wipe"}, "no tool 'wipe'"),
        (served | {"reward": f"{STOCK}:count"}, "may ask for task"),
        (served | {"tasks": str(tmp_path / "bare.jsonl")}, "has no prompt"),
    ):
        with pytest.raises(UsageError, match=words):
            played(options, None)
