"""Stored turns, played again."""

import asyncio
from dataclasses import replace

from agentr import Step
from agentr.envs.contract import Played
from agentr.envs.episode import Episode
from tests.envs.test_unrepeatable import Desk
from tests.support import pool_of
from tests.worlds import Coin, Lamp


def with_stored(cls, actions, scenario):
    """Play `actions`, in which {} stands for the last word seen, and hand the trajectory to `scenario`."""

    async def run():
        async with pool_of(cls) as pool:
            episode, word = await Episode.start(pool, "t", 7), ""
            for action in actions:
                word = (await episode.act(action.format(word))).observation.split()[-1].rstrip(".")
            episode.close()
            return await scenario(pool, episode.trajectory())

    return asyncio.run(run())


def test_a_stored_trajectory_goes_as_it_went_and_stops_at_its_end():
    async def scenario(pool, stored):
        episode = await Episode.start_of(pool, stored)
        assert await episode.replay(stored.turns * 2) == (list(stored.turns), False, None)
        assert episode.outcome == 1 and not pool._parked

    with_stored(Coin, ["take", "wait", "strike"], scenario)


def test_a_log_or_another_opening_cannot_be_replayed():
    async def scenario(pool, stored):
        assert await Episode.start_of(pool, replace(stored, seed=None)) is None
        assert await Episode.start_of(pool, replace(stored, task=stored.task._replace(id="other"))) is None
        assert not pool._parked

    with_stored(Lamp, ["take"], scenario)


def test_a_replay_stops_after_the_first_difference():
    async def scenario(pool, stored):
        episode = await Episode.start(pool, "t", 8)
        replay = await episode.replay(stored.turns, same=lambda old, new: old.observation == new.observation)
        assert replay.differs and len(replay.turns) == len(episode.turns) == 1

    with_stored(Coin, ["take", "strike"], scenario)


def test_stored_ids_are_renamed():
    async def scenario(pool, stored):
        episode = await Episode.start_of(pool, stored)
        await episode.replay(stored.turns)
        assert episode.outcome == 1 and episode.trajectory().actions != stored.actions

    with_stored(Desk, ["open", "close {}"], scenario)


def test_a_state_that_cannot_be_reached_again_is_reported():
    async def scenario(pool, stored):
        start = await Episode.start_of(pool, stored)
        replay = await start.at([replace(stored.turns[0], valid=False)]).replay(stored.turns[1:])
        assert replay.diverged and replay.turns == []

    with_stored(Desk, ["open", "close {}"], scenario)


def test_what_was_recorded_is_handed_back_unless_it_is_to_be_drawn_anew():
    class Asking(Lamp):
        def step_reply(self, action, reply, recorded):
            return Played(Step(recorded or "new", 0.0, False), "old")

    async def scenario(pool, stored):
        start = await Episode.start_of(pool, stored)
        replays = [await start.at([]).replay(stored.turns, use_recorded=use) for use in (True, False)]
        assert [replay.turns[0].observation for replay in replays] == ["old", "new"]

    with_stored(Asking, ["ask"], scenario)
