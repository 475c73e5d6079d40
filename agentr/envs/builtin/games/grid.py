"""What Sokoban and FrozenLake share: their settings, views, instructions, demonstrations and planted mistakes.

The view `grid` has rows such as `# P X _ O #`, which SmolLM2's tokenizer reads as about a token for each cell.
`compact` has RAGEN's `#PX_O#`, in which a tokenizer merges neighbours. `coordinates` lists the positions. `words` says
where the goal lies, and names only the holes, edges and walls next to the player.

For `recovery`, the planted mistakes are two moves that bring a solution no nearer and leave one within reach. They
count towards `max_actions`. A task without such moves, or where a slip ends the episode, is left out and counted.

`expert()` gives a shortest solution from the present board, or `None` if the moves that are left allow none. On
slippery ice it gives only the next turn, chosen from the chances. In the bandit it names the better arm.
"""

import copy
import functools
import itertools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar, cast

from agentr.envs.builtin.games.boards import MOVES, Board, shortest_solution
from agentr.envs.builtin.games.game import SEPARATOR, SPLIT_SIZES, Game, either
from agentr.envs.builtin.games.layouts import Generator, Layouts, board_of, distinct_tasks, fills_every_split
from agentr.envs.options import as_list, check_split, one_of, whole
from agentr.seeds import rng_for, shuffled

B = TypeVar("B", bound=Board)
VIEWS = ("grid", "compact", "coordinates", "words")
LONGEST_SOLUTION = 20  # bounds the searches, which run on the event loop
_PAPER = {"view": "grid", "actions_per_turn": 5, "max_actions": 10, "max_turns": 5, "min_solution": 1}
_MAX_ACTIONS = 200


@dataclass(eq=False, kw_only=True)
class GridGame(Game, Generic[B]):
    """Sokoban and FrozenLake. Each cap may be 1 to 200.

    The fields are the options. One that is left at None takes the level's value, or else the paper's.

    Args:
        level: `easy` suits very small models. It has few distinct prompts, so its intervals are too narrow. A level is
            a set of defaults for the other options.
        view: The board is shown as a `grid`, `compact`, as `coordinates` or in `words`, or in a list of these ways. The
            standard level has `grid`, and the easy one `words`.
        actions_per_turn: A reply may hold this many moves: 5 on the standard level, and 1 on the easy one.
        max_actions: An episode may hold this many moves, by default 10.
        max_turns: An episode may have this many turns: 5 on the standard level, and 3 on the easy one.
        min_solution: The shortest solution, ignoring slips, has at least this many moves.
        max_solution: It has at most this many, up to 20: all that the caps allow on the standard level, and 2 on the
            easy one.
        demonstrate: `format` gives random moves in place of a `solution`, and the warm start keeps them even when they
            fail.
    """

    levels: ClassVar[Mapping[str, Mapping[str, Any]]]
    level: str = "standard"
    min_solution: int | None = None
    max_solution: int | None = None
    view: str | list[str] | None = None
    symbols: str = "standard"
    actions_per_turn: int | None = None
    max_actions: int | None = None
    max_turns: int | None = None
    format_penalty: float = 0.1
    demonstrate: str = "solution"

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        settings = {**_PAPER, **self.levels[one_of("level", self.level, self.levels)], **given}
        per_turn = whole("actions_per_turn", settings["actions_per_turn"], 1, _MAX_ACTIONS)
        per_episode = whole("max_actions", settings["max_actions"], 1, _MAX_ACTIONS)
        self.max_turns = self._turns = whole("max_turns", settings["max_turns"], 1, _MAX_ACTIONS)
        Game.__init__(self, per_turn, per_episode, self.format_penalty)
        self.format_demonstrations = one_of("demonstrate", self.demonstrate, ("solution", "format")) == "format"
        views = as_list(settings["view"] or [settings["view"]])  # an empty list is refused as a view
        self._views = list(dict.fromkeys(one_of("view", view, VIEWS) for view in views))
        self._horizon = min(per_episode, per_turn * self._turns)
        longest = settings.get("max_solution", min(self._horizon, LONGEST_SOLUTION))
        self._max_solution = whole("max_solution", longest, 1, LONGEST_SOLUTION)
        if self._max_solution > self._horizon:
            raise ValueError(
                f"max_solution is {self._max_solution}, but max_actions, max_turns and actions_per_turn allow only "
                f"{self._horizon} moves. Lower it, or raise those."
            )
        self._min_solution = whole("min_solution", settings["min_solution"], 1, self._max_solution)
        self._configure(settings)

    @abstractmethod
    def _configure(self, settings: Mapping[str, Any]) -> None:
        """Check the game's own options, and call `_read_symbols` and `_set_up`."""

    @abstractmethod
    def _best_turn(self, turns_left: int) -> list[str]:
        """Choose the moves that a demonstration makes from here."""

    def _risk(self, board: B, move: str) -> bool:
        """Whether chance could make this move end the game."""
        return False

    def _read_symbols(self, named: Mapping[str, str], meanings: Sequence[str]) -> list[str]:
        """Read `symbols`, which is a set's name or a character for each meaning. Returns the entries of a legend."""
        symbols = named.get(str(self.symbols).strip().lower(), self.symbols)
        visible = isinstance(symbols, str) and symbols.isprintable() and " " not in symbols
        if not visible or not len(symbols) == len(set(symbols)) == len(meanings):
            raise ValueError(
                f"symbols must be {' or '.join(named)}, or {len(meanings)} different visible characters for "
                f"{', '.join(meanings)}; not {symbols!r}."
            )
        self._symbols = symbols
        return [f"{symbol} {meaning}" for symbol, meaning in zip(symbols, meanings, strict=True)]

    def _set_up(self, generator: Generator, aim: str, legend: Sequence[str], coordinates: str) -> None:
        self._layouts = Layouts(generator, by_words=self._views == ["words"])
        if not fills_every_split(self._layouts):
            raise ValueError(
                "these settings give too few different boards to fill three splits. Change size or view, or widen "
                f"the range from min_solution ({self._min_solution}) to max_solution ({self._max_solution})."
            )
        parts = [aim]
        if {"grid", "compact"} & set(self._views):
            parts.append(f"Map: {', '.join(legend)}.")
        if "coordinates" in self._views:
            parts.append(f"Places are (row,column), from (0,0) at the top left. {coordinates}")
        parts.append(f"Reply with Action: {either(list(MOVES))}.")
        if self._actions_per_turn > 1:
            parts.append(f"Join up to {self._actions_per_turn} with {SEPARATOR}. You have {self._max_actions} moves.")
        self.instructions = " ".join(parts)

    def tasks(self, split: str) -> list[str]:
        check_split(split, SPLIT_SIZES)
        if split == "train":
            return super().tasks(split)
        return list(distinct_tasks(self._layouts, split))

    def outcome(self) -> float:
        return float(self._board.solved)

    def demonstration(self) -> list[str]:
        """Play the task out on a copy, which meets the same noise. Each turn is chosen before its noise is drawn."""
        game = copy.copy(self)
        game._noise, game._counts = copy.copy(self._noise), self._counts.copy()
        rng = rng_for("format", str(self._task))
        turns = []
        for turns_left in range(self._turns, 0, -1):
            if self.format_demonstrations:
                moves = rng.choices(list(MOVES), k=rng.randint(1, min(self._actions_per_turn, game._moves_left())))
            else:
                moves = game._best_turn(turns_left)
            turns.append(f" {SEPARATOR} ".join(moves))
            if game.step(turns[-1]).done:
                break
        return turns

    def expert(self) -> list[str] | None:
        """Give a shortest solution within the moves that are left. The turn cap is the caller's to keep."""
        moves = shortest_solution(self._board, self._moves_left())
        if moves is None:
            return None
        size = self._actions_per_turn
        return [f" {SEPARATOR} ".join(moves[start : start + size]) for start in range(0, len(moves), size)]

    def wrong_actions(self) -> list[str]:
        """Find two moves that bring a solution no nearer, and leave one within the moves that remain. Or none."""
        start = self._board
        nearest = len(shortest_solution(start, self._max_solution) or [])
        limit = min(self._horizon, self._max_actions - 2, nearest + 2)
        solve = functools.cache(shortest_solution)  # many pairs pass through the same boards
        harm: dict[tuple[str, ...], tuple[int, int]] = {}
        for pair in shuffled(itertools.product(MOVES, repeat=2), "wrong", str(self._task)):
            board, distance, risks = start, nearest, 0
            for move in pair:
                risks += self._risk(board, move)
                board = board.moved(move)
                solution = solve(board, limit)
                if solution is None or len(solution) < distance:
                    break
                distance = len(solution)
            else:
                harm[pair] = (-risks, distance)
                if not risks and distance == limit:
                    break  # no pair does better
        return list(max(harm, key=harm.__getitem__, default=()))

    def _moves_left(self) -> int:
        return self._max_actions - self._counts["actions"]

    def _start(self) -> None:
        self._board: B = cast(B, board_of(self._layouts, self._task))

    def _actions(self) -> Sequence[str]:
        return list(MOVES)

    def _view(self) -> str:
        return "\n".join(map(self._shown_as, self._views))

    def _shown_as(self, view: str) -> str:
        board = self._board
        if view == "words":
            return board.words()
        if view == "coordinates":
            return board.coordinates()
        gap = " " if view == "grid" else ""  # without it, a tokenizer merges neighbouring cells
        span = range(board.size)
        return "\n".join(gap.join(self._symbols[board.kind((row, column))] for column in span) for row in span)
