import asyncio
import importlib.util
import random
import re
import sys
from pathlib import Path

import pytest

from agentr.envs.adapters.gym import GymText
from agentr.envs.episode import Episode
from agentr.errors import EnvironmentFault, UsageError
from tests.envs.adapters.adapter_support import in_pool, is_running, outlives_its_parent, play, played

GAMES = Path(__file__).with_name("gym_games.py")
DICE = {"make": f"{GAMES}:Dice"}
needs_gem = pytest.mark.skipif(
    importlib.util.find_spec("gem") is None, reason="gem-llm is not installed; scripts/test-adapters.sh runs this"
)


async def interleaved_equals_alone(pool, actions):
    alone = [await played(pool, task, actions) for task in ("1", "2")]
    together = [await Episode.start(pool, task, 0) for task in ("1", "2", "1")]
    for action in actions:
        random.random()
        await asyncio.gather(*(episode.act(action) for episode in together))
    assert [(e.first, e.turns) for e in together] == [(e.first, e.turns) for e in (*alone, alone[0])]
    assert (alone[0].first, alone[0].turns) != (alone[1].first, alone[1].turns)
    return alone[0]


def test_global_generators_do_not_leak_between_episodes(capfd):
    episode = in_pool("gym", DICE | {"processes": 2}, lambda pool: interleaved_equals_alone(pool, ["roll"] * 3))
    assert episode.first.endswith("\nBoard")
    assert capfd.readouterr().out == ""


def test_the_callers_generator_is_left_alone_and_another_python_can_play():
    before = random.getstate()
    episode = play("gym", DICE | {"python": sys.executable}, "1", ["dance", "roll", "win"])
    assert random.getstate() == before
    assert ([turn.valid for turn in episode.turns], episode.done, episode.outcome) == ([False, True, True], True, 1)


@pytest.mark.parametrize(
    ("options", "action", "outcome"),
    [
        ({}, "stall", 0),
        ({"arguments": {"prize": 5}, "reward_range": [0, 10]}, "win", 0.5),
        ({"arguments": {"prize": 5, "flag": False}}, "win", 0),
    ],
)
def test_outcomes(options, action, outcome):
    episode = play("gym", DICE | options, "1", [action])
    assert (episode.done, episode.outcome) == (True, outcome)


@pytest.mark.parametrize(
    ("options", "action", "message"),
    [
        ({"arguments": {"prize": 100}}, "win", "outside reward_range"),
        ({}, "nan", "not a finite number"),
        ({}, "raise", "raised TypeError"),
        ({}, "picture", "type ndarray"),
        ({}, "die", "ended during step"),
        ({"make": f"{GAMES}:Old"}, "roll", "terminated, truncated"),
    ],
)
def test_faults(options, action, message):
    async def run():
        env = GymText(**DICE | options)
        try:
            await env.reset("1", 0)
            await env.step(action)
            env.outcome()
        finally:
            await env.close()

    with pytest.raises(EnvironmentFault, match=message):
        asyncio.run(run())


def test_closing_kills_a_hung_game():
    async def run():
        env = GymText(**DICE)
        await env.reset("1", 0)
        pid = int((await env.step("pid")).observation)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(env.step("hang"), 0.1)
        assert is_running(pid)
        await env.close()
        assert not is_running(pid)

    asyncio.run(run())


def test_a_hung_game_does_not_outlive_a_killed_parent():
    assert not outlives_its_parent(f"""
import asyncio, psutil
from agentr.envs.adapters.gym import GymText
async def run(env):
    await env.reset("1", 0)
    (worker,) = psutil.Process(env._process.pid).children()
    asyncio.get_running_loop().call_later(0.1, lambda: print(worker.pid, flush=True))
    await env.step("hang")
asyncio.run(run(GymText(**{DICE!r})))
""")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "set id"),
        ({"make": "nothing"}, "module:name"),
        ({"make": "no_such_package:make"}, "Install its package"),
        ({"make": f"{GAMES}:Absent"}, "Check id, make"),
        (DICE | {"python": "no-such-python"}, "no program"),
        (DICE | {"arguments": 3}, "table"),
        (DICE | {"reward_range": [1, 0]}, "low then high"),
        (DICE | {"test": "abc"}, "A task is a seed"),
    ],
)
def test_bad_options_show_when_tasks_are_listed(options, message):
    with pytest.raises(UsageError, match=message):
        in_pool("gym", options, lambda pool: pool.tasks("train"))


@needs_gem
def test_real_gem_minesweeper_lays_its_mines_from_the_task_alone():
    options = {"id": "game:Minesweeper-v0-easy", "processes": 2}
    actions = ["flag 0 0", "reveal 2 2"]
    episode = in_pool("gym", options, lambda pool: interleaved_equals_alone(pool, actions))
    assert "successfully revealed" in episode.turns[-1].observation


@needs_gem
def test_real_gem_win_near_miss_and_malformed_action():
    async def scenario(pool):
        tries = [await played(pool, "7", [f"\\boxed{{{guess}}}"]) for guess in range(1, 11)]
        (won,) = (episode for episode in tries if episode.outcome == 1)
        secret = int(re.search(r"number (\d+)", won.turns[0].observation)[1])
        assert (await played(pool, "7", [str(secret)])).outcome == 1
        near = await played(pool, "7", [str(secret - 1 or 2)] * 2)
        assert near.done and near.turns[-1].reward > 0.8 and near.outcome == 0
        malformed = (await played(pool, "7", ["five"])).turns[0]
        assert (malformed.valid, malformed.done, malformed.reward, malformed.outcome) == (False, True, -0.1, 0)

    in_pool("gym", {"id": "game:GuessTheNumber-v0-easy", "arguments": {"max_turns": 2}}, scenario)


@needs_gem
def test_real_gem_shows_the_board():
    episode = play("gym", {"id": "game:Sokoban-v0-easy"}, "3", ["up"])
    assert "#" in episode.turns[0].observation and episode.turns[0].valid
