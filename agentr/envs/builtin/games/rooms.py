"""Sokoban's rooms. Each is made by pulling the boxes off their targets, so it can be solved."""

import random
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from agentr.envs.builtin.games.boards import MOVES, Cell, beside, offsets, places, quarter_turn, sentences, square, ways

_TURN_CHANCE = 0.35
_CARVING_STEPS_PER_SIDE = 3.4
_BRUSHES = (
    ((0, -1), (0, 0), (0, 1)),
    ((-1, 0), (0, 0), (1, 0)),
    ((0, -1), (0, 0), (1, 0)),
    ((0, 1), (0, 0), (1, 0)),
    ((0, -1), (0, 0), (1, -1), (1, 0)),
)
_Position = tuple[Cell, frozenset[Cell]]  # the player and the boxes


class Room(NamedTuple):
    size: int
    floor: frozenset[Cell]
    targets: frozenset[Cell]
    boxes: frozenset[Cell]
    player: Cell

    @property
    def solved(self) -> bool:
        return self.boxes == self.targets

    @property
    def lost(self) -> bool:
        return False  # a stuck box does not end the game

    @property
    def hopeless(self) -> bool:
        return not self.boxes <= _live_cells(self.floor, self.targets)

    def moved(self, move: str) -> "Room":
        ahead, boxes = beside(self.player, move), self.boxes
        if ahead not in self.floor:
            return self
        if ahead in boxes:
            beyond = beside(ahead, move)
            if beyond not in self.floor or beyond in boxes:
                return self
            boxes = boxes - {ahead} | {beyond}
        return Room(self.size, self.floor, self.targets, boxes, ahead)

    def rotated(self) -> "Room":
        floor, targets, boxes = (
            frozenset(quarter_turn(cell, self.size) for cell in cells)
            for cells in (self.floor, self.targets, self.boxes)
        )
        return Room(self.size, floor, targets, boxes, quarter_turn(self.player, self.size))

    def kind(self, cell: Cell) -> int:
        """Number the cell: wall, floor, target, box, box on a target, player, player on a target."""
        if cell not in self.floor:
            return 0
        on_target = cell in self.targets
        if cell == self.player:
            return 5 + on_target
        if cell in self.boxes:
            return 3 + on_target
        return 1 + on_target

    def coordinates(self) -> str:
        walls = places(set(square(1, self.size - 1)) - self.floor)
        return sentences(You=places([self.player]), Box=places(self.boxes), Target=places(self.targets), Walls=walls)

    def words(self) -> str:
        walls = ways(move for move in MOVES if beside(self.player, move) not in self.floor)
        return sentences(Box=offsets(self.boxes, self.player), Target=offsets(self.targets, self.player), Walls=walls)


@dataclass(frozen=True)
class Rooms:
    size: int
    boxes: int
    min_solution: int
    max_solution: int

    def draw(self, rng: random.Random) -> Room | None:
        floor = self._carve(rng)
        if len(floor) < self.boxes + 2:
            return None
        targets = frozenset(rng.sample(sorted(floor), self.boxes))
        distances, pulled = self._play_backwards(floor, targets)
        scores = {position: _displacement(position[1], targets) for position in pulled if not position[1] & targets}
        if not scores:
            return None
        best = max(scores.values())
        player, boxes = rng.choice([position for position, score in scores.items() if score == best])
        # Else the first move would always be a push.
        if rng.random() < (0.8 if best == 1 else 0.5):
            player = _wander(rng, player, floor - boxes)
        if distances.get((player, boxes), 0) < self.min_solution:
            return None
        return Room(self.size, floor, targets, boxes, player)

    def _carve(self, rng: random.Random) -> frozenset[Cell]:
        inside, moves = square(1, self.size - 1), list(MOVES)
        cell, move = rng.choice(inside), rng.choice(moves)
        carved: set[Cell] = set()
        for _ in range(int(_CARVING_STEPS_PER_SIDE * self.size)):
            if rng.random() < _TURN_CHANCE:
                move = rng.choice(moves)
            if (ahead := beside(cell, move)) in inside:
                cell = ahead
            carved.update((cell[0] + down, cell[1] + right) for down, right in rng.choice(_BRUSHES))
        return frozenset(carved.intersection(inside))

    def _play_backwards(
        self, floor: frozenset[Cell], targets: frozenset[Cell]
    ) -> tuple[dict[_Position, int], list[_Position]]:
        """Find the exact distance of each position within `max_solution` moves, and those first reached by a pull."""
        exits = {
            cell: [(beside(cell, move), beside(cell, move, -1)) for move in MOVES if beside(cell, move) in floor]
            for cell in floor
        }
        layer = [(cell, targets) for cell in sorted(floor - targets)]
        distances = dict.fromkeys(layer, 0)
        pulled = []
        for distance in range(1, self.max_solution + 1):
            previous, layer = layer, []
            for player, boxes in previous:
                for ahead, behind in exits[player]:
                    if ahead in boxes:
                        continue
                    for after in (boxes - {behind} | {player}, boxes) if behind in boxes else (boxes,):
                        if (position := (ahead, after)) not in distances:
                            distances[position] = distance
                            layer.append(position)
                            if after is not boxes:
                                pulled.append(position)
        return distances, pulled


@lru_cache(maxsize=256)
def _live_cells(floor: frozenset[Cell], targets: frozenset[Cell]) -> frozenset[Cell]:
    """Find the cells from which a lone box could be pushed onto a target."""
    live, waiting = set(targets), list(targets)
    while waiting:
        cell = waiting.pop()
        for move in MOVES:
            box, player = beside(cell, move), beside(cell, move, 2)
            if box in floor and player in floor and box not in live:
                live.add(box)
                waiting.append(box)
    return frozenset(live)


def _displacement(boxes: frozenset[Cell], targets: frozenset[Cell]) -> int:
    return sum(min(abs(box[0] - row) + abs(box[1] - column) for row, column in targets) for box in boxes)


def _wander(rng: random.Random, player: Cell, free: frozenset[Cell]) -> Cell:
    trail = [player]
    for _ in range(rng.randint(1, 3)):
        if onward := [cell for move in MOVES if (cell := beside(trail[-1], move)) in free and cell not in trail]:
            trail.append(rng.choice(onward))
    return trail[-1]
