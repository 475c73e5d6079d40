"""FrozenLake: cross slippery ice to the goal without falling into a hole.

The goal earns 1. A hole ends the episode, and a move off the lake stays put. A move that slips goes to either side with
equal chance. It also measures `slips` and `fell`.

These options are its own, beside those in grid.py:

- `level` (`standard`): `standard`, `easy`.
- `size` (4): 3 to 10.
- `ice` (0.8): the chance that a cell is ice, 0.3 to 1.
- `intended_chance` (1/3; on `easy`, 1): the chance that a move does not slip, 0.1 to 1.
- `symbols` (`standard`): ice, hole, goal, and the player on each: `standard` (`_OGPX√`), or six of your own.

RAGEN-2's easier lake is `ice=0.9` with `intended_chance=0.8`.

Demonstrations follow a plan made by value iteration from the chances alone, and look at the lake again as often as the
turns allow. They never foresee a slip, so some fail; the warm start drops and counts those.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentr.envs.builtin.games.game import RAGEN, SEPARATOR, Effect
from agentr.envs.builtin.games.grid import GridGame
from agentr.envs.builtin.games.lakes import Lake, Lakes, best_moves, slips
from agentr.envs.options import number, whole

LEVELS: dict[str, dict[str, Any]] = {
    "standard": {"intended_chance": 1 / 3},
    "easy": {"intended_chance": 1.0, "max_solution": 2, "view": "words", "actions_per_turn": 1, "max_turns": 3},
}
SYMBOLS = {"standard": "_OGPX√"}
_MEANINGS = ("ice", "hole", "goal", "you", "you in a hole", "you on the goal")
_SEEN_IN_PLAY = 4


@dataclass(eq=False, kw_only=True)
class FrozenLake(GridGame[Lake]):
    """Cross a lake with holes.

    Args:
        size: The lake has this many cells on a side.
        ice: This is the chance that a cell is no hole.
        intended_chance: This is the chance that a move does not slip.
    """

    credit = f"FrozenLake is a task of OpenAI Gym and Gymnasium. {RAGEN}"
    levels = LEVELS
    size: int = 4
    ice: float = 0.8
    intended_chance: float | None = None

    def _configure(self, settings: Mapping[str, Any]) -> None:
        size, ice = whole("size", self.size, 3, 10), number("ice", self.ice, 0.3, 1)
        self._intended_chance = number("intended_chance", settings["intended_chance"], 0.1, 1)
        self._slippery = self._intended_chance < 1
        aim = "Walk to the goal and avoid the holes."
        if self._slippery:
            aim += " A move may slip sideways."
        legend = self._read_symbols(SYMBOLS, _MEANINGS)[:_SEEN_IN_PLAY]
        lakes = Lakes(size, ice, self._min_solution, self._max_solution)
        self._set_up(lakes, aim, legend, coordinates=f"The lake is {size} by {size}.")

    def measures(self) -> dict[str, float]:
        return super().measures() | {"slips": float(self._counts["slips"]), "fell": float(self._board.lost)}

    def expert(self) -> list[str] | None:
        """On slippery ice it gives the next turn alone, chosen from the chances, and must be asked again after it."""
        plan = super().expert()
        if not (plan and self._slippery):
            return plan
        pace = math.ceil(self._horizon / self._turns)  # the moves of a turn, if all turns were used
        return [f" {SEPARATOR} ".join(self._best_turn(math.ceil(self._moves_left() / pace)))]

    def _play(self, action: str) -> Effect:
        chances = slips(action, self._intended_chance)
        [move] = self._noise.choices(list(chances), list(chances.values()))
        self._counts["slips"] += move != action
        before, self._board = self._board, self._board.moved(move)
        # On slippery ice, pushing against the edge is often the safest move.
        return Effect(float(self._board.solved), self._slippery or self._board != before)

    def _ending(self) -> str | None:
        if self._board.solved:
            return "You reached the goal."
        return "You fell into a hole." if self._board.lost else None

    def _best_turn(self, turns_left: int) -> list[str]:
        left = min(self._moves_left(), turns_left * self._actions_per_turn)
        count = min(left, self._actions_per_turn)
        if self._slippery:  # look again as often as the turns allow
            count = math.ceil(left / turns_left)
        return best_moves(self._board, self._intended_chance, count, left)

    def _risk(self, board: Lake, move: str) -> bool:
        landings = map(board.moved, slips(move, self._intended_chance))
        return any(after.lost or after.solved for after in landings)
