import asyncio
import itertools
import threading
import time
from functools import cache

import pytest

from agentr.chat.grammar import NO_ACTION
from agentr.chat.replies import parse_reply
from agentr.envs.episode import Episode
from agentr.envs.registry import load_env
from agentr.envs.splits import choose_tasks, split_tasks
from agentr.errors import EnvironmentFault, ReplayMismatch, RewardFault, UsageError
from tests.support import VAULT, pool_of
from tests.worlds import Coin, GlobalRandom, Lamp


def play(cls, *actions):
    async def run():
        async with pool_of(cls) as pool:
            episode = await Episode.start(pool, "t", 0)
            for action in actions:
                await episode.take(parse_reply(action))
            return episode

    return asyncio.run(run())


def paying(*rewards, **attributes):
    def step(self, action):
        self.looks += 1
        return "ok", rewards[self.looks - 1], False

    return type("Paying", (Lamp,), {"step": step, **attributes})


def test_no_action_and_reflection_use_a_turn_but_not_the_environment():
    episode = play(Lamp, "I should think more.", "Thought: Oops.\nAction: Wait.")
    assert [(turn.observation, turn.valid) for turn in episode.turns] == [(NO_ACTION, False), ("ok.", True)]
    assert episode.pool.counts["env_steps"] == 0


def test_an_environment_with_a_real_wait_reflects_with_another_word():
    episode = play(type("Own", (Lamp,), {"reflection_action": "reflect"}), "Action: wait", "Action: reflect")
    assert [turn.reflection for turn in episode.turns] == [False, True]


def test_the_outcome_is_the_scaled_sum_or_the_environments_own():
    steps = ["Action: go"] * 3
    assert play(paying(0, 25, 0, reward_range=(0, 100)), *steps).outcome == 0.25
    assert play(paying(0, 0, -100, reward_range=(-100, 100)), *steps).outcome == 0.0
    assert play(paying(-5, -5, 70, outcome=lambda self: 0.5), *steps).outcome == 0.5
    assert play(paying(*[0.1] * 10), *["Action: go"] * 10).outcome == 1.0


@pytest.mark.parametrize("reward", [float("nan"), 100, -1, "1", None])
def test_a_reward_outside_its_range_is_an_error(reward):
    with pytest.raises(RewardFault):
        play(paying(reward), "Action: go")


@pytest.mark.parametrize("result", ["text", ("text", 0), ("text", 0, False, False, {}), (None, 0, False)])
def test_a_malformed_step_is_a_fault(result):
    with pytest.raises(EnvironmentFault, match=r"step\(\) must"):
        play(type("Odd", (Lamp,), {"step": lambda self, action: result}), "Action: go")


def test_async_methods():
    class Remote(Lamp):
        blocking = True

        async def step(self, action):
            await asyncio.sleep(0)
            return super().step(action)

    assert play(Remote, "Action: take", "Action: strike").outcome == 1


def test_episodes_share_one_instance_by_replay():
    async def run(instances):
        async with pool_of(Coin, max_instances=instances) as pool:
            episodes = [await Episode.start(pool, "t", seed) for seed in range(3)]
            for action in ("look", "take", "strike"):
                await asyncio.gather(*(episode.act(action) for episode in episodes))
            return [episode.turns for episode in episodes], pool.counts["env_steps"]

    (crowded, crowded_steps), (roomy, roomy_steps) = asyncio.run(run(1)), asyncio.run(run(8))
    assert crowded == roomy and (roomy_steps, crowded_steps) == (9, 18)


def test_replay_names_the_first_step_that_differs():
    async def run():
        async with pool_of(GlobalRandom) as pool:
            episode = await Episode.start(pool, "t", 0)
            await episode.act("look")
            await episode.at(episode.turns).act("take")

    with pytest.raises(ReplayMismatch, match=r"step 1 \('look'\)"):
        asyncio.run(run())


def test_faults_leak_no_instances_and_never_become_turns():
    events, wake, numbers = [], threading.Event(), itertools.count(1)

    class Fragile(Lamp):
        blocking = True

        def __init__(self):
            events.append(1)

        def step(self, action):
            if action == "hang":
                wake.wait()
            if action == "raise":
                raise ConnectionError("gone")
            return super().step(action)

        def close(self):
            events.append(-1)

    async def replay(pool):
        number = next(numbers)
        episode = await Episode.start(pool, "t", 0)
        try:
            await episode.act("hang" if number == 50 else "look" if number % 7 else "raise")
        except EnvironmentFault as fault:
            assert episode.turns == []
            return "hung" if "no answer" in str(fault) else "raised"
        finally:
            episode.close()
        return "played"

    async def run():
        async with pool_of(Fragile, max_instances=4, timeout=1) as pool:
            return await asyncio.gather(*(replay(pool) for _ in range(200)))

    results = asyncio.run(run())
    wake.set()
    for thread in threading.enumerate():
        if thread.name == "agentr-env":
            thread.join(5)
    assert [results.count(kind) for kind in ("played", "raised", "hung")] == [171, 28, 1]
    assert sum(events) == 0 and max(itertools.accumulate(events)) <= 4 + 2  # both tries of the hung step linger


def test_a_fault_is_retried_by_replay_and_never_on_the_same_instance():
    failures = [RuntimeError("once")]

    class Once(Lamp):
        def step(self, action):
            result = super().step(action)
            if action == "take" and failures:
                raise failures.pop()
            return result

    episode = play(Once, "Action: look", "Action: take")
    assert episode.turns[-1].observation == "You take the lamp after 1 looks."
    assert episode.pool.counts["env_retries"] == 1


@pytest.mark.parametrize(
    ("reference", "options", "message"),
    [
        ("textcraf", {}, "no such environment"),
        ("missing.py:Vault", {}, "no file"),
        (VAULT + "s", {}, "no class named Vaults"),
        ("collections:Counter", {}, "no tasks or reset or step"),
        (VAULT, {"place": 3}, "Did you mean envs.vault.places"),
    ],
)
def test_a_bad_environment_is_named(reference, options, message):
    with pytest.raises(UsageError, match=message):
        load_env(reference, options)


def test_validation_is_carved_from_train_only_when_it_is_used():
    async def run():
        async with pool_of(load_env(VAULT).cls) as pool:
            kept = await split_tasks(pool, "train", validating=True)
            windows = [await choose_tasks(pool, "train", 10, 0, window=window) for window in (0, 1)]
            return await split_tasks(pool, "train"), kept, await split_tasks(pool, "validation"), windows

    train, kept, validation, windows = asyncio.run(run())
    assert len(validation) == 4 and sorted(kept + validation) == sorted(train)
    assert len({*windows[0], *windows[1]}) == 20


def test_a_warning_about_the_tasks_is_given_once_however_often_they_are_chosen(caplog, tmp_path):
    async def run():
        async with pool_of(load_env(VAULT).cls) as pool:
            first = (await split_tasks(pool, "test"))[0]
            (tmp_path / "ids.txt").write_text(f"{first}\n{first.upper()}\n")
            for choice in [1000, str(tmp_path / "ids.txt")] * 2:
                await choose_tasks(pool, "test", choice, 0)

    asyncio.run(run())
    too_few, repeated = caplog.messages
    assert "not 1000; all are used" in too_few and "ids.txt" in repeated


def test_measures_are_the_environments_latest_and_exist_before_any_step():
    measured = paying(0, 0, measures=lambda self: {"looks": self.looks})
    assert play(measured, "Action: go", "Action: go", "no action").measures == {"looks": 2.0}
    assert play(measured, "no action").measures == {"looks": 0.0}
    assert play(measured, "Action: go").at([]).measures == {"looks": 0.0}
    assert play(Lamp, "Action: look").measures == {}


@pytest.mark.parametrize("value", [[1], {1: 1}, {"a": "1"}, {"a": float("nan")}, None])
def test_bad_measures_are_a_fault(value):
    with pytest.raises(RewardFault, match="measures"):
        play(paying(0, measures=lambda self: value))


def test_only_a_slow_start_may_outlast_the_timeout():
    load = cache(lambda slow_start: time.sleep(0.6))

    async def start(slow_start):
        cls = type("Slow", (Lamp,), {"slow_start": slow_start, "__init__": lambda self: load(slow_start)})
        async with pool_of(cls, timeout=0.2) as pool:
            return await pool.tasks("train")

    assert asyncio.run(start(True))
    with pytest.raises(EnvironmentFault, match="no answer"):
        asyncio.run(start(False))
