"""The vocabulary that every layer shares."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

TOOLS = "tools"  # the role of a first message that holds tool schemas; see chat/tooling.py
THOUGHT = "{thought}"  # marks the thought's place in a reflection that is yet to be written
_RESULT_TAG = re.compile(r"<(?=/?tool_response>)")


class Step(NamedTuple):
    """What an environment's `step` may return instead of a plain tuple. `valid=False` marks a refused action."""

    observation: str
    reward: float
    done: bool
    valid: bool = True


class Task(NamedTuple):
    env: str
    id: str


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
    from_tool: bool = False  # the observation is shown as a tool's result
    recorded: str = ""  # what the step drew from outside, which a replay is given in its place

    @property
    def reaches_environment(self) -> bool:
        return self.action is not None and not self.reflection


def tool_result(text: str, *, native: bool) -> Message:
    """With `native`, the chat template will mark it. A zero-width space keeps a result from closing its own tag."""
    text = _RESULT_TAG.sub("<\u200b", text)
    return Message("tool", text) if native else Message("user", f"<tool_response>\n{text}\n</tool_response>")


def conversation(opening: Iterable[Message], turns: Iterable[Turn]) -> list[Message]:
    """The messages that the actor sees after `turns`, none of them trained."""
    messages = list(opening)
    native = bool(messages) and messages[0].role == TOOLS
    for turn in turns:
        seen = tool_result(turn.observation, native=native) if turn.from_tool else Message("user", turn.observation)
        messages += (Message("assistant", turn.reply), seen)
    return messages
