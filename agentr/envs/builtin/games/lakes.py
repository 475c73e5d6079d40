"""FrozenLake's lakes, how a move slips, and the best play for someone who cannot foresee the slips."""

import random
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from agentr.envs.builtin.games.boards import (
    MOVES,
    Cell,
    beside,
    offsets,
    places,
    quarter_turn,
    sentences,
    shortest_solution,
    square,
    ways,
)

_SIDEWAYS = {"Up": ("Left", "Right"), "Down": ("Left", "Right"), "Left": ("Up", "Down"), "Right": ("Up", "Down")}
_DISCOUNT = 0.999  # of two equally safe routes, the shorter


class Lake(NamedTuple):
    size: int
    holes: frozenset[Cell]
    goal: Cell
    player: Cell

    @property
    def solved(self) -> bool:
        return self.player == self.goal

    @property
    def lost(self) -> bool:
        return self.player in self.holes

    @property
    def hopeless(self) -> bool:
        return self.lost

    def at(self, cell: Cell) -> "Lake":
        return Lake(self.size, self.holes, self.goal, cell)

    def moved(self, move: str) -> "Lake":
        ahead = beside(self.player, move)
        return self.at(ahead) if min(ahead) >= 0 and max(ahead) < self.size else self

    def rotated(self) -> "Lake":
        goal, player, *holes = (quarter_turn(cell, self.size) for cell in (self.goal, self.player, *self.holes))
        return Lake(self.size, frozenset(holes), goal, player)

    def kind(self, cell: Cell) -> int:
        """Number the cell: ice, hole, goal, and then the player on each of those."""
        ground = (cell in self.holes) + 2 * (cell == self.goal)  # the goal is never a hole
        return ground + 3 * (cell == self.player)

    def coordinates(self) -> str:
        return sentences(You=places([self.player]), Goal=places([self.goal]), Holes=places(self.holes))

    def words(self) -> str:
        return sentences(
            Goal=offsets([self.goal], self.player),
            Holes=ways(move for move in MOVES if beside(self.player, move) in self.holes),
            Edges=ways(move for move in MOVES if self.moved(move) == self),
        )


@dataclass(frozen=True)
class Lakes:
    size: int
    ice: float
    min_solution: int
    max_solution: int

    def draw(self, rng: random.Random) -> Lake | None:
        cells = square(0, self.size)
        player, goal = rng.sample(cells, 2)
        holes = frozenset(cell for cell in cells if rng.random() >= self.ice) - {player, goal}
        lake = Lake(self.size, holes, goal, player)
        solution = shortest_solution(lake, self.max_solution) or []
        return lake if len(solution) >= self.min_solution else None


def slips(move: str, intended_chance: float) -> dict[str, float]:
    """Give the moves that may really happen, and their chances."""
    if intended_chance == 1:
        return {move: intended_chance}
    return {move: intended_chance} | dict.fromkeys(_SIDEWAYS[move], (1 - intended_chance) / 2)


def best_moves(lake: Lake, intended_chance: float, count: int, moves_left: int) -> list[str]:
    """Choose up to `count` moves to send at once, each the best on average over where the earlier ones may lead."""
    values = _move_values(lake.at(lake.goal), intended_chance, moves_left)
    whereabouts = {lake.player: 1.0}
    moves: list[str] = []
    while whereabouts and len(moves) < count:
        value = values[moves_left - len(moves) - 1]
        worth = {move: sum(chance * value[cell][move] for cell, chance in whereabouts.items()) for move in MOVES}
        moves.append(max(worth, key=lambda move: round(worth[move], 12)))
        onward: dict[Cell, float] = defaultdict(float)
        for cell, chance in whereabouts.items():
            for slip, share in slips(moves[-1], intended_chance).items():
                after = lake.at(cell).moved(slip)
                if not (after.solved or after.lost):
                    onward[after.player] += chance * share
        whereabouts = onward
    return moves


@lru_cache(maxsize=32)
def _move_values(lake: Lake, intended_chance: float, horizon: int) -> list[dict[Cell, dict[str, float]]]:
    """Compute each move's chance of leading to the goal from each cell, by the number of moves left after it."""
    landings = {
        cell: {
            move: [(lake.at(cell).moved(slip).player, chance) for slip, chance in slips(move, intended_chance).items()]
            for move in MOVES
        }
        for cell in square(0, lake.size)
        if cell != lake.goal and cell not in lake.holes
    }
    best = {lake.goal: 1.0}
    tables = []
    for _ in range(horizon):
        table = {
            cell: {move: sum(chance * best.get(end, 0.0) for end, chance in ends) for move, ends in moves.items()}
            for cell, moves in landings.items()
        }
        best = {cell: _DISCOUNT * max(values.values()) for cell, values in table.items()} | {lake.goal: 1.0}
        tables.append(table)
    return tables
