"""Messages, calls and tools as trees, samples and failures store them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from agentr.chat.calls import json_or_text
from agentr.chat.messages import Call, Conversation, Message, Schema
from agentr.store.damage import reading
from agentr.store.migrations import read_stored, write_stored


class Stored(BaseModel):
    """A part of a stored file. No value is converted to fit its type, and unknown keys are passed over."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def load(cls, path: Path, remedy: str) -> Self:
        with reading(path, remedy):
            return cls.model_validate(read_stored(path))

    def save(self, path: Path) -> None:
        write_stored(path, self.model_dump())


class StoredFunction(Stored):
    name: str
    arguments: dict[str, Any]


class StoredCall(Stored):
    id: str = ""
    function: StoredFunction

    def call(self) -> Call:
        return Call(self.function.name, self.function.arguments, self.id)


class StoredMessage(Stored):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    loss: bool = False
    reasoning_content: str = ""
    tool_calls: list[StoredCall] = Field(default_factory=list)
    tool_call_id: str = ""
    reflection: bool = False
    template: str = ""

    @field_validator("role", mode="before")
    @classmethod
    def _in_any_case(cls, role: Any) -> Any:
        return role.strip().lower() if isinstance(role, str) else role

    @field_validator("template")
    @classmethod
    def _holds_arguments(cls, template: str) -> str:
        if template and not isinstance(json_or_text(template), dict):
            raise ValueError("a template's arguments must be a JSON object")
        return template

    @model_validator(mode="after")
    def _only_the_assistant_acts(self) -> Self:
        if self.role != "assistant" and (self.loss or self.tool_calls or self.reflection):
            raise ValueError("only the assistant's message can have loss, calls or a reflection")
        return self

    def message(self) -> Message:
        calls = tuple(map(StoredCall.call, self.tool_calls))
        said = (self.role, self.content, self.loss, self.reasoning_content, calls, self.tool_call_id)
        return Message(*said, self.reflection, template=self.template)


Tools = list[Schema]


def conversation_of(messages: Iterable[StoredMessage], tools: Tools) -> Conversation:
    return Conversation(tuple(map(StoredMessage.message, messages)), tuple(tools))


def message_fields(message: Message) -> dict[str, Any]:
    """Return a message as a prompt stores it, where nothing is trained."""
    fields = message.as_dict()
    del fields["loss"]
    return fields
