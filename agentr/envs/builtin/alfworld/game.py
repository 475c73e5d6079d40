"""A game as a value: its room, goal, wording and first state. Facts keep the PDDL's names, in lower case."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Fact = tuple[str, ...]  # such as ("inreceptacle", "mug 1", "shelf 2")


class Treatment(NamedTuple):
    """Something that an appliance does to the object in hand."""

    verb: str
    appliance: str
    adjective: str
    needs: str
    gives: str
    undoes: str = ""


TREATMENTS = {
    "clean": Treatment("clean", "sinkbasin", "clean", "cleanable", "isclean"),
    "heat": Treatment("heat", "microwave", "hot", "heatable", "ishot", "iscool"),
    "cool": Treatment("cool", "fridge", "cool", "coolable", "iscool", "ishot"),
}


class Goal(NamedTuple):
    """Put `amount` such objects in one receptacle of the kind `target`, or hold one by a lit lamp of that kind."""

    object: str
    target: str
    amount: int = 1
    treatment: Treatment | None = None
    lamp: bool = False


class Wording(NamedTuple):
    """What differs between ALFWorld's releases. The defaults are the older wording."""

    moves: bool = False  # `move X to Y`, in place of `put X in/on Y`
    names_arrival: bool = False  # `You arrive at shelf 1`, in place of `You arrive at loc 5`
    help: str = ""  # the answer to `help`, where there is such a command

    def put(self, thing: str, receptacle: str) -> str:
        return f"move {thing} to {receptacle}" if self.moves else f"put {thing} in/on {receptacle}"


class State(NamedTuple):
    place: str
    held: str  # empty if the hands are
    facts: frozenset[Fact]  # those that actions change


@dataclass(frozen=True)
class Game:
    sentence: str
    goal: Goal
    wording: Wording
    places: Mapping[str, str]  # each receptacle's place, in the order in which receptacles are listed
    objects: tuple[str, ...]  # in the order in which they are listed
    kinds: Mapping[str, str]  # the PDDL type of each receptacle and object
    fixed: frozenset[Fact]  # the facts that no action changes
    start: State

    @cached_property
    def wanted(self) -> list[str]:
        """The objects that the goal may be reached with."""
        treatment = self.goal.treatment
        objects = [thing for thing in self.objects if self.kinds[thing] == self.goal.object]
        return [thing for thing in objects if not treatment or (treatment.needs, thing) in self.fixed]

    @cached_property
    def targets(self) -> list[str]:
        """The receptacles, or the lamps, that the goal may be reached at."""
        names = self.objects if self.goal.lamp else self.places
        return [name for name in names if self.kinds.get(name) == self.goal.target]


def kind_of(name: str) -> str:
    """`shelf 2` is a `shelf`."""
    return name.rpartition(" ")[0]


def number_of(name: str) -> int:
    return int(name.rpartition(" ")[2])
