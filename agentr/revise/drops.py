"""Why a path gave no row. Each is counted, and docs/method.md explains them."""

from enum import StrEnum, auto


class Drop(StrEnum):
    SAME_CUT = auto()
    DUPLICATE = auto()
    OVER_CAP = auto()
    TERMINAL_ERROR = auto()
    NO_ERROR_FOUND = auto()
    ONLY_REFLECTIONS = auto()
    REPLAY_FAILED = auto()
    REPEATS_THE_ERROR = auto()
    NO_ROOM_TO_REFLECT = auto()
    NO_BETTER_REPLY = auto()
    WITHOUT_LOSS = auto()  # none of its steps may be trained
    BELOW_BEST = auto()  # of a good path: another did markedly better, or its own outcome was chance
    UNCLEAR = auto()  # of a preference pair: the better reply may not be trained, or did no better on average
    NOT_SOLVED = auto()  # by a guide
    HELD_OUT = auto()  # of a task that an episode reached in hindsight
    HAS_THOUGHTS = auto()  # of that episode
    # Only a logged failure has these.
    NO_SUCCESS = auto()
    OPENS_DIFFERENTLY = auto()
    NO_CHOICE = auto()
    WITHIN_BETA = auto()


class Dropped(Exception):
    def __init__(self, reason: Drop) -> None:
        self.reason = reason
