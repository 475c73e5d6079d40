"""Why a path gave no row."""

from enum import StrEnum, auto


class Drop(StrEnum):
    """A path that gives no row is counted in `dropped`, under one of these. A prefix, such as `good_` or
    `hindsight_`, says which kind of row was lost.
    """

    SAME_CUT = auto()
    """Another pair blames the same step."""
    DUPLICATE = auto()
    """Another pair gave the same row."""
    OVER_CAP = auto()
    """The task reached a cap, such as `splice.max_pairs`."""
    TERMINAL_ERROR = auto()
    """Under the paper's judges, the only mistake ended the episode."""
    NO_ERROR_FOUND = auto()
    """No step could be blamed."""
    ONLY_REFLECTIONS = auto()
    """The bad path has only reflections after the fork."""
    REPLAY_FAILED = auto()
    """The episode could not have happened."""
    REPEATS_THE_ERROR = auto()
    """The recovery would begin with the action that was blamed."""
    NO_ROOM_TO_REFLECT = auto()
    """The reflection would change the reply's action, or open a reply that is not trained."""
    NO_BETTER_REPLY = auto()
    """No other reply at that state led to a success and may be trained."""
    WITHOUT_LOSS = auto()
    """None of its steps may be trained."""
    BELOW_BEST = auto()
    """A good path fell 0.1 short of the best, or its outcome was chance."""
    UNCLEAR = auto()
    """A preference pair's better reply may not be trained, or did no better on average."""
    NOT_SOLVED = auto()
    """The guide did not solve the task."""
    HELD_OUT = auto()
    """The task that an episode reached in hindsight is held out."""
    HAS_THOUGHTS = auto()
    """That episode's replies reason about its own goal."""
    NO_NEW_TASK = auto()
    """A graft solved no task, or only one that is held out or has a row already."""
    WASTES_A_STEP = auto()
    """A graft's ending has a step that its goal does not need."""
    TOO_MANY_TURNS = auto()
    """A graft is longer than its environment lets an episode be."""
    NOT_REPEATABLE = auto()
    """Grafts take steps back, so they need an environment that repeats itself."""
    # Only a logged failure has these, and logged.py words them.
    NO_SUCCESS = auto()
    OPENS_DIFFERENTLY = auto()
    NO_CHOICE = auto()
    WITHIN_BETA = auto()


class Dropped(Exception):
    def __init__(self, reason: Drop) -> None:
        self.reason = reason
