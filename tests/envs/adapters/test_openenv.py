"""The OpenEnv client against a small server of our own. test_openenv_real.py has the real one."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from agentr.envs.adapters.openenv import OpenEnv
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import load_env
from agentr.errors import EnvironmentFault, UsageError
from tests.envs.adapters.adapter_support import played

TEXT = {"say": {"type": "string"}}


class Echo:
    def __init__(self, fields=TEXT, heartbeat=None):
        self.fields, self.heartbeat = fields, heartbeat
        self.troubles = {}  # a step's number to what happens in place of its reply
        self.actions = []
        self.opened = self.open = 0

    async def schema(self, request):
        return web.json_response({"action": {"properties": {"metadata": {"type": "object"}, **self.fields}}})

    async def session(self, request):
        socket = web.WebSocketResponse(heartbeat=self.heartbeat)
        await socket.prepare(request)
        self.opened += 1
        self.open += 1
        async for message in socket:
            if message.type is not web.WSMsgType.TEXT or (sent := message.json())["type"] == "close":
                break
            if sent["type"] == "reset":
                count, data = 0, {"observation": {"text": f"Seed {sent['data']['seed']}"}, "reward": None}
            else:
                count += 1
                self.actions.append(sent["data"])
                observation = {"text": "Heard", "count": count, "metadata": {"time": len(self.actions)}}
                data = {"observation": observation, "reward": 0.5, "done": count == 2}
            trouble = self.troubles.pop(len(self.actions), None)
            if trouble == "drop":
                break
            if trouble != "silence":
                await socket.send_json(trouble or {"type": "observation", "data": data})
        self.open -= 1
        await socket.close()
        return socket


@asynccontextmanager
async def serving(echo):
    app = web.Application()
    app.add_routes([web.get("/schema", echo.schema), web.get("/ws", echo.session)])
    async with TestServer(app, host="127.0.0.1") as server:
        yield f"ws://127.0.0.1:{server.port}/ws"


def run(echo, scenario, timeout=20, **options):
    async def main():
        async with serving(echo) as url, EnvPool(load_env("openenv", {"url": url, **options}), timeout=timeout) as pool:
            return await scenario(pool)

    return asyncio.run(main())


def test_episodes_share_a_bounded_number_of_sessions():
    echo = Echo()
    episodes = run(echo, lambda pool: asyncio.gather(*(played(pool, str(n), ["7", "b"]) for n in range(9))), sessions=2)
    assert [episode.first for episode in episodes] == [f"Seed {n}" for n in range(9)]
    assert {(e.turns[-1].observation, e.done, e.outcome) for e in episodes} == {("text: Heard\ncount: 2", True, 1)}
    assert (echo.opened, echo.open, echo.actions[0]) == (2, 0, {"say": "7"})


def test_a_number_field_and_one_observation_field():
    echo = Echo({"move": {"type": "integer"}})
    episode = run(echo, lambda pool: played(pool, "1", ["7"]), observation_field="text", reward_range=[0, 2])
    assert (echo.actions, episode.turns[0].observation, episode.outcome) == ([{"move": 7}], "Heard", 0.25)


def test_several_fields_take_json():
    echo = Echo(TEXT | {"to": {"type": "string"}})
    episode = run(echo, lambda pool: played(pool, "1", ["hi", '{"say": "hi", "to": "you"}']))
    assert '"to":{"type":"string"}' in episode.first
    assert ([turn.valid for turn in episode.turns], echo.actions) == ([False, True], [{"say": "hi", "to": "you"}])


@pytest.mark.parametrize(
    "trouble", ["drop", "silence", {"type": "error", "data": {"code": "EXECUTION_ERROR"}}, {"type": "state"}]
)
def test_recovery_by_replay(trouble):
    echo = Echo()
    echo.troubles[2] = trouble
    episode = run(echo, lambda pool: played(pool, "1", ["a", "b"]), timeout=1)
    assert [action["say"] for action in echo.actions] == ["a", "b", "a", "b"]
    assert (episode.outcome, echo.opened, echo.open) == (1, 2, 0)


def test_an_idle_session_answers_pings():
    echo = Echo(heartbeat=0.6)

    async def scenario(pool):
        episode = await Episode.start(pool, "1", 0)
        await asyncio.sleep(1.3)
        await episode.act("a")

    run(echo, scenario)
    assert echo.opened == 1


@pytest.mark.parametrize("option", ["action_field", "observation_field"])
def test_unknown_fields(option):
    with pytest.raises(UsageError, match=f"{option} is 'nope'. Choose from"):
        run(Echo(), lambda pool: played(pool, "1", []), **{option: "nope"})


def test_a_server_of_another_kind():
    async def main():
        async with serving(Echo()) as url:
            env = OpenEnv(url.removesuffix("/ws") + "/elsewhere")
            try:
                await env.tasks("train")
            finally:
                await env.close()

    with pytest.raises(EnvironmentFault, match="HTTP 404"):
        asyncio.run(main())
