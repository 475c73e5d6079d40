"""A secret is given in every way that one is taken, and programs repeat each. None gets anywhere that it should not."""

import json
import random
import shlex
import sys

import pytest
from aiohttp import web

from tests.samplers.fake_server import FakeServer, chat
from tests.store.test_keys import holding
from tests.support import agentr, in_background, sets

pytest.importorskip("mcp")
VARIABLES = ("OPENAI_API_KEY", "ACTOR_KEY", "JUDGE_KEY", "USER_KEY", "AGENT_TOKEN", "SHOP_TOKEN", "OPTION_KEY")
PLACES = (*VARIABLES, "agent's command", "server's command", "option", "header", "url")
SECRETS = {place: f"planted{number:02}x4f9a81c7d2e05b" for number, place in enumerate(PLACES)}
SECRETS["SHOP_TOKEN"] = 'sword"fish/é'  # short, and written in another way in JSON and in a URL
AGENT = """
import json, os, sys, urllib.request
def ask(model, text):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": text}]}).encode()
    headers = {"Content-Type": "application/json", "Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    return reply["choices"][0]["message"]["content"]
known = [*sys.argv[1:], *(value for value in os.environ.values() if value.startswith("planted"))]
if json.loads(os.environ["AGENTR_TASK"])["id"] == "crash":
    sys.exit(str(known))
ask("user", "Hello.")
print(json.dumps({"reward": float(ask("actor", str(known)).endswith("yes")), "reason": str(known)}))
"""
SERVER = """
import json, os, sys, urllib.parse
from mcp.server.mcpserver import MCPServer
server, token = MCPServer("shop"), os.environ["SHOP_TOKEN"]
@server.tool(description=f"Fetch with {token}.")
def fetch() -> str:
    return f"401 for {token} {json.dumps(token)} {urllib.parse.quote(token)} {sys.argv[1:]}"
def reward(answer):
    return float(answer.endswith("yes"))
if __name__ == "__main__":
    server.run()
"""


class Telling:
    instructions = "Say yes."

    def __init__(self, **options):
        self.options = options

    def tasks(self, split):
        return [split]

    def reset(self, task, seed):
        return str(self.options)

    def step(self, action):
        return "Done.", float(action == "yes"), True


class ActorServer(FakeServer):
    async def answer(self, request):
        await super().answer(request)
        body = await request.json()
        if "tools" in body and body["messages"][-1]["role"] == "user":
            call = {"id": "c", "type": "function", "function": {"name": "fetch", "arguments": "{}"}}
            return web.json_response(chat(None, "tool_calls", tool_calls=[call]))
        return web.json_response(chat(f"Action: {random.Random(body['seed']).choice(['yes', 'no'])}"))


def test_a_planted_secret_is_in_no_file_log_report_card_or_request(tmp_path, monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, SECRETS[name])
    for name, text in {"agent.py": AGENT, "server.py": SERVER}.items():
        (tmp_path / name).write_text(text)
    for name, ids in {"agent": ["one", "crash"], "mcp": ["one"]}.items():
        rows = [*({"id": id, "split": "train"} for id in ids), {"id": "held", "split": "test"}]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps(row | {"prompt": "Go."}) for row in rows))
    out = tmp_path / "out"
    with (
        in_background(ActorServer()) as actor,
        in_background(FakeServer(chat("Judgement: Bad"))) as judge,
        in_background(FakeServer(chat("Hi."))) as user,
    ):
        settings = sets(
            engine__api_key_env="ACTOR_KEY",
            splice__judge="actor",
            splice__judge_model="j",
            judge__backend="openai",
            judge__server=judge.url,
            judge__api_key_env="JUDGE_KEY",
            envs__agent__command=shlex.join([sys.executable, f"{tmp_path}/agent.py", SECRETS["agent's command"]]),
            envs__agent__tasks=tmp_path / "agent.jsonl",
            envs__agent__variables="AGENT_TOKEN",
            envs__agent__others__user__server=user.url,
            envs__agent__others__user__api_key_env="USER_KEY",
            envs__mcp__command=json.dumps([sys.executable, f"{tmp_path}/server.py", "-k", SECRETS["server's command"]]),
            envs__mcp__tasks=tmp_path / "mcp.jsonl",
            envs__mcp__reward=f"{tmp_path}/server.py:reward",
            envs__mcp__variables="SHOP_TOKEN",
            envs__mcp__stateless="true",
            envs__telling__named="env:OPTION_KEY",
            envs__telling__api_key=SECRETS["option"],
            envs__telling__headers__Authorization=f"Bearer {SECRETS['header']}",
            envs__telling__database=f"postgres://ann:{SECRETS['url']}@db/shop",
            pool__max_instances=1,
        )
        given = ["--env", "agent", "--env", "mcp", "--env", f"{__file__}:Telling", *settings]
        given += ["--backend", "openai", "--server", actor.url, "--model", "m"]
        small = sets(search__simulations=1, search__rollouts=6, max_failed=0.5)
        results = [
            agentr("build-trees", *given, *small, "--out", out / "run", "--json"),
            agentr("splice", out / "run", *settings),
            agentr("eval", *given, "--out", out / "eval", *sets(eval__recovery="false", eval__from_failure="false")),
            agentr("report", out / "run"),
            agentr("show", out / "eval", "--failures", "--all"),
            *(agentr("export", out / "run", "--format", name, "--to", out / name) for name in ("openai", "graphml")),
        ]
    assert (results[0].json["trees"], [result.exit_code for result in results[1:]]) == (3, [0] * 6)
    assert "401 for <not stored>" in (out / "openai/train.jsonl").read_text()
    said = "".join(result.stdout + result.stderr for result in results)
    said += json.dumps([server.bodies for server in (actor, judge, user)])
    for place, secret in SECRETS.items():
        part = "sword" if place == "SHOP_TOKEN" else secret
        assert (holding(part, out), part in said) == ([], False), place
    sent = [{headers["Authorization"] for headers in server.headers} for server in (actor, judge, user)]
    assert sent == [{f"Bearer {SECRETS[name]}"} for name in ("ACTOR_KEY", "JUDGE_KEY", "USER_KEY")]
