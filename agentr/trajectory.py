"""A played episode, whoever played it: search, evaluation, a guide, online RL, or an agent that left a log."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from agentr.chat.messages import Conversation
from agentr.chat.turns import Turn, transcript
from agentr.types import Ending, Task


class Start(StrEnum):
    """Where the actor took over."""

    PLAIN = "plain"  # at the first observation
    PLANTED = "planted"  # after planted mistakes
    FROM_FAILURE = "from_failure"  # in the middle of another actor's failed episode


@dataclass(frozen=True, slots=True)
class Trajectory:
    """The task, the seed and the turns are all that an environment needs to play it again."""

    task: Task
    seed: int | None  # the environment's; None in a log, which cannot be replayed
    opening: Conversation  # all that came before the first reply: instructions, tools and the first observation
    turns: tuple[Turn, ...]
    outcome: float | None  # from 0 to 1; None in a log that holds no reward
    ending: Ending | None = None  # None if it could still go on, or a log does not say
    start: Start = Start.PLAIN
    given: int = 0  # how many of the first turns were put in the actor's mouth
    measures: Mapping[str, float] = field(default_factory=dict, hash=False)  # the environment's own figures
    fields: Mapping[str, str] = field(default_factory=dict, hash=False)  # in a log: what describes the episode

    @property
    def failed(self) -> bool:
        return self.outcome is not None and self.outcome < 1

    @property
    def reason(self) -> str:
        """What the environment said of the reward, if anything."""
        return self.turns[-1].reason if self.turns else ""

    @property
    def actions(self) -> list[str | None]:
        return [turn.action for turn in self.turns]

    @property
    def conversation(self) -> Conversation:
        """Every turn in order, for a person to read."""
        return transcript(self.opening, self.turns)
