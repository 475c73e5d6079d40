"""A board is one position of a grid game, as plain data: how it moves, its shortest solution, and its words."""

from collections.abc import Iterable
from typing import Protocol, Self

Cell = tuple[int, int]  # row, column
MOVES = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}


class Board(Protocol):
    def __hash__(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def solved(self) -> bool: ...

    @property
    def lost(self) -> bool: ...

    @property
    def hopeless(self) -> bool:
        """True only where no moves can solve it. Searches go no further from there."""

    def moved(self, move: str) -> Self: ...

    def rotated(self) -> Self: ...

    def kind(self, cell: Cell) -> int:
        """The cell's place in the game's list of symbols."""

    def coordinates(self) -> str:
        """The whole board."""

    def words(self) -> str:
        """What matters most, as seen from the player."""


def beside(cell: Cell, move: str, distance: int = 1) -> Cell:
    down, right = MOVES[move]
    return cell[0] + down * distance, cell[1] + right * distance


def quarter_turn(cell: Cell, size: int) -> Cell:
    return cell[1], size - 1 - cell[0]


def square(low: int, high: int) -> list[Cell]:
    return [(row, column) for row in range(low, high) for column in range(low, high)]


def shortest_solution(board: Board, limit: int) -> list[str] | None:
    """Search breadth first. Returns None if the board is lost, or takes more than `limit` moves."""
    if board.lost:
        return None
    if board.solved:
        return []
    seen = {board}
    layer: list[tuple[Board, list[str]]] = [(board, [])]
    for _ in range(limit):
        previous, layer = layer, []
        for position, path in previous:
            for move in MOVES:
                if (after := position.moved(move)).solved:
                    return [*path, move]
                if after not in seen and not after.hopeless:
                    seen.add(after)
                    layer.append((after, [*path, move]))
    return None


def offsets(cells: Iterable[Cell], origin: Cell) -> str:
    """Describe the cells as seen from `origin`, such as `1 up, 2 left; 3 down`."""
    described = []
    for row, column in sorted(cells):
        down, right = row - origin[0], column - origin[1]
        parts = [(down, "down"), (-down, "up"), (right, "right"), (-right, "left")]
        described.append(", ".join(f"{count} {way}" for count, way in parts if count > 0) or "here")
    return "; ".join(described)


def ways(moves: Iterable[str]) -> str:
    return ", ".join(moves).lower()


def places(cells: Iterable[Cell]) -> str:
    return " ".join(f"({row},{column})" for row, column in sorted(cells))


def sentences(**facts: str) -> str:
    return " ".join(f"{name}: {fact}." for name, fact in facts.items() if fact)
