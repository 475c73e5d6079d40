"""What is measured on an actor's episodes, as pure functions.

For the measures of reflection, a wrong step is a refused or planted one or, in TextCraft, one that is of no use for the
goal. They count all three kinds of episode. A real failure is cut at a step that the task alone draws. Outside a run,
the starting actor is the base model.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from agentr.chat.messages import Conversation
from agentr.chat.turns import Turn
from agentr.types import Ending

LOOP_LENGTHS = range(1, 6)
Z_95 = 1.959964


@dataclass(frozen=True)
class Played:
    """An episode in evaluation. Its first `given` turns were put in the actor's mouth."""

    actions: list[str | None]
    kinds: list[str]  # of each turn: right, wrong (legal, but of no use), refused or reflection
    given: int
    outcome: float
    ending: Ending
    tokens: int
    measures: dict[str, float]
    conversation: Conversation | None = None


def kind_of(turn: Turn, useless: bool = False) -> str:
    return "reflection" if turn.reflection else "refused" if not turn.valid else "wrong" if useless else "right"


def wilson_interval(mean: float, count: int) -> list[float]:
    """95%. It is conservative for partial outcomes, whose variance is below that of wins and losses."""
    shrink = 1 + Z_95**2 / count
    centre = (mean + Z_95**2 / (2 * count)) / shrink
    half = Z_95 * math.sqrt(mean * (1 - mean) / count + Z_95**2 / (4 * count**2)) / shrink
    return [min(mean, max(0.0, centre - half)), max(mean, min(1.0, centre + half))]


def mean_or_none(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def means_by_name(measures: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each name's mean, over the episodes that have it."""
    values: dict[str, list[float]] = defaultdict(list)
    for own in measures:
        for name, value in own.items():
            values[name].append(value)
    return {name: fmean(listed) for name, listed in values.items()}


def estimate(outcomes: Sequence[float]) -> tuple[float | None, list[float] | None]:
    return (fmean(outcomes), wilson_interval(fmean(outcomes), len(outcomes))) if outcomes else (None, None)


def longest_loop(actions: Sequence[str | None], length: int) -> int:
    """The most times that some block of `length` actions occurs back to back; 0 if there are too few actions."""
    if len(actions) < length:
        return 0
    plain = [" ".join((action or "").lower().split()) for action in actions]
    longest = run = 0
    for earlier, later in zip(plain, plain[length:], strict=False):
        run = run + 1 if earlier == later else 0
        longest = max(longest, run)
    return 1 + longest // length


def reflection_rates(episodes: Iterable[Played]) -> dict[str, float | None]:
    """How often the actor's own next turn is a reflection."""
    reflected: dict[bool, list[bool]] = {True: [], False: []}
    for episode in episodes:
        for index in range(max(1, episode.given), len(episode.kinds)):
            if (before := episode.kinds[index - 1]) != "reflection":
                reflected[before == "right"].append(episode.kinds[index] == "reflection")
    return {
        "reflects_after_wrong": mean_or_none(reflected[False]),
        "reflects_after_right": mean_or_none(reflected[True]),
    }


def behaviour(plain: Sequence[Played]) -> dict[str, Any]:
    """Of episodes played from the start."""
    failed = [episode for episode in plain if episode.outcome < 1]
    solved = len(plain) - len(failed)
    return {
        "invalid_share": mean_or_none(kind == "refused" for episode in plain for kind in episode.kinds),
        "loops": [fmean(longest_loop(each.actions, n) for each in failed) for n in LOOP_LENGTHS] if failed else None,
        "tokens_per_solved": sum(episode.tokens for episode in plain) / solved if solved else None,
        "measures": means_by_name(episode.measures for episode in plain),
    }
