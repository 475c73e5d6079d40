"""Mixing general chat data into agent rows. eta is the share of all rows that are agent rows."""

from collections.abc import Iterable
from itertools import cycle, islice
from typing import TypeVar

from agentr.seeds import rng_for

T = TypeVar("T")


def general_rows_needed(agent_rows: int, eta: float) -> int:
    return round(agent_rows * (1 - eta) / eta)


def draw(rows: Iterable[T], count: int, seed: int) -> list[T]:
    """Draw `count` rows evenly, in one pass. Rows repeat only if there are too few."""
    rng = rng_for(seed, "general data")
    kept: list[T] = []
    for index, row in enumerate(rows):
        if index < count:
            kept.append(row)
            continue
        slot = rng.randrange(index + 1)
        if slot < count:
            kept[slot] = row
    rng.shuffle(kept)
    return list(islice(cycle(kept), count))
