"""The vocabulary that every layer shares."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Step(NamedTuple):
    """What an environment's `step` may return instead of a plain tuple. `valid=False` marks a refused action."""

    observation: str
    reward: float
    done: bool
    valid: bool = True


class Message(NamedTuple):
    role: str
    content: str
    loss: bool = False


class Ending(StrEnum):
    """Why an episode stopped."""

    DONE = "done"
    TURNS = "turns"
    CONTEXT = "context"


@dataclass(frozen=True, slots=True)
class Turn:
    """One reply of the actor and what came of it."""

    reply: str
    action: str | None
    observation: str
    reward: float = 0.0
    done: bool = False
    valid: bool = True
    reflection: bool = False
    outcome: float = 0.0  # the episode's outcome, from 0 to 1, if it stopped here

    @property
    def reaches_environment(self) -> bool:
        return self.action is not None and not self.reflection


def conversation(opening: Iterable[Message], turns: Iterable[Turn]) -> list[Message]:
    """The messages that the actor sees after `turns`, none of them trained."""
    messages = list(opening)
    for turn in turns:
        messages += (Message("assistant", turn.reply), Message("user", turn.observation))
    return messages
