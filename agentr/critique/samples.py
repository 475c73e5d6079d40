"""What splicing yields: the rows of samples.jsonl and of preferences.jsonl."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from agentr.seeds import digest
from agentr.types import Message


def message_dicts(messages: tuple[Message, ...]) -> list[dict[str, Any]]:
    return [message._asdict() for message in messages]


@dataclass(frozen=True, slots=True)
class Sample:
    kind: Literal["revision", "good", "verdict"]
    env: str
    task: str
    seed: int
    iteration: int
    messages: tuple[Message, ...]
    fork: int | None = None  # steps that both paths share
    cut: int | None = None  # steps kept of the bad path, the shared ones included
    cut_found: bool | None = None  # False where the cut fell back on the last step, or moved back from it
    good_reward: float | None = None
    bad_reward: float | None = None
    judge: str | None = None
    replay: Literal["verified", "repaired", "off"] | None = None
    good_node: int | None = None  # ids in the tree
    bad_node: int | None = None

    @property
    def id(self) -> str:
        return digest(self.kind, self.env, self.task, self.iteration, [tuple(m) for m in self.messages])

    def as_row(self) -> dict[str, Any]:
        row = {"id": self.id} | {field.name: getattr(self, field.name) for field in fields(self)}
        return row | {"messages": message_dicts(self.messages)}


@dataclass(frozen=True, slots=True)
class Preference:
    """The better and the worse reply at a fork."""

    env: str
    task: str
    seed: int
    iteration: int
    prompt: tuple[Message, ...]
    chosen: str
    rejected: str
    fork: int
    good_reward: float
    bad_reward: float

    @property
    def id(self) -> str:
        return digest(self.env, self.task, self.iteration, [tuple(m) for m in self.prompt], self.chosen, self.rejected)

    def as_row(self) -> dict[str, Any]:
        row = {"id": self.id, "kind": "preference"} | {field.name: getattr(self, field.name) for field in fields(self)}
        return row | {
            "prompt": [{"role": message.role, "content": message.content} for message in self.prompt],
            "chosen": [{"role": "assistant", "content": self.chosen}],
            "rejected": [{"role": "assistant", "content": self.rejected}],
        }
