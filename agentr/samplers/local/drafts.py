"""Prompt-lookup drafts: a reply is guessed to go on as its last tokens did earlier in the conversation.

A draft only decides which logits a pass computes ahead. Tokens are drawn as ever, so the distribution is the same.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_MATCHES = (12, 6, 3, 2, 1)  # how many of the last tokens must have occurred before, the surest first
_LONGEST = 12
_MOST_PAIRS = 100_000


class Guess(NamedTuple):
    token: int
    after: int  # the token before it
    matched: int  # how many tokens before it are the same as in its source


def as_text(ids: Sequence[int]) -> str:
    """Give each token one character, so that `str.rfind` can search them."""
    return "".join(map(chr, ids))


def look_up(text: str) -> list[Guess]:
    """Guess the next tokens from the latest place that has the longest match."""
    for length in _MATCHES:
        place = text.rfind(text[-length:], 0, -1)
        if place >= 0 and length <= len(text):
            source = list(map(ord, text[place + length - 1 : place + length + _LONGEST]))
            return [Guess(token, source[at], min(length + at, _LONGEST)) for at, token in enumerate(source[1:])]
    return []


class Record:
    """How often guesses were right: for each pair of tokens, and for each length of the match."""

    def __init__(self) -> None:
        self._tried = Counter[int | Guess]()
        self._right = Counter[int | Guess]()

    def add(self, guesses: Sequence[Guess], drawn: Sequence[int]) -> None:
        if len(self._tried) > _MOST_PAIRS:
            self._tried, self._right = Counter(), Counter()
        for guess, token in zip(guesses, drawn, strict=False):
            self._tried.update((guess.matched, guess))
            if token != guess.token:
                return
            self._right.update((guess.matched, guess))

    def draft(self, guesses: Sequence[Guess], least_chance: float) -> list[int]:
        """Keep the first guesses, for as long as all of them are right with at least this chance."""
        tokens, chance = [], 1.0
        for guess in guesses:
            usual = self._right[guess.matched] / (self._tried[guess.matched] + 2)
            chance *= (self._right[guess] + usual) / (self._tried[guess] + 1)
            if chance < least_chance:
                break
            tokens.append(guess.token)
        return tokens
