"""ScienceWorld on the real JVM."""

import asyncio
import signal

import pytest

from agentr.envs.builtin.sciworld import env as env_module
from agentr.envs.builtin.sciworld import jvm
from agentr.envs.builtin.sciworld.env import ScienceWorld
from agentr.envs.builtin.sciworld.tasks import TYPES, Variation
from agentr.envs.episode import Episode
from agentr.errors import EnvironmentFault, UsageError
from tests.envs.adapters.adapter_support import in_pool, outlives_its_parent, recorded

try:
    jvm.find_jar(), jvm.find_java()
except UsageError as missing:
    pytest.skip(str(missing), allow_module_level=True)

STUDIO = "find-living-thing:225"


@pytest.fixture(scope="module")
def world():
    env = ScienceWorld()
    yield env
    env.close()


def test_recorded_episodes(world):
    for episode in recorded("sciworld-golden.jsonl"):
        first, *steps = episode["steps"]
        assert world.reset(f"{episode['task']}:{episode['variation']}", 0).endswith("\n" + first["observation"])
        total = 0
        for expected in steps:
            step = world.step(expected["action"])
            total += step.reward
            assert (step.observation, step.done) == (expected["observation"], expected["done"])
            assert world.outcome() == expected["score"] / 100 == pytest.approx(total)


def test_splits_are_the_simulators_own(world):
    world.reset(STUDIO, 0)
    assert sorted(world._jvm.listed("getTaskNames")) == sorted(kind.name for kind in TYPES)
    for kind in (kind for kind in TYPES if kind.variations <= 126):  # the long lists are slow to fetch
        world._jvm.load(Variation(kind.name, 0))
        for split, method in (("train", "Train"), ("validation", "Dev"), ("test", "Test")):
            assert world._jvm.listed(f"getVariations{method}") == list(kind.split(split))


def test_a_wrong_focus_ends_the_episode_at_zero(world):
    world.reset(STUDIO, 0)
    assert world.step("open door") == ("The door is now open.", 0.08, False, True)
    assert world.step("focus on air") == ("You focus on the air.", -0.08, True, True)
    assert world.outcome() == 0


def test_points_count_once_and_waiting_never_ends_an_episode(world):
    world.reset(STUDIO, 0)
    world.step("open door")
    assert {world.step("wait")[1:] for _ in range(11)} == {(0, False, True)}  # past the package's 100 moves
    assert world.outcome() == 0.08


def test_menus(world):
    world.reset(STUDIO, 0)
    menu = world.step("look at wood cup")
    assert menu.valid and menu.observation.startswith("Ambiguous request")
    answer = world.step("1")
    assert answer.valid and answer.observation.startswith("a wood cup")
    world.step("look at wood cup")
    assert not world.step("open door").valid
    world.step("look at wood cup")
    assert "art studio" in world.reset(STUDIO, 0)  # an open menu does not swallow the next episode's first look


def test_refusals(world):
    world.reset("boil:0", 0)
    refused = ["dance", "go to kitchen", "open air", "eat air", "pick up hallway", "activate air", "use air on air"]
    refused += ["pour air in air", "mix air", "read air", "look in air", "close door to kitchen", "é\0", "x" * 2000]
    assert [action for action in refused if world.step(action).valid] == []
    accepted = ["look around", "inventory", "task", "wait1", "open door to kitchen", "GO TO KITCHEN", "open cupboard"]
    assert [action for action in accepted if not world.step(action).valid] == []


@pytest.mark.parametrize("task", ["lifespan-longest-lived:0", "test-conductivity:700"])
def test_demonstrations_win_without_a_refusal(world, task):
    world.reset(task, 0)
    actions = world.demonstration()
    steps = [world.step(action) for action in actions]
    assert all(step.valid for step in steps)
    assert [step.done for step in steps] == [False] * (len(steps) - 1) + [True]
    assert world.outcome() == 1


@pytest.mark.parametrize("task", [STUDIO, "lifespan-longest-lived:95", "test-conductivity:700"])
def test_wrong_actions_earn_nothing_and_end_nothing(world, task):
    world.reset(task, 0)
    actions = world.wrong_actions()
    assert [world.step(action)[1:] for action in actions] == [(0, False, False)] * 2
    world.reset(task, 1)
    assert world.wrong_actions() == actions


def test_an_error_given_as_text_is_a_fault(world):
    world.reset(STUDIO, 0)
    world._jvm.load(Variation("boil", 99))
    with pytest.raises(EnvironmentFault, match="exceeds the total number"):
        world.step("look around")


def test_a_java_exception_is_a_fault(world):
    world.reset(STUDIO, 0)
    with pytest.raises(EnvironmentFault, match="NullPointerException"):
        world._jvm.step(None)
    assert "art studio" in world.reset(STUDIO, 0)


def test_a_hung_jvm_is_killed_and_leaves_no_file(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    connections = []
    monkeypatch.setattr("py4j.java_gateway.GatewayConnection.start", remembering(connections))
    hung = jvm.Jvm()
    hung.load(Variation("boil", 0))
    assert connections[0].socket.gettimeout() == 100
    connections[0].socket.settimeout(0.2)
    hung.process.send_signal(signal.SIGSTOP)
    with pytest.raises(EnvironmentFault, match="no answer"):
        hung.step("look around")
    assert not hung.alive and list(tmp_path.iterdir()) == []


def remembering(connections):
    from py4j.java_gateway import GatewayConnection

    start = GatewayConnection.start
    return lambda connection: (connections.append(connection), start(connection))


def test_the_pool_is_bounded_and_replaces_a_dead_jvm(monkeypatch, caplog):
    started = []
    monkeypatch.setattr(env_module, "Jvm", lambda: started.append(jvm.Jvm()) or started[-1])

    async def scenario(pool):
        await pool.tasks("train")
        assert started == []
        episodes = await asyncio.gather(*(Episode.start(pool, STUDIO, seed) for seed in range(3)))
        await asyncio.gather(*(episode.act("open door") for episode in episodes))
        assert (await episodes[2].act("reflect")).reflection and len(started) == 1
        started[0].process.kill()
        assert (await episodes[2].act("go to hallway")).observation == "You move to the hallway."
        assert pool.counts["env_retries"] == 1

    in_pool("sciworld", {"jvms": 1}, scenario)
    assert [each.alive for each in started] == [False, False]
    assert caplog.records == []


def test_no_jvm_outlives_a_killed_parent():
    program = (
        "from agentr.envs.builtin.sciworld.jvm import Jvm; import time; j = Jvm(); print(j.process.pid, flush=True)"
    )
    assert not outlives_its_parent(program + "; time.sleep(60)")


def test_a_java_that_cannot_start(monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:NoSuchOption")
    with pytest.raises(EnvironmentFault, match="Unrecognized VM option"):
        jvm.Jvm()
