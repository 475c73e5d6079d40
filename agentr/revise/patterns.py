"""What an iteration's episodes have in common: ways of looking around, and endings that other names can be filled into.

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
from agentr.search.tree import Tree

_WORD = re.compile(r"\b[^\W\d][\w-]{0,63}+(?: \d{1,9}\b)?+")
_NAME = re.compile(rf"{_WORD.pattern}(?=[,.;\n]| and |$)")
_MOST_KEPT = 512
_USUAL = 0.1  # of the successes
Shown = Mapping[str, int]  # each name, with the step whose observation first showed it. The opening is step 0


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
    thing: str = ""  # one that it is the first to use
    place: Sequence[str] = ()  # the names in the action that showed that thing


class Ending(NamedTuple):
    """A success from its first use of a thing on, without the steps that only led to a thing."""

    task: str
    moves: Sequence[Move]

    @property
    def verbs(self) -> tuple[str, ...]:
        return tuple(move.verb for move in self.moves)


def _split(first: str, turns: Sequence[Turn]) -> tuple[Sequence[Turn], list[Move]]:
    """Return the steps before the first use of a thing, and the moves from there."""
    shown, used = shown_in(first, turns), set[str]()
    moves, since_a_thing, before = list[Move](), list[Move](), turns
    for step, turn in enumerate(turns, 1):
        things = [word for word in words_of(turn.action) if 0 < shown.get(word, 0) < step]
        move = Move(turn.action or "", verb(turn), given_in(turn.action, shown))
        if new := [thing for thing in things if thing not in used]:
            before = before if moves else turns[: step - 1]
            moves.append(move._replace(thing=new[0], place=given_in(turns[shown[new[0]] - 1].action, shown)))
        elif things:
            moves += [*since_a_thing, move]
        since_a_thing = [] if things else [*since_a_thing, move]
        used.update(things)
    return before, moves and moves + since_a_thing


class Patterns:
    """One environment's endings and walks. A task gives one of each, and the first 512 are kept."""

    def __init__(self) -> None:
        self.endings: list[Ending] = []
        self._walks: list[list[tuple[str, str]]] = []  # verbs and actions
        self._uses = Counter[str | tuple[str, str]]()  # the endings with a verb, or with one after another
        self._verbs_before = Counter[str]()

    def add(self, tree: Tree, alpha: float) -> None:
        if len(self._walks) < _MOST_KEPT:
            self._walks.append([(verb(turn), turn.action or "") for turn in _taken(tree.nodes[-1].turns())])
        for end in good_leaves(tree, alpha)[:1] if len(self.endings) < _MOST_KEPT else ():
            before, moves = _split(tree.opening.messages[-1].content, _taken(end.turns()))
            if moves:
                self.endings.append(ending := Ending(tree.task, moves))
                self._uses.update({*ending.verbs, *pairwise(ending.verbs)})
                self._verbs_before.update(set(map(verb, before)))

    def drawn_endings(self, rng: random.Random) -> list[Ending]:
        """Shuffle them. Rare verbs, or a rare order, make one likely to come early: the actor needs that practice."""

        def commonness(ending: Ending) -> int:
            uses = self._uses.__getitem__
            return min(map(uses, ending.verbs)) * min(map(uses, pairwise(ending.verbs)), default=1)

        return sorted(self.endings, key=lambda ending: rng.expovariate(1) * commonness(ending))

    def looks(self, own: Sequence[Turn], opening: Shown, rng: random.Random) -> list[str]:
        """List an episode's actions of looking around, each once, and then those of others that fit its opening."""
        usual = {name for name, count in self._verbs_before.items() if count >= _USUAL * len(self.endings)}
        walks = [[(verb(turn), turn.action or "") for turn in own], *rng.sample(self._walks, len(self._walks))]
        actions = dict.fromkeys(action for walk in walks for its_verb, action in walk if its_verb in usual)
        return [action for action in actions if given_in(action, opening)]


def _taken(turns: Iterable[Turn]) -> list[Turn]:
    return [turn for turn in turns if turn.valid and turn.reaches_environment]
