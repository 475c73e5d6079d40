"""What an iteration's successes have in common: ways to look around, and endings that can take other names.

A name is a word, with its number if it has one, that ends a clause of an observation: `mug 2` in "You see a mug 2, and
a pen 1." Its kind is the word alone. A thing is a name that the opening did not show, so that it had to be found.
All this only guesses what an action refers to, and a replay checks every use.
"""

import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from agentr.chat.turns import Turn
from agentr.revise.like_steps import verb
from agentr.revise.pairs import good_leaves
from agentr.revise.relabelling import accepted
from agentr.search.tree import Tree

_WORD = re.compile(r"\b[^\W\d][\w-]{0,63}+(?: \d{1,9}\b)?+")
_NAME = re.compile(rf"{_WORD.pattern}(?=[,.;\n]| and |$)")
_MOST_DRAWN = 512  # endings for one task, so that its cost does not grow with the run
_PLACE = "\0"
_WAYS_TO_LOOK = 3
Shown = dict[str, int]  # each name, with the step whose observation first showed it. The opening is step 0


def shown_in(first: str, turns: Iterable[Turn] = ()) -> dict[str, int]:
    shown: dict[str, int] = {}
    for step, text in enumerate((first, *(turn.observation for turn in turns))):
        for name in _NAME.findall(text):
            shown.setdefault(name, step)
    return shown


def words_of(action: str | None) -> list[str]:
    """List the words after an action's verb."""
    return _WORD.findall(action or "")[1:]


def given_in(action: str | None, shown: Shown) -> list[str]:
    """List an action's names that the opening showed."""
    return [word for word in words_of(action) if shown.get(word) == 0]


def renamed(action: str, names: Mapping[str, str]) -> str:
    return _WORD.sub(lambda word: names.get(word[0], word[0]), action)


def kind(name: str) -> str:
    return name.partition(" ")[0]


class Move(NamedTuple):
    action: str
    verb: str
    given: list[str]  # its names from the opening
    handles: bool  # whether it names a thing
    thing: str = ""  # one that it is the first to use
    place: Sequence[str] = ()  # the names in the action that showed that thing


class Ending(NamedTuple):
    """A success from its first use of a thing on, without the steps that only led to a thing."""

    task: str
    moves: Sequence[Move]

    @property
    def verbs(self) -> tuple[str, ...]:
        return tuple(move.verb for move in self.moves)

    @property
    def target(self) -> list[str]:
        """The name that it ends at, if any. A graft puts another in its place."""
        last = self.moves[-1]
        return [name for name in last.given if name not in last.place][-1:]

    @property
    def works_at_its_target(self) -> bool:
        """Whether a thing is also treated there, like an egg heated and left in an oven. No other name would fit."""
        handling = (move for move in self.moves if move.handles and move.verb != self.moves[-1].verb)
        return any(name in move.given and name not in move.place for move in handling for name in self.target)


def _split(first: str, turns: Sequence[Turn]) -> tuple[Sequence[Turn], list[Move]]:
    """Return the steps before the first use of a thing, and the moves from there."""
    shown, used = shown_in(first, turns), set[str]()
    moves, since_a_thing, before = list[Move](), list[Move](), turns
    for step, turn in enumerate(turns, 1):
        things = [word for word in words_of(turn.action) if 0 < shown.get(word, 0) < step]
        move = Move(turn.action or "", verb(turn), given_in(turn.action, shown), bool(things))
        if new := [thing for thing in things if thing not in used]:
            before = before if moves else turns[: step - 1]
            moves.append(move._replace(thing=new[0], place=given_in(turns[shown[new[0]] - 1].action, shown)))
        elif things:
            moves += [*since_a_thing, move]
        since_a_thing = [] if things else [*since_a_thing, move]
        used.update(things)
    return before, moves and moves + since_a_thing


class Patterns:
    """One environment's successes. A task gives its best one."""

    def __init__(self) -> None:
        self.endings: list[Ending] = []
        self._uses = Counter[str | tuple[str, str]]()  # the endings with a verb, or with one after another
        self._looks = Counter[str]()  # the successes that began with such an action, written with _PLACE
        self._places = Counter[str]()  # those that looked at such a kind
        self._listed = Counter[str]()  # and those whose opening had one

    def add(self, tree: Tree, alpha: float) -> None:
        for end in good_leaves(tree, alpha)[:1]:
            first = tree.opening.messages[-1].content
            before, moves = _split(first, accepted(end.turns()))
            if moves and not (ending := Ending(tree.task, moves)).works_at_its_target:
                self.endings.append(ending)
                self._uses.update({*ending.verbs, *pairwise(ending.verbs)})
                opening = shown_in(first)
                looks = [look for turn in before if (look := _as_look(turn, opening))]
                self._looks.update(list(dict.fromkeys(form for form, _ in looks)))
                self._places.update({kind(place) for _, place in looks})
                self._listed.update(set(map(kind, opening)))

    def drawn_endings(self, rng: random.Random) -> list[Ending]:
        """Shuffle them. Rare verbs, or a rare order, make one likely to come early: the actor needs that practice."""

        def commonness(ending: Ending) -> int:
            uses = self._uses.__getitem__
            return min(map(uses, ending.verbs)) * min(map(uses, pairwise(ending.verbs)), default=1)

        drawn = rng.sample(self.endings, _MOST_DRAWN) if len(self.endings) > _MOST_DRAWN else self.endings
        return sorted(drawn, key=lambda ending: rng.expovariate(1) * commonness(ending))

    def looks(self, opening: Shown) -> list[list[str]]:
        """List each place's actions of looking, a kind of place at a time, in one order for all tasks.

        A model can learn a fixed order, where it cannot remember what it has seen. Kinds come first that successes
        most often looked at where they could, and each kind's names come as the opening lists them.
        """
        forms = [form for form, _ in self._looks.most_common(_WAYS_TO_LOOK)]
        share = {place: count / self._listed[place] for place, count in self._places.items()}
        places = [name for name in opening if kind(name) in share]
        places.sort(key=lambda name: (-share[kind(name)], kind(name)))
        return [[form.replace(_PLACE, place) for form in forms] for place in places]


def _as_look(turn: Turn, opening: Shown) -> tuple[str, str] | None:
    """Split an action that has one name from the opening into its form and that name."""
    given = given_in(turn.action, opening)
    return (renamed(turn.action or "", {given[0]: _PLACE}), given[0]) if len(given) == 1 else None
