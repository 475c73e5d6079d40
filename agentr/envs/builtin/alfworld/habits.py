"""Where things usually are, counted in training games. The expert searches by it, and generated games follow it."""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum

from agentr.envs.builtin.alfworld.game import Game, kind_of


class Tier(IntEnum):
    """How soon a kind of receptacle is searched for a kind of object. Finer tiers save only a tenth of a turn."""

    SEEN = 0  # such an object has lain there
    FITS = 1  # it can be put there
    UNLIKELY = 2


class Habits:
    """Every key is a kind, or a pair of kinds: the object's, then the receptacle's."""

    def __init__(self, games: Iterable[Game]) -> None:
        self.fits: set[tuple[str, str]] = set()
        self.targets = Counter[str]()  # of goals
        self._found = Counter[tuple[str, str]]()  # receptacles that held such an object
        self._offered = Counter[tuple[str, str]]()  # receptacles in a room with such an object
        self._finds = Counter[str]()  # in such receptacles, of any object
        self._turns = Counter[str]()  # what it takes to look into them, once for each object
        for game in games:
            self._count(game)

    def _count(self, game: Game) -> None:
        self.targets[game.goal.target] += 1
        self.fits |= {(fact[2], fact[1]) for fact in game.fixed if fact[0] == "cancontain"}
        holders = {(kind_of(fact[1]), fact[2]) for fact in game.start.facts if fact[0] == "inreceptacle"}
        self._found.update((thing, kind_of(receptacle)) for thing, receptacle in holders)
        self._finds.update(kind_of(receptacle) for _, receptacle in holders)
        things = {thing for thing, _ in holders}
        for receptacle in game.places:
            kind, has_door = kind_of(receptacle), ("openable", receptacle) in game.fixed
            self._offered.update((thing, kind) for thing in things)
            self._turns[kind] += len(things) * (1 + has_door)

    def chance(self, thing: str, receptacle: str) -> float:
        """Return the share of such receptacles that held such an object, in rooms that had one."""
        return self._found[thing, receptacle] / (self._offered[thing, receptacle] + 1)

    def tier(self, thing: str, receptacle: str) -> Tier:
        if self._found[thing, receptacle]:
            return Tier.SEEN
        return Tier.FITS if (thing, receptacle) in self.fits else Tier.UNLIKELY

    def rank(self, receptacle: str) -> tuple[float, str]:
        """Order the kinds of receptacle, the same for every object: those that give most for a turn come first."""
        return -self._finds[receptacle] / max(self._turns[receptacle], 1), receptacle
