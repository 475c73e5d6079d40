"""How far the work has come. Any layer can report it, and it costs nothing while no progress bar listens."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol


class Listener(Protocol):
    def advance(self, amount: float) -> None: ...

    def replied(self, tokens: int) -> None: ...


@dataclass(slots=True)
class _Part:
    whole: Listener
    weight: float
    left: float = 1.0

    def advance(self, amount: float) -> None:
        amount = min(amount, self.left)
        self.left -= amount
        self.whole.advance(amount * self.weight)

    def replied(self, tokens: int) -> None:
        self.whole.replied(tokens)


_current: ContextVar[Listener | None] = ContextVar("activity", default=None)


@contextmanager
def part(weight: float, of: Listener | None = None) -> Iterator[None]:
    """The block is this share of the work around it, or of `of`. It counts in full once it ends."""
    whole = of or _current.get()
    own = _Part(whole, weight) if whole else None
    token = _current.set(own)
    try:
        yield
    finally:
        _current.reset(token)
    if own:
        own.advance(1.0)


def advance(share: float) -> None:
    """Another share of the current part is done."""
    if listener := _current.get():
        listener.advance(share)


def replied(tokens: int) -> None:
    if listener := _current.get():
        listener.replied(tokens)
