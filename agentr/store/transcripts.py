"""transcripts.jsonl: every episode of an evaluation or an import, as the actor saw it and so that it can be replayed.

A row has `env`, `task`, `start` (`plain`, `planted` or `from_failure`), the number of steps `given` to the actor, the
steps `refused`, `outcome`, `ending` and `messages`. For a replay it has the environment's `seed`, the number of
messages in the `opening`, and `turns` as a tree stores them, less whatever the messages say already.

An imported episode is `logged`. Its `seed` is null, and so is its `outcome` if the log has no reward. Its
`fields` are the short values that the log kept beside it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from agentr.chat.messages import Conversation, Message
from agentr.chat.turns import Turn
from agentr.files import json_line, staged
from agentr.store.messages import Stored, StoredMessage, Tools, conversation_of, message_fields
from agentr.store.samples import read_rows
from agentr.store.turns import StoredTurn, turn_fields, without_empty
from agentr.trajectory import Start, Trajectory
from agentr.types import FORMAT, Ending, Task

TRANSCRIPTS = "transcripts.jsonl"
STARTS = {
    Start.PLAIN: "from the start",
    Start.PLANTED: "after planted mistakes",
    Start.FROM_FAILURE: "after a failure of the starting actor",
}


class Header(Stored):
    env: str
    task: str
    start: Annotated[Start, Field(strict=False)]
    given: NonNegativeInt
    outcome: float | None


class StoredTrajectory(Header):
    ending: Annotated[Ending | None, Field(strict=False)]
    tools: Tools = Field(default_factory=list)
    messages: list[StoredMessage]
    seed: int | None
    measures: dict[str, float] = Field(default_factory=dict)
    fields: dict[str, str] = Field(default_factory=dict)
    logged: bool = False
    opening: NonNegativeInt
    turns: list[dict[str, Any]]

    def trajectory(self) -> Trajectory:
        whole = conversation_of(self.messages, self.tools)
        opening = whole.before(self.opening)
        exchanges = _exchanges(whole, self.opening)
        if len(exchanges) != len(self.turns):
            raise ValueError(f"it has {len(exchanges)} replies for {len(self.turns)} turns")
        turns = tuple(self._turn(opening, *pair) for pair in zip(exchanges, self.turns, strict=True))
        task = Task(self.env, self.task)
        return Trajectory(
            task,
            self.seed,
            opening,
            turns,
            self.outcome,
            self.ending,
            self.start,
            self.given,
            self.measures,
            self.fields,
        )

    def _turn(self, opening: Conversation, exchange: Sequence[Message], own: dict[str, Any]) -> Turn:
        stored = StoredTurn.model_validate(_said(exchange, own.get("from_tool", False), self.logged) | own)
        return stored.turn(opening, answers=tuple(exchange[1:]) if self.logged else None)


def as_row(trajectory: Trajectory) -> dict[str, Any]:
    """Return what `StoredTrajectory` reads back."""
    opening, whole = trajectory.opening, trajectory.conversation
    logged = any(turn.answers is not None for turn in trajectory.turns)
    turns = []
    for turn, exchange in zip(trajectory.turns, _exchanges(whole, len(opening.messages)), strict=True):
        said = _said(exchange, turn.from_tool, logged)
        if logged:
            said["answers"] = list(map(message_fields, exchange[1:]))
        fields = turn_fields(turn, opening)
        turns.append({name: value for name, value in fields.items() if (name, value) not in said.items()})
    return {
        "format": FORMAT,
        "env": trajectory.task.env,
        "task": trajectory.task.id,
        "start": trajectory.start.value,
        "given": trajectory.given,
        "outcome": trajectory.outcome,
        "ending": trajectory.ending,
        "refused": [step for step, turn in enumerate(trajectory.turns, 1) if not turn.valid],
        **without_empty({"tools": list(whole.tools), "measures": dict(trajectory.measures), "logged": logged}),
        **without_empty({"fields": dict(trajectory.fields)}),
        "messages": [message.as_dict() for message in whole.messages],
        "seed": trajectory.seed,
        "opening": len(opening.messages),
        "turns": turns,
    }


def _exchanges(whole: Conversation, opening: int) -> list[list[Message]]:
    """Group the messages after the opening: each reply, with those that answered it."""
    exchanges: list[list[Message]] = []
    for message in whole.messages[opening:]:
        if message.role == "assistant" or not exchanges:
            exchanges.append([])
        exchanges[-1].append(message)
    return exchanges


def _said(exchange: Sequence[Message], from_tool: bool, logged: bool) -> dict[str, Any]:
    """Return the stored fields of a turn, as far as its messages tell them. A log's `answers` are left out."""
    reply, *answers = exchange
    results = [answer.content for answer in answers]
    observation = "\n".join(results)
    if from_tool:
        observation = observation.removeprefix("<tool_response>\n").removesuffix("\n</tool_response>")
    said: dict[str, Any] = {
        "reply": reply.content,
        "observation": observation,
        "reasoning_content": reply.reasoning,
        "reflection": reply.reflection,
        "tool_calls": [{"function": call.as_dict()["function"]} for call in reply.tool_calls],
    }
    if not logged and len(reply.tool_calls) > 1:
        said["results"] = results
    return said


def write_transcripts(path: Path, trajectories: Iterable[Trajectory]) -> None:
    with staged(path) as temporary, temporary.open("wb") as stream:
        stream.writelines(json_line(as_row(each)) for each in trajectories)


def read_transcripts(path: Path, wanted: Callable[[Header], bool] | None = None) -> Iterator[Trajectory]:
    """Yield every episode, or only those that are `wanted`, which is quicker."""

    def convert(row: dict[str, Any]) -> Trajectory | None:
        if wanted and not wanted(Header.model_validate(row)):
            return None
        return StoredTrajectory.model_validate(row).trajectory()

    return filter(None, read_rows(path, convert, "delete the eval.json beside it and evaluate again"))
