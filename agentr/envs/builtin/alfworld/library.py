"""All the games of one folder, real and generated. Instances of the environment share it."""

import re
from functools import cache, cached_property, lru_cache
from pathlib import Path

from agentr.envs.builtin.alfworld.files import find_games, room_of
from agentr.envs.builtin.alfworld.game import Game
from agentr.envs.builtin.alfworld.generated import generate
from agentr.envs.builtin.alfworld.habits import Habits
from agentr.envs.builtin.alfworld.other_goals import under_goal
from agentr.seeds import rng_for, shuffled

MAX_TURNS = 50
GENERATED = "generated/"
OTHER_GOAL = "#"
_GENERATED_ID = re.compile(rf"{GENERATED}(0|[1-9][0-9]{{0,8}})")
_GAMES_COUNTED = 400  # more would slow the start and hardly change the habits
_GAMES_KEPT = 1024
_ROOMS_TRIED = 20


class Library:
    def __init__(self, folder: Path) -> None:
        self.splits = find_games(folder)
        self._training = self.splits["train"]
        self._real = {id: game for games in self.splits.values() for id, game in games.items()}
        self._generated = lru_cache(_GAMES_KEPT)(self._generate)

    def has(self, id: str) -> bool:
        own, _, goal = id.partition(OTHER_GOAL)
        if not (own in self._real or (self._training and _GENERATED_ID.fullmatch(own))):
            return False
        return own == id or under_goal(self.game(own), own, goal) is not None

    def game(self, id: str) -> Game:
        own, _, goal = id.partition(OTHER_GOAL)
        if goal and (game := under_goal(self.game(own), own, goal)):
            return game
        return self._real[id]() if id in self._real else self._generated(id)

    @cached_property
    def habits(self) -> Habits:
        return Habits(self._training[id]() for id in shuffled(self._training, "habits")[:_GAMES_COUNTED])

    def _generate(self, id: str) -> Game:
        rng, ids = rng_for("alfworld", id), list(self._training)
        for base in rng.choices(ids, k=_ROOMS_TRIED):
            other = rng.choice([other for other in ids if _room_type(other) == _room_type(base)])
            if game := generate(self._training[base](), self._training[other](), self.habits, rng, MAX_TURNS):
                return game
        raise ValueError(f"no game can be generated from these {len(ids)} training games. Set generated to 0.")


@cache
def open_library(folder: Path) -> Library:
    return Library(folder)


def _room_type(id: str) -> str:
    """Kitchens are numbered below 100, living rooms from 200, bedrooms from 300 and bathrooms from 400."""
    return room_of(id)[:-2]
