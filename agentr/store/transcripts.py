"""transcripts.jsonl: every episode of an evaluation, as the actor saw it.

A transcript has `env`, `task`, `start` (`plain`, `planted` or `from_failure`), the number of steps `given` to the
actor, the steps `refused`, `outcome`, `ending` and `messages`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from agentr.chat.messages import Conversation
from agentr.files import json_line, staged
from agentr.store.messages import Stored, StoredMessage, Tools
from agentr.store.samples import read_rows
from agentr.types import FORMAT

TRANSCRIPTS = "transcripts.jsonl"
Start = Literal["plain", "planted", "from_failure"]
STARTS: dict[Start, str] = {
    "plain": "from the start",
    "planted": "after planted mistakes",
    "from_failure": "after a failure of the starting actor",
}


@dataclass(frozen=True)
class Transcript:
    env: str
    task: str
    start: Start
    given: int  # the first replies, which the actor did not write
    outcome: float
    ending: str
    refused: list[int]  # the steps that the environment refused, counted from 1
    conversation: Conversation

    @property
    def failed(self) -> bool:
        return self.outcome < 1

    def as_row(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name != "conversation"}
        tools = {"tools": list(self.conversation.tools)} if self.conversation.tools else {}
        return {"format": FORMAT, **plain, **tools, "messages": [each.as_dict() for each in self.conversation.messages]}


class _Transcript(Stored):
    env: str
    task: str
    start: Start
    given: Annotated[int, Field(ge=0)]
    outcome: float
    ending: str
    refused: list[int]
    tools: Tools = Field(default_factory=list)
    messages: list[StoredMessage]


def write_transcripts(path: Path, transcripts: Iterable[Transcript]) -> None:
    with staged(path) as temporary, temporary.open("wb") as stream:
        stream.writelines(json_line(each.as_row()) for each in transcripts)


def read_transcripts(path: Path) -> Iterator[Transcript]:
    return read_rows(path, _transcript, "delete the eval.json beside it and evaluate again")


def _transcript(row: dict[str, Any]) -> Transcript:
    stored = _Transcript.model_validate(row)
    conversation = Conversation(tuple(message.message() for message in stored.messages), tuple(stored.tools))
    return Transcript(**stored.model_dump(exclude={"tools", "messages"}), conversation=conversation)
