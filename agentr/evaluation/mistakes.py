"""Mistakes that evaluation puts before an actor as its own: planted ones, and the starting actor's real ones."""

from collections.abc import Sequence

from agentr.chat.replies import Reply
from agentr.envs.episode import Episode
from agentr.errors import EnvironmentFault
from agentr.seeds import rng_for, shuffled
from agentr.store.failures import GivenTurn

PLANTED_STEPS = 2
_STRAY_ACTIONS = ["do something else", "try the other way"]  # for an environment that names no wrong actions


async def plant_mistakes(episode: Episode) -> bool:
    """Play wrong steps chosen by the task alone. False if there are none, or they end the episode."""
    own = episode.pool.offers("wrong_actions")
    offered = await episode.ask("wrong_actions") if own else _STRAY_ACTIONS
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


def cut_failure(episode: Episode) -> list[GivenTurn]:
    """An episode of outcome 0, cut at a step drawn by its task. Nothing if it earned more, or ended at once."""
    going_on = len(episode.turns) - episode.done
    if episode.outcome > 0 or not going_on:
        return []
    kept = rng_for("failure", episode.pool.name, episode.task).randint(1, going_on)
    return [
        GivenTurn(turn.reply, turn.action, turn.observation, turn.recorded, turn.reasoning, turn.calls)
        for turn in episode.turns[:kept]
    ]


async def replay_failure(episode: Episode, prefix: Sequence[GivenTurn]) -> bool:
    """False if the environment no longer answers as it did. One that is not repeatable need only go on."""
    for given in prefix:
        reply = Reply(given.reply, given.action, reasoning=given.reasoning, calls=given.calls)
        turn = await episode.take(reply, given.recorded, stored_observation=given.observation)
        if turn.done or (turn.observation != given.observation and episode.pool.repeatable):
            return False
    return True
