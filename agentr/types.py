"""The small types that every layer shares."""

from enum import StrEnum
from typing import NamedTuple

FORMAT = 2  # the version that every stored file and row carries


class Step(NamedTuple):
    """What an environment's `step` may return instead of a plain tuple. `valid=False` marks a refused action."""

    observation: str
    reward: float
    done: bool
    valid: bool = True


class Task(NamedTuple):
    env: str
    id: str


class Ending(StrEnum):
    """Why an episode stopped."""

    DONE = "done"
    TURNS = "turns"
    CONTEXT = "context"
