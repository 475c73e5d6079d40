"""The OpenEnv client against the real package's server, on loopback."""

import asyncio
import socket
import threading

import pytest

from agentr.envs.contract import Environment
from agentr.errors import EnvironmentFault
from tests.envs.adapters.adapter_support import in_pool, play, played

core = pytest.importorskip(
    "openenv.core.env_server", reason="openenv is not installed; scripts/test-adapters.sh runs this"
)


class Add(core.Action):
    amount: int


class Total(core.Observation):
    total: int


class Adder(core.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **_):
        self.total = seed
        return Total(total=seed)

    def step(self, action, **_):
        if action.amount == 13:
            raise RuntimeError("unlucky")
        if action.amount == 14:
            return Total(total="a bug in the environment")
        self.total += action.amount
        return Total(total=self.total, reward=float(self.total == 10), done=self.total >= 10)

    @property
    def state(self):
        return core.State()


@pytest.fixture(scope="module")
def url():
    import uvicorn

    app = core.create_fastapi_app(Adder, Add, Total, max_concurrent_envs=2)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join(10)


def five_episodes(pool):
    return asyncio.gather(*(played(pool, str(n), ["2", str(8 - n)]) for n in range(5)), return_exceptions=True)


def test_state_is_kept_and_sessions_are_freed(url):
    for _ in range(3):
        episodes = in_pool("openenv", {"url": url, "sessions": 2}, five_episodes)
        assert [[turn.observation for turn in e.turns] for e in episodes] == [[str(n + 2), "10"] for n in range(5)]
        assert {(episode.done, episode.outcome) for episode in episodes} == {(True, 1)}


def test_an_invalid_action_is_refused_and_the_episode_goes_on(url):
    episode = play("openenv", {"url": url}, "4", ["many", "6"])
    assert episode.turns[0].observation.startswith("Invalid action. amount:")
    assert ([turn.valid for turn in episode.turns], episode.outcome) == ([False, True], 1)


@pytest.mark.parametrize(("action", "message"), [("13", "unlucky"), ("14", "VALIDATION_ERROR")])
def test_the_environments_own_errors_are_faults(url, action, message):
    with pytest.raises(EnvironmentFault, match=message):
        play("openenv", {"url": url}, "0", [action])


def test_a_full_server_names_the_remedy(url):
    async def scenario(pool):
        instances = [(await pool.take())[0] for _ in range(3)]
        for instance in instances:
            await instance.call(Environment.reset, "0", 0)

    with pytest.raises(EnvironmentFault, match=r"allows 2 sessions.*Lower envs.openenv.sessions"):
        in_pool("openenv", {"url": url, "sessions": 3}, scenario)
