"""Sokoban: push each box onto a target.

A move earns -0.1, a box pushed onto a target +1, one pushed off -1, and the solution +10, so the last push earns 10.9.
A stuck box does not end the episode. It also measures `boxes_placed`, as a share.

These options are its own, beside those in grid.py:

- `level` (`standard`): `standard`, `easy`, or `large` (8 by 8, two boxes).
- `size` (6): 5 to 10, walls included.
- `boxes` (1): 1 to 3.
- `symbols` (`standard`): wall, floor, target, box, box on target, player, player on target: `standard` (`#_OX√PS`),
  `new` (`W.GBCA@`), or seven of your own.

A room is carved by a random walk, and its boxes are pulled off their targets as far as `max_solution` moves allow.
Unlike RAGEN's, every room can be solved within the caps, so scores are not directly comparable with the paper's.
Demonstrations are shortest solutions, with as many moves in a turn as are allowed. With size 10, three boxes and
solutions of up to 20 moves, finding a demonstration or two mistakes can take seconds.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentr.envs.builtin.games.boards import shortest_solution
from agentr.envs.builtin.games.game import RAGEN, Effect
from agentr.envs.builtin.games.grid import GridGame
from agentr.envs.builtin.games.rooms import Room, Rooms
from agentr.envs.options import whole

LEVELS: dict[str, dict[str, Any]] = {
    "standard": {"size": 6, "boxes": 1},
    "large": {"size": 8, "boxes": 2},
    "easy": {"size": 6, "boxes": 1, "max_solution": 2, "view": "words", "actions_per_turn": 1, "max_turns": 3},
}
SYMBOLS = {"standard": "#_OX√PS", "new": "W.GBCA@"}
_MEANINGS = ("wall", "floor", "target", "box", "box on target", "you", "you on target")
_MOVE_REWARD = -0.1
_SOLVED_REWARD = 10


@dataclass(eq=False, kw_only=True)
class Sokoban(GridGame[Room]):
    """Push boxes onto targets.

    Args:
        size: The room has this many cells on a side, with its walls.
        boxes: It has 1 to 3 boxes.
    """

    credit = f"Sokoban is Hiroyuki Imabayashi's puzzle. {RAGEN}"
    levels = LEVELS
    size: int | None = None
    boxes: int | None = None

    def _configure(self, settings: Mapping[str, Any]) -> None:
        size, boxes = whole("size", settings["size"], 5, 10), whole("boxes", settings["boxes"], 1, 3)
        aim, legend = "Push each box onto a target.", self._read_symbols(SYMBOLS, _MEANINGS)
        if boxes == 1:
            aim = "Push the box onto the target."
            legend.pop(_MEANINGS.index("box on target"))  # the game is over by the time it shows
        rooms = Rooms(size, boxes, self._min_solution, self._max_solution)
        self._set_up(rooms, aim, legend, coordinates=f"Rows and columns 0 and {size - 1} are walls.")

    def measures(self) -> dict[str, float]:
        return super().measures() | {"boxes_placed": self._placed() / len(self._board.boxes)}

    def _placed(self) -> int:
        return len(self._board.boxes & self._board.targets)

    def _play(self, action: str) -> Effect:
        before, placed = self._board, self._placed()
        self._board = before.moved(action)
        reward = _MOVE_REWARD + self._placed() - placed + _SOLVED_REWARD * self._board.solved
        return Effect(reward, self._board != before)

    def _ending(self) -> str | None:
        return "Solved." if self._board.solved else None

    def _best_turn(self, turns_left: int) -> list[str]:
        return (shortest_solution(self._board, self._max_solution) or [])[: self._actions_per_turn]
