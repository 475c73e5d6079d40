"""Ways from where an episode has got to, back onto the gold path. They are guesses, which the caller tries out."""

import re
from collections.abc import Iterator

from agentr.types import Step

History = list[tuple[str, Step]]
_START = re.compile(r"is called the ([\w ]+)\.")
_MOVE = re.compile(r"You move (?:through the door )?to the ([\w ]+)\.\s*")
_MENU = "Ambiguous request: Please"


def ways_on(opening: str, history: History, gold: History) -> Iterator[list[str]]:
    """Yield the part of the gold path that is not yet done, then all of it, in case a step has been undone."""
    done = 0
    for action, step in history:
        if done < len(gold) and step.valid and action.strip().lower() == gold[done][0].lower():
            done += 1
    openers: list[list[str]] = [[]]
    if history and history[-1][1].observation.startswith(_MENU):
        # Anything but a number closes a menu, so the second way gives up a turn where the first entry does harm.
        openers += [["0"], ["look around"]]
    for start in dict.fromkeys((done, 0)):
        back = _walk_back(_rooms(opening, history), _rooms(opening, gold[:start])[-1])
        for opener in openers:
            yield [*opener, *back, *(action for action, _ in gold[start:])]


def _rooms(opening: str, played: History) -> list[str]:
    """List the rooms in the order of their visits."""
    first = _START.search(opening)
    moves = (_MOVE.fullmatch(step.observation) for _, step in played)
    return [first[1] if first else "", *(move[1] for move in moves if move)]


def _walk_back(visited: list[str], room: str) -> list[str]:
    """Retrace the visits as far as `room`, without their loops."""
    route: list[str] = []
    for place in reversed(visited):
        if place in route:
            del route[route.index(place) :]
        route.append(place)
        if place == room:
            break
    return [action for place in route[1:] for action in (f"open door to {place}", f"go to {place}")]
