"""From a task id to its board, so that no first observation is in two splits.

Validation and test list each board once, so they hold fewer tasks than they have ids; training boards may repeat.
Settings that give too few boards for three splits are refused.

With `words` as the only view, the splits are by description, with a board's four rotations kept together. So its tasks
differ from those of the other views, and its test split holds few distinct prompts: read its score's interval as too
narrow.
"""

import logging
import random
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

from agentr.envs.builtin.games.boards import Board
from agentr.envs.builtin.games.game import SPLIT_SIZES, TaskId
from agentr.seeds import derive_seed, rng_for

log = logging.getLogger(__name__)
_SHARES = ("train",) * 7 + ("validation",) + ("test",) * 2
_TRIAL_DRAWS = 2000
_TRIAL_BOARDS = 5
_MAX_DRAWS = 100_000  # far beyond need, once the trial has passed


class Generator(Protocol):
    """Hashable, since what it draws is cached."""

    def draw(self, rng: random.Random) -> Board | None:
        """Draw a board, or return None for an attempt that fails."""


@dataclass(frozen=True)
class Layouts:
    generator: Generator
    by_words: bool  # the actor sees only words, in which different boards can read alike

    def split_of(self, board: Board) -> str:
        content = board.coordinates()
        if self.by_words:
            # Descriptions are few. Keeping a board's rotations together keeps the four moves equally useful.
            rotations = [board]
            for _ in range(3):
                rotations.append(rotations[-1].rotated())
            content = min(rotation.words() for rotation in rotations)
        return _SHARES[derive_seed("split", content) % len(_SHARES)]


@lru_cache(maxsize=64)
def fills_every_split(layouts: Layouts) -> bool:
    rng = rng_for("trial")
    found: Counter[str] = Counter()
    for _ in range(_TRIAL_DRAWS):
        if board := layouts.generator.draw(rng):
            found[layouts.split_of(board)] += 1
            if all(found[split] >= _TRIAL_BOARDS for split in SPLIT_SIZES):
                return True
    return False


@lru_cache(maxsize=16384)
def board_of(layouts: Layouts, task: TaskId) -> Board:
    rng = rng_for("layout", str(task))
    for _ in range(_MAX_DRAWS):
        if (board := layouts.generator.draw(rng)) and layouts.split_of(board) == task.split:
            return board
    raise ValueError(f"no board was found for {task}. Widen the range from min_solution to max_solution.")


@lru_cache(maxsize=64)
def distinct_tasks(layouts: Layouts, split: str) -> tuple[str, ...]:
    """List the first id of each board. A repeat would make a score's interval look narrower than it is."""
    first: dict[Board, str] = {}
    for index in range(SPLIT_SIZES[split]):
        task = TaskId(split, index)
        first.setdefault(board_of(layouts, task), str(task))
    if repeats := SPLIT_SIZES[split] - len(first):
        log.info("%d %s tasks repeat a board and are left out; %d remain.", repeats, split, len(first))
    return tuple(first.values())
