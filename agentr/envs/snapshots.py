"""The states that an environment's `snapshot()` has given, by the turns that lead to each."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from agentr.chat.turns import Turn
from agentr.envs.contract import Hooks
from agentr.envs.instance import Instance
from agentr.envs.plays import LivePlay


class Snapshot(NamedTuple):
    state: Any
    play: LivePlay | None


class Snapshots:
    """The episodes of one task and seed share it, and it goes with the last of them. Nothing is stored on disk."""

    def __init__(self) -> None:
        self._known: dict[int, Snapshot] = {}

    async def save(self, instance: Instance, turns: Sequence[Turn], play: LivePlay | None) -> None:
        *_, key = _keys(turns)
        if key not in self._known:
            self._known[key] = Snapshot(_copied(await instance.call(Hooks.snapshot)), play and play.copy())

    def nearest(self, turns: Sequence[Turn]) -> tuple[int, Snapshot] | None:
        """Find the latest snapshot on the way through `turns`, and how many of them it comes after."""
        found = [(count, self._known[key]) for count, key in enumerate(_keys(turns)) if key in self._known]
        return found[-1] if found else None

    @staticmethod
    async def restore(instance: Instance, snapshot: Snapshot) -> LivePlay | None:
        await instance.call(Hooks.restore, _copied(snapshot.state))
        return snapshot.play and snapshot.play.copy()


def _keys(turns: Sequence[Turn]) -> Iterator[int]:
    """Yield a key for the start, and one after each turn."""
    yield (key := 0)
    for turn in turns:
        if turn.reaches_environment:
            key = hash((key, turn.action, turn.reply, turn.reasoning, turn.observation, turn.reward, turn.recorded))
        yield key


def _copied(state: Any) -> Any:
    """Copy a state. It is restored many times, so the environment must not be able to change the one that we keep."""
    try:
        return copy.deepcopy(state)
    except (TypeError, copy.Error):  # a handle, such as a connection
        return state
