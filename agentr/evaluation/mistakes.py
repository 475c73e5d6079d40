"""Mistakes that evaluation puts before an actor as its own: planted ones, and the starting actor's real ones."""

from collections.abc import Iterable
from dataclasses import replace

from agentr.chat.turns import Turn
from agentr.envs.contract import Hooks
from agentr.envs.episode import Episode
from agentr.errors import EnvironmentFault
from agentr.seeds import rng_for, shuffled
from agentr.trajectory import Trajectory

PLANTED_STEPS = 2
_STRAY_ACTIONS = ["do something else", "try the other way"]  # for an environment that names no wrong actions


async def plant_mistakes(episode: Episode) -> bool:
    """Play wrong steps chosen by the task alone. False if there are none, or they end the episode."""
    own = episode.pool.offers(Hooks.wrong_actions)
    offered = await episode.wrong_actions() if own else _STRAY_ACTIONS
    drawn = (shuffled(range(len(offered)), "planted", episode.task) * PLANTED_STEPS)[:PLANTED_STEPS]
    try:
        for index in sorted(drawn):  # in the order offered: one mistake may set up the next
            if (await episode.act(offered[index])).done:
                return False
    except EnvironmentFault:
        if own:
            raise
        return False  # our own stray action must not cost the task its score
    return bool(offered)


def cut_failure(trajectory: Trajectory) -> Trajectory | None:
    """Cut an episode of outcome 0 at a step that its task draws. None if it earned more, or ended at once."""
    going_on = sum(not turn.done for turn in trajectory.turns)
    if trajectory.outcome or not going_on:
        return None
    turns = trajectory.turns[: rng_for("failure", *trajectory.task).randint(1, going_on)]
    return replace(trajectory, turns=turns, outcome=turns[-1].outcome, ending=None, measures={})


async def replay_mistake(episode: Episode, turns: Iterable[Turn]) -> bool:
    """Play stored turns, and say if the environment answers as it did. One that is not repeatable need only go on."""

    def same(stored: Turn, played: Turn) -> bool:
        return not played.done and (played.observation == stored.observation or not episode.pool.repeatable)

    replay = await episode.replay(turns, same=same, keep_open=True)
    return not (replay.differs or replay.diverged)
