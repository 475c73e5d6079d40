"""The endings of successful episodes, as patterns in which other names can be filled in.

A name is a word, with its number if it has one, that ends a clause of an observation: `mug 2` in "You see a mug 2, and
a pen 1." Its kind is the word alone. This is only a guess at what an action refers to, so a replay checks every use.
"""

import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from agentr.chat.turns import Turn
from agentr.revise.like_steps import verb
from agentr.revise.pairs import good_leaves
from agentr.search.tree import Tree

_WORD = re.compile(r"\b[^\W\d][\w-]{0,63}+(?: \d{1,9}\b)?+")
_NAME = re.compile(rf"{_WORD.pattern}(?=[,.;\n]| and |$)")
_MOST_PATTERNS = 512
Shown = Mapping[str, int]  # each name, with the step whose observation first showed it. The opening is step 0


def shown_in(first: str, turns: Iterable[Turn]) -> dict[str, int]:
    shown: dict[str, int] = {}
    for step, text in enumerate((first, *(turn.observation for turn in turns))):
        for name in _NAME.findall(text):
            shown.setdefault(name, step)
    return shown


def names_in(action: str, shown: Shown, step: int) -> list[str]:
    """List the names in a step's action that were shown before it. Its first word is a verb."""
    return [word for word in _WORD.findall(action)[1:] if shown.get(word, step) < step]


def renamed(action: str, names: Mapping[str, str]) -> str:
    return _WORD.sub(lambda word: names.get(word[0], word[0]), action)


def kind(name: str) -> str:
    return name.partition(" ")[0]


@dataclass(frozen=True)
class Pattern:
    """A success, split where it found the first thing that it went on to use."""

    task: str
    turns: Sequence[Turn]
    shown: Shown
    found_at: int  # the step that showed that thing. The ending follows it
    found: str

    @cached_property
    def names(self) -> list[list[str]]:
        """The names in each step's action."""
        return [names_in(turn.action or "", self.shown, step) for step, turn in enumerate(self.turns, 1)]

    @cached_property
    def verbs(self) -> tuple[str, ...]:
        """The verbs of its ending."""
        return tuple(map(verb, self.turns[self.found_at :]))

    @cached_property
    def moves(self) -> list[tuple[str, str]]:
        """Each of those verbs, with the one before it."""
        return list(pairwise(("", *self.verbs)))

    def is_looking(self, step: int) -> bool:
        """Tell whether a step of the ending shows something that a later one uses."""
        return any(self.shown[name] == step for names in self.names[step:] for name in names)


def pattern_of(tree: Tree, turns: Sequence[Turn]) -> Pattern | None:
    """None unless the episode used what it had found at once. One that passed it by is no model."""
    shown = shown_in(tree.opening.messages[-1].content, turns)
    for step, turn in enumerate(turns, 1):
        for name in names_in(turn.action or "", shown, step):
            if shown[name]:
                return Pattern(tree.task, turns, shown, step - 1, name) if shown[name] == step - 1 else None
    return None


class Patterns:
    """One environment's patterns: one from each task, up to 512."""

    def __init__(self) -> None:
        self._all: list[Pattern] = []
        self._uses = Counter[tuple[str, str]]()  # of each move
        self.looking_verbs: set[str] = set()  # those of the steps before an ending

    def add(self, tree: Tree, alpha: float) -> None:
        ends = good_leaves(tree, alpha)
        paths = ([turn for turn in end.turns() if turn.valid and turn.reaches_environment] for end in ends)
        pattern = next(filter(None, (pattern_of(tree, turns) for turns in paths)), None)
        if pattern and len(self._all) < _MOST_PATTERNS:
            self._all.append(pattern)
            self._uses.update(set(pattern.moves))
            self.looking_verbs.update(map(verb, pattern.turns[: pattern.found_at]))

    def drawn(self, rng: random.Random) -> list[Pattern]:
        """Shuffle them, with a rare move likelier to come early: the actor has had least practice at it."""
        return sorted(self._all, key=lambda each: rng.expovariate(1) * min(map(self._uses.__getitem__, each.moves)))
