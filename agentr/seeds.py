"""Named seeds: a draw's seed comes from its place in the run, never from timing or a global generator."""

import random
from collections.abc import Iterable
from hashlib import blake2b
from typing import TypeVar

T = TypeVar("T")


def digest(*place: object) -> str:
    """A short, stable name for plain values (strings, numbers, and lists, tuples or dicts of them)."""
    return blake2b(ascii(place).encode(), digest_size=8).hexdigest()


def derive_seed(*place: object) -> int:
    """A seed of 31 bits, which every server and environment accepts."""
    return int(digest(*place), 16) >> 33


def share_of(*place: object) -> float:
    """Place a value evenly between 0 and 1, so that whether it is in a share depends on nothing else."""
    return int(digest(*place), 16) / 2**64


def rng_for(*place: object) -> random.Random:
    return random.Random(int(digest(*place), 16))


def shuffled(items: Iterable[T], *place: object) -> list[T]:
    result = list(items)
    rng_for(*place).shuffle(result)
    return result
